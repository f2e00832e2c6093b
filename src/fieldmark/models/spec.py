"""What a model file says of its backbone."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BackboneSpec:
    """All that is needed to rebuild an architecture."""

    architecture: str  # as `names.canonical_architecture` gives it
    size: int
    patches: bool = False  # the patch tokens' mean follows the class token in the feature


@dataclass(frozen=True, kw_only=True)
class InputConfig:
    """The pictures that a set of weights expects."""

    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: str
