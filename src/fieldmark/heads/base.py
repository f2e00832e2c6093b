"""What a solved head is, and what it is fitted to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from fieldmark.heads.covariance import WithinClassCovariance


class LabelledFeatures(NamedTuple):
    features: Tensor  # (N, D), float32 on the CPU
    labels: Tensor  # (N,), class numbers


@dataclass(frozen=True, kw_only=True, eq=False)
class FoldFeatures:
    """Features to fit a head to, in which every class occurs, and others to score it on."""

    train: LabelledFeatures
    val: LabelledFeatures | None = None
    classes: int
    balanced: bool = False  # every class should count alike, however many photos it has
    learnt: nn.Linear | None = None  # the head that was fine-tuned together with these features

    @property
    def width(self) -> int:
        return self.train.features.shape[1]

    @cached_property
    def covariance(self) -> WithinClassCovariance:
        """Of the training features. All heads that are tried on this fold share it."""
        return WithinClassCovariance(*self.train, self.classes)

    def narrowed(self, width: int) -> Self:
        """With the first `width` features alone."""
        train, val = (
            part and part._replace(features=part.features[:, :width])
            for part in (self.train, self.val)
        )
        assert train is not None
        return replace(self, train=train, val=val)

    def joined(self) -> Self:
        """With the validation photos among the training photos."""
        if self.val is None:
            return self
        both = LabelledFeatures(*map(torch.cat, zip(self.train, self.val, strict=True)))
        return replace(self, train=both, val=None)


@dataclass(frozen=True, kw_only=True)
class HeadSolver:
    """A way to solve for a linear head. A subclass's fields are its hyper-parameters."""

    space: ClassVar[Mapping[str, Sequence[Any]]] = {}  # the values to try, by field

    def fit(self, fold: FoldFeatures) -> tuple[Tensor, Tensor]:
        """Return the float32 weight (C, D) and bias (C,) for `fold.train`."""
        raise NotImplementedError

    def to_linear(self, fold: FoldFeatures, scale: float = 1) -> nn.Linear:
        """The fitted head as a layer, with its logits multiplied by `scale`."""
        layer = nn.Linear(fold.width, fold.classes, device="meta")
        layer.weight, layer.bias = (nn.Parameter(scale * part) for part in self.fit(fold))
        return layer


@dataclass(frozen=True, kw_only=True)
class LearntHead(HeadSolver):
    """The head that fine-tuning left, so that it can compete with the solved ones."""

    def fit(self, fold: FoldFeatures) -> tuple[Tensor, Tensor]:
        assert fold.learnt is not None
        state = {name: value.cpu() for name, value in fold.learnt.state_dict().items()}
        return state["weight"], state.get("bias", torch.zeros(fold.classes))
