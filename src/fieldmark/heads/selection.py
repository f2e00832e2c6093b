"""The solved heads by name, and the choice among them on held-out features."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import torch
from torch.nn.functional import linear

from fieldmark.evaluation.held_out import HeldOut
from fieldmark.evaluation.ood import ood_score
from fieldmark.heads.base import FoldFeatures, HeadSolver, LearntHead
from fieldmark.heads.lda import LDA
from fieldmark.heads.logistic import WhitenedLogistic

# The names that `probe_solver` takes, besides "best".
HEADS: dict[str, type[HeadSolver]] = {"lda": LDA, "whitened-logistic": WhitenedLogistic}
BEST = "best"
MAX_COMPARED_LOGITS = 2_000_000  # with more, heads are compared on a part of the held-out photos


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
    best = _lowest_brier([(solver, by_width[width]) for width in widths for solver in _grid(kind)])
    if name != BEST:
        return best
    # Logistic regression costs far more than LDA, so it is tried at LDA's best point alone.
    rival = cross_validate(
        WhitenedLogistic(shrinkage=vars(best.solver)["shrinkage"]), by_width[best.width]
    )
    assert best.held_out is not None
    # LDA takes the mean of a single photo at face value, and then hardly ever predicts its class.
    # No score can show that if the class is never held out.
    is_scored = best.held_out.labels.bincount(minlength=folds[0].classes) > 0
    if not is_scored[folds[0].has_photos].all():
        return rival
    return min(best, rival, key=lambda each: _brier(each, folds[0].balanced))


def do_mirrors_harm(folds: Sequence[FoldFeatures]) -> bool:
    """Whether LDA is worse with the mirror images by a standard error, or two classes would merge.

    They usually help a little, and so few photos cannot show that, so a tie keeps them.
    """
    plain = [replace(fold, mirrors=None) for fold in folds]
    held, before = (cross_validate(LDA(), each).held_out for each in (folds, plain))
    if held is None or before is None:
        return False
    harm = held.brier(folds[0].balanced) - before.brier(folds[0].balanced)
    return bool(harm.mean() > harm.std(correction=0) / len(harm) ** 0.5) or _has_mirror_pair(
        folds, plain, before
    )


def _has_mirror_pair(
    folds: Sequence[FoldFeatures], plain: Sequence[FoldFeatures], before: HeldOut
) -> bool:
    """Whether mirroring turns most photos of two classes into the other, as with left and right.

    Among many classes, the mean score would hide one such pair.
    """
    mirrored = [
        linear(fold.mirrors[len(fold.train.labels) :, : fold.width], *LDA().fit_with_names(each))
        for fold, each in zip(folds, plain, strict=True)
        if fold.val is not None and fold.mirrors is not None
    ]
    labels, others = before.labels, torch.cat(mirrored).argmax(1)
    is_turned = (before.logits.argmax(1) == labels) & (others != labels)
    pairs = torch.stack([labels, others], 1)[is_turned].sort(1).values  # (photos, 2)
    photos = Counter(labels.tolist())
    turned = Counter(map(tuple, pairs.tolist()))
    return any(count > max(2, (photos[a] + photos[b]) / 2) for (a, b), count in turned.items())


def select_tuned_head(folds: Sequence[FoldFeatures]) -> Selection:
    """The learnt head or a logistic one. Not LDA, whose best temperature drifts in fine-tuning."""
    heads = [LearntHead(), *_grid(WhitenedLogistic)]
    if folds[0].val is None:
        return cross_validate(heads[0], folds)
    return _lowest_brier([(solver, folds) for solver in heads])


def cross_validate(solver: HeadSolver, folds: Sequence[FoldFeatures], step: int = 1) -> Selection:
    """Fit the head on each fold, and apply it to every `step`th of its validation features."""
    parts = []
    for fold in folds:
        if fold.val is not None:
            features, labels = (each[::step] for each in fold.val)
            logits = linear(features, *solver.fit_with_names(fold))
            parts.append((logits, labels, ood_score(features, logits, fold.prototypes)))
    held_out = HeldOut(*map(torch.cat, zip(*parts, strict=True))) if parts else None
    return Selection(solver, folds[0].width, held_out)


def _grid(kind: type[HeadSolver]) -> list[HeadSolver]:
    points = product(*kind.space.values())
    return [kind(**dict(zip(kind.space, point, strict=True))) for point in points]


def _lowest_brier(heads: Sequence[tuple[HeadSolver, Sequence[FoldFeatures]]]) -> Selection:
    folds = heads[0][1]
    logits = sum(len(fold.val.labels) for fold in folds if fold.val) * folds[0].classes
    step = math.ceil(logits / MAX_COMPARED_LOGITS)
    tried = ((cross_validate(*head, step), head) for head in heads)
    best, head = min(tried, key=lambda each: _brier(each[0], folds[0].balanced))
    return best if step == 1 else cross_validate(*head)


def _brier(selection: Selection, balanced: bool) -> float:
    assert selection.held_out is not None
    return selection.held_out.brier(balanced).sum().item()
