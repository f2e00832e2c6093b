"""What a solved head is, and what it is fitted to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from fieldmark.evaluation.ood import class_means
from fieldmark.heads.covariance import WithinClassCovariance
from fieldmark.heads.names import blend, interpolation, name_scale, named_rows
from fieldmark.parts.linear import linear_from, weight_and_bias


class LabelledFeatures(NamedTuple):
    features: Tensor  # (N, D), float32 on the CPU
    labels: Tensor  # (N,), class numbers


@dataclass(frozen=True, kw_only=True, eq=False)
class FoldFeatures:
    """Features to fit a head to, and others to score it on.

    Every class must occur among the training features, unless there are `names`.
    """

    train: LabelledFeatures
    val: LabelledFeatures | None = None
    classes: int
    balanced: bool = False  # every class should count alike, however many photos it has
    learnt: nn.Linear | None = None  # the head that was fine-tuned together with these features
    names: Tensor | None = None  # (C, D), a zero-shot head on these features
    mirrors: Tensor | None = None  # (N + V, D), of the mirror images of `train`, then of `val`
    device: torch.device | None = None  # for a solver's iterations; the features stay on the CPU

    @property
    def width(self) -> int:
        return self.train.features.shape[1]

    @cached_property
    def covariance(self) -> WithinClassCovariance:
        """Of the training features. All heads that are tried on this fold share it."""
        return WithinClassCovariance(*self.train, self.classes)

    @cached_property
    def has_photos(self) -> Tensor:
        """(C,), whether each class has a training photo."""
        return self.train.labels.bincount(minlength=self.classes) > 0

    @cached_property
    def photographed(self) -> Self:
        """The training features alone, with the classes that have photos numbered from 0."""
        has = self.has_photos
        if has.all():
            return replace(self, val=None)
        assert self.names is not None
        train = self.train._replace(labels=(has.cumsum(0) - 1)[self.train.labels])
        return replace(self, train=train, val=None, classes=int(has.sum()), names=self.names[has])

    @property
    def augmented(self) -> Self:
        """With the training photos' mirror images as further training photos, if there are any."""
        return self if self.mirrors is None else self._with_mirrors

    @cached_property
    def _with_mirrors(self) -> Self:  # caching `self` would keep its covariance in a cycle
        assert self.mirrors is not None
        features, labels = self.train
        features = torch.cat([features, self.mirrors[: len(labels), : self.width]])
        return replace(self, train=LabelledFeatures(features, labels.repeat(2)), mirrors=None)

    @cached_property
    def name_scale(self) -> float:
        """How far the training photos bear the names out; 0 if they do not."""
        known = self.photographed
        return 0.0 if known.names is None else name_scale(known.names, *known.train)

    @cached_property
    def prototypes(self) -> Tensor:
        """(C, D), the class means. A class without photos gets one from those of similar name."""
        means, has = class_means(*self.train, self.classes), self.has_photos
        if self.names is not None and not has.all():
            means[~has] = interpolation(self.names[has], self.names[~has]) @ means[has]
        return means

    def narrowed(self, width: int) -> Self:
        """With the first `width` features alone."""
        if width == self.width:
            return self
        train, val = (
            part and part._replace(features=part.features[:, :width])
            for part in (self.train, self.val)
        )
        assert train is not None
        names = None if self.names is None else self.names[:, :width]
        return replace(self, train=train, val=val, names=names)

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

    def fit_with_names(self, fold: FoldFeatures) -> tuple[Tensor, Tensor]:
        """As `fit`, with the fold's mirror images, and with its names as a prior.

        A class without photos has only that prior.
        """
        if fold.names is None:
            return self.fit(fold.augmented)
        known, has = fold.photographed, fold.has_photos
        head = self.fit(known.augmented)
        if fold.name_scale:
            head = blend(*head, fold.name_scale * fold.names[has], known.train.labels)
        if has.all():
            return head
        weight, bias = torch.empty(fold.classes, fold.width), torch.empty(fold.classes)
        weight[has], bias[has] = head
        weight[~has], bias[~has] = named_rows(
            *head, known.prototypes, fold.names[has], fold.names[~has]
        )
        return weight, bias

    def to_linear(self, fold: FoldFeatures, scale: float = 1) -> nn.Linear:
        """The fitted head as a layer, with its logits multiplied by `scale`."""
        weight, bias = self.fit_with_names(fold)
        return linear_from(scale * weight, scale * bias)


@dataclass(frozen=True, kw_only=True)
class LearntHead(HeadSolver):
    """The head that fine-tuning left, so that it can compete with the solved ones."""

    def fit(self, fold: FoldFeatures) -> tuple[Tensor, Tensor]:
        assert fold.learnt is not None
        return weight_and_bias(fold.learnt)
