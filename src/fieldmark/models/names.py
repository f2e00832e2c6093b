"""The names of backbones and architectures."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import timm

from fieldmark.errors import FieldmarkError, some, suggest

WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".pth.tar", ".ckpt")


@dataclass(frozen=True)
class Variant:
    """A timm architecture as another project built it."""

    timm_name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)  # for `timm.create_model`
    config: Mapping[str, Any] = field(default_factory=dict)  # over timm's pretrained config
    repository: str | None = None  # on the hub


def _dinov2(size: str) -> Variant:
    config = {"input_size": (3, 224, 224), "crop_pct": 0.875}
    return Variant(f"vit_{size}_patch14_dinov2.lvd142m", {}, config, f"facebook/dinov2-{size}")


VARIANTS = {f"dinov2-{size}": _dinov2(size) for size in ("small", "base", "large")}


def canonical_name(name: str) -> str:
    """Check a backbone's name without loading it: a file's absolute path, or the full name."""
    if not is_file_name(name):
        return canonical_architecture(name)
    path = Path(name).expanduser().absolute()
    if not path.is_file():
        raise FieldmarkError(f"{path}: there is no such weights file. Check the path.")
    return str(path)


def is_file_name(name: str) -> bool:
    return name.lower().endswith(WEIGHTS_SUFFIXES)


def canonical_architecture(name: str) -> str:
    """One of `VARIANTS`, or a registered timm name with its tag. Looks at no file."""
    typed = name.strip().lower().removeprefix("timm/")
    if (variant := typed.removeprefix("facebook/")) in VARIANTS:
        return variant
    typed_architecture, _, typed_tag = typed.partition(".")
    architectures = {known.lower(): known for known in timm.list_models()}
    if typed_architecture not in architectures:
        nearest = suggest(typed_architecture, [*VARIANTS, *architectures])
        raise FieldmarkError(
            f"Unknown backbone '{name}'.{nearest} Give a timm name, dinov2-small, dinov2-base, "
            f"dinov2-large, or a weights file ({', '.join(WEIGHTS_SUFFIXES)})."
        )
    architecture = architectures[typed_architecture]
    if not typed_tag:
        config = timm.get_pretrained_cfg(architecture)
        return f"{architecture}.{config.tag}" if config and config.tag else architecture
    tagged = timm.list_models(f"{architecture}.*", include_tags=True)
    names = {known.lower(): known for known in tagged}
    if typed not in names:
        known = f" It has {some(tagged, 8)}." if tagged else " Leave the tag out."
        raise FieldmarkError(
            f"{architecture} has no weights tagged '{typed_tag}'.{suggest(typed, names) or known}"
        )
    return names[typed]


def variant_of(architecture: str) -> Variant:
    return VARIANTS.get(architecture, Variant(architecture))


def config_of(architecture: str) -> dict[str, Any]:
    """timm's record of a canonical architecture: input size, normalisation, classifier, source."""
    variant = variant_of(architecture)
    config = timm.get_pretrained_cfg(variant.timm_name) or timm.models.PretrainedCfg()
    return {**config.to_dict(remove_null=False), **variant.config}
