"""The solved heads by name, and the choice among them on held-out features."""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch.nn.functional import linear

from fieldmark.evaluation.held_out import HeldOut
from fieldmark.evaluation.ood import class_means, ood_score
from fieldmark.heads.base import FoldFeatures, HeadSolver, LearntHead
from fieldmark.heads.lda import LDA
from fieldmark.heads.logistic import WhitenedLogistic

# The names that `probe_solver` takes, besides "best".
HEADS: dict[str, type[HeadSolver]] = {"lda": LDA, "whitened-logistic": WhitenedLogistic}
BEST = "best"


class Selection(NamedTuple):
    """A head, with its width and its outputs on held-out photos if there are any."""

    solver: HeadSolver
    width: int
    held_out: HeldOut | None


def select_frozen_head(
    name: str, folds: Sequence[FoldFeatures], widths: Sequence[int]
) -> Selection:
    """The best point of the named head's space, and the best number of leading features.

    For a ViT, `widths` are those of the class token alone and with the mean patch after it.
    """
    kind = LDA if name == BEST else HEADS[name]
    if folds[0].val is None:
        return Selection(kind(), widths[0], None)
    by_width = {width: [fold.narrowed(width) for fold in folds] for width in widths}
    tried = (cross_validate(solver, by_width[width]) for width in widths for solver in _grid(kind))
    best = _lowest_brier(tried, folds[0].balanced)
    if name != BEST:
        return best
    # Logistic regression costs far more than LDA, so it is tried at LDA's best point alone.
    rival = cross_validate(
        WhitenedLogistic(shrinkage=vars(best.solver)["shrinkage"]), by_width[best.width]
    )
    return _lowest_brier([best, rival], folds[0].balanced)


def select_tuned_head(folds: Sequence[FoldFeatures]) -> Selection:
    """The learnt head or a logistic one. Not LDA, whose best temperature drifts in fine-tuning."""
    heads = [LearntHead(), *_grid(WhitenedLogistic)]
    if folds[0].val is None:
        return cross_validate(heads[0], folds)
    return _lowest_brier((cross_validate(solver, folds) for solver in heads), folds[0].balanced)


def cross_validate(solver: HeadSolver, folds: Sequence[FoldFeatures]) -> Selection:
    """Fit the head on each fold, and apply it to that fold's validation features."""
    parts = []
    for fold in folds:
        if fold.val is not None:
            features, labels = fold.val
            logits = linear(features, *solver.fit(fold))
            prototypes = class_means(*fold.train, fold.classes)
            parts.append((logits, labels, ood_score(features, logits, prototypes)))
    held_out = HeldOut(*map(torch.cat, zip(*parts, strict=True))) if parts else None
    return Selection(solver, folds[0].width, held_out)


def _grid(kind: type[HeadSolver]) -> list[HeadSolver]:
    points = product(*kind.space.values())
    return [kind(**dict(zip(kind.space, point, strict=True))) for point in points]


def _lowest_brier(tried: Iterable[Selection], balanced: bool) -> Selection:
    def brier(selection: Selection) -> float:
        assert selection.held_out is not None
        return selection.held_out.brier(balanced).sum().item()

    return min(tried, key=brier)
