"""Solve for the linear head that does best on held-out features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from fieldmark.evaluation.ood import class_means, ood_score
from fieldmark.parts.balance import class_weights, log_prior
from fieldmark.parts.discriminant import Discriminant
from fieldmark.parts.logistic import fit_logistic
from fieldmark.training.results import HeldOut

SHRINKAGES = (0.03, 0.1, 0.3, 0.6, 0.85)
_USUAL_SHRINKAGE = 0.3
_L2, _ITERATIONS = 0.05, 40


class Labelled(NamedTuple):
    features: Tensor  # (N, D)
    labels: Tensor


class Fold:
    def __init__(
        self, train: Labelled, held: Labelled | None, classes: int, learnt: nn.Linear | None = None
    ) -> None:
        """`learnt` is the head that was tuned together with these features."""
        self.train, self.held, self.classes, self.learnt = train, held, classes, learnt
        self._fitted: dict[int, Discriminant] = {}

    def discriminant(self, width: int) -> Discriminant:
        if width not in self._fitted:
            features, labels = self.train
            self._fitted[width] = Discriminant(features[:, :width], labels, self.classes)
        return self._fitted[width]

    def joined(self) -> Labelled:
        assert self.held is not None
        return Labelled(*map(torch.cat, zip(self.train, self.held, strict=True)))


@dataclass(frozen=True, kw_only=True)
class Solver:
    width: int  # it reads this many features: the pooled patches come last
    balanced: bool
    shrinkage: float = _USUAL_SHRINKAGE
    kind: Literal["discriminant", "logistic", "learnt"] = "discriminant"

    def solve(self, fold: Fold) -> tuple[Tensor, Tensor]:
        if self.kind == "learnt":
            assert fold.learnt is not None
            own = {name: value.cpu().clone() for name, value in fold.learnt.state_dict().items()}
            return own["weight"], own.get("bias", torch.zeros(fold.classes))
        features, labels = fold.train.features[:, : self.width], fold.train.labels
        discriminant, prior = fold.discriminant(self.width), log_prior(labels, fold.classes)
        if self.kind == "discriminant":
            weight, bias = discriminant.head(self.shrinkage)
            return weight, bias if self.balanced else bias + prior
        whitening = discriminant.whitening(self.shrinkage).float()
        centre = features.mean(0)  # or the penalty would follow the mean, and not the spread
        weight, bias = fit_logistic(
            (features - centre) @ whitening,
            labels,
            fold.classes,
            _L2,
            iterations=_ITERATIONS,
            shift=prior if self.balanced else None,
        )
        weight = weight @ whitening.T
        return weight, bias - weight @ centre

    def head(self, fold: Fold, factor: float = 1) -> nn.Linear:
        head = nn.Linear(self.width, fold.classes, device="meta")
        head.weight, head.bias = (nn.Parameter(factor * part) for part in self.solve(fold))
        return head

    def held_out(self, folds: Sequence[Fold]) -> HeldOut:
        parts = []
        for fold in folds:
            assert fold.held is not None
            features = fold.held.features[:, : self.width]
            logits = linear(features, *self.solve(fold))
            means = class_means(*fold.train, fold.classes)[:, : self.width]
            parts.append((logits, fold.held.labels, ood_score(features, logits, means)))
        return HeldOut(*map(torch.cat, zip(*parts, strict=True)))


def choose_for_frozen(
    folds: Sequence[Fold], widths: Sequence[int], balanced: bool
) -> tuple[Solver, HeldOut]:
    solvers = [
        Solver(width=width, balanced=balanced, shrinkage=shrinkage)
        for width in widths
        for shrinkage in SHRINKAGES
    ]
    best, _ = _best(solvers, folds)
    return _best([best, replace(best, kind="logistic")], folds)


def choose_for_tuned(folds: Sequence[Fold], balanced: bool) -> tuple[Solver, HeldOut]:
    """Not the discriminant, whose best temperature drifts as tuning goes on."""
    usual = Solver(width=folds[0].train.features.shape[1], balanced=balanced, kind="learnt")
    solved = [replace(usual, kind="logistic", shrinkage=each) for each in (0.1, 0.3, 0.6, 0.9)]
    return _best([usual, *solved], folds)


def brier(held: HeldOut, balanced: bool) -> Tensor:
    """(N,) squared errors of the probabilities, at their best temperature.

    It follows accuracy, but on a hundred photos it is much the steadier.
    """
    weights = class_weights(held.labels) * len(held.labels) if balanced else 1

    def at(temperature: float) -> Tensor:
        probabilities = (held.logits / temperature).softmax(1)
        truth = probabilities.gather(1, held.labels[:, None])[:, 0]
        return weights * (probabilities.square().sum(1) - 2 * truth + 1)

    return min(map(at, torch.logspace(-0.7, 0.7, 15).tolist()), key=lambda errors: errors.sum())


def _best(solvers: Sequence[Solver], folds: Sequence[Fold]) -> tuple[Solver, HeldOut]:
    tried = ((solver, solver.held_out(folds)) for solver in solvers)
    return min(tried, key=lambda each: brier(each[1], each[0].balanced).sum())
