"""A weighted average of several backbones' logits, as one linear head on their joined features."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fieldmark.evaluation.calibration import calibrate
from fieldmark.evaluation.held_out import HeldOut
from fieldmark.evaluation.ood import ood_score
from fieldmark.heads.base import FoldFeatures, LabelledFeatures
from fieldmark.models.members import Member
from fieldmark.models.net import Net
from fieldmark.parts.linear import linear_from, weight_and_bias
from fieldmark.training.auto.ranking import NEGLIGIBLE
from fieldmark.training.stage import FitResult

# Every backbone slows every prediction, so it needs this much of the largest weight, and must
# remove this much of the held-out loss.
_MIN_WEIGHT, _MIN_GAIN = 0.15, 0.02


def _relative_weights(briers: Sequence[float]) -> list[float]:
    """1 for the lowest Brier score. On few photos this rule beats weights that are fitted."""
    return [((min(briers) + NEGLIGIBLE) / (brier + NEGLIGIBLE)) ** 2 for brier in briers]


def loss_of_average(outputs: Sequence[HeldOut], weights: Sequence[float], balanced: bool) -> float:
    logits = _weighted_sum([each.logits for each in outputs], weights) / sum(weights)
    return outputs[0]._replace(logits=logits).loss(balanced)


def averaging_weights(outputs: Sequence[HeldOut], balanced: bool) -> list[float]:
    """Weights that sum to 1, for calibrated outputs on the same photos.

    The first model always stays. The others join it, the best first, if they lower `HeldOut.loss`.
    """
    loss = partial(loss_of_average, outputs, balanced=balanced)
    offered = _relative_weights([each.brier(balanced).mean().item() for each in outputs])
    kept = [offered[0]] + [0.0] * (len(outputs) - 1)
    for number in sorted(range(1, len(outputs)), key=lambda number: -offered[number]):
        tried = [*kept[:number], offered[number], *kept[number + 1 :]]
        if offered[number] >= _MIN_WEIGHT and loss(tried) < (1 - _MIN_GAIN) * loss(kept):
            kept = tried
    return [weight / sum(kept) for weight in kept]


def promising(pairs: Mapping[str, tuple[HeldOut, HeldOut]], balanced: bool) -> list[str]:
    """The rivals worth trying, in order, given the winner's outputs and each one's in the race.

    The winner may owe its place to a fine-tuning that then gains nothing. So a rival that is better
    as it stands comes first, and then those whose average with the winner gains the most.
    """
    order = {}
    for name, pair in pairs.items():
        weights = _relative_weights([each.brier(balanced).mean().item() for each in pair])
        if weights[1] >= _MIN_WEIGHT:
            loss = loss_of_average(pair, weights, balanced)
            order[name] = weights[0], loss / (pair[0].loss(balanced) + NEGLIGIBLE)
    return sorted(order, key=order.__getitem__)


def shared_outputs(results: Sequence[FitResult]) -> list[HeldOut]:
    """Each result's calibrated outputs on the folds that all of them have, which come first."""
    held = [(result.held_out, result.calibration.temperature) for result in results]
    count = min(len(outputs.labels) for outputs, _ in held if outputs)
    return [
        HeldOut(outputs.logits[:count] / temperature, *(part[:count] for part in outputs[1:]))
        for outputs, temperature in held
        if outputs
    ]


def average(results: Sequence[FitResult], weights: Sequence[float]) -> FitResult:
    """The first result with the others' frozen backbones as members, calibrated as a whole."""
    first, outputs = results[0], shared_outputs(results)
    # Features of like length let every backbone count in a cosine. Powers of two round nothing,
    # and a run on nearly the same photos gets the same ones, so its stored features still serve.
    lengths = [result.folds[0].train.features.norm(dim=1).mean().item() for result in results]
    scales = [2.0 ** round(math.log2(lengths[0] / length)) for length in lengths]
    factors = [w / each.calibration.temperature for w, each in zip(weights, results, strict=True)]

    rows, biases = zip(*(weight_and_bias(result.net.head) for result in results), strict=True)
    per_feature = [factor / scale for factor, scale in zip(factors, scales, strict=True)]
    head = linear_from(_join(rows, per_feature), _weighted_sum(biases, factors))
    members = [
        Member(result.net.backbone, first.net.backbone.inputs, scale)
        for result, scale in zip(results[1:], scales[1:], strict=True)
    ]

    by_fold = zip(*(result.folds for result in results), strict=False)
    folds = [_join_folds(parts, scales) for parts in by_fold]
    scored = [(fold.val.features, fold.prototypes) for fold in folds if fold.val]
    logits = _weighted_sum([each.logits for each in outputs], weights)
    ood_scores = [
        ood_score(features, rows, prototypes)
        for (features, prototypes), rows in zip(
            scored, logits.split([len(features) for features, _ in scored]), strict=True
        )
    ]
    held_out = HeldOut(logits, outputs[0].labels, torch.cat(ood_scores))
    held = first.out_of_fold.samples[: len(logits)] if first.out_of_fold else ()
    calibration = calibrate(*held_out, [sample.sampling for sample in held])
    return replace(
        first,
        net=Net(first.net.backbone, head, first.net.neck, members),
        prototypes=_join([r.prototypes for r in results if r.prototypes is not None], scales),
        solver=None,
        folds=folds,
        held_out=held_out,
        calibration=replace(
            calibration,
            tuned_further=first.calibration.tuned_further,
            after_chosen=first.calibration.after_chosen,
        ),
    )


def _join_folds(folds: Sequence[FoldFeatures], scales: Sequence[float]) -> FoldFeatures:
    def join(parts: Sequence[LabelledFeatures]) -> LabelledFeatures:
        return LabelledFeatures(_join([part.features for part in parts], scales), parts[0].labels)

    train, val = [fold.train for fold in folds], [fold.val for fold in folds if fold.val]
    return replace(folds[0], train=join(train), val=join(val), learnt=None, names=None)


def _join(parts: Sequence[Tensor], scales: Sequence[float]) -> Tensor:
    return torch.cat([scale * part.detach() for part, scale in zip(parts, scales, strict=True)], 1)


def _weighted_sum(parts: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    return torch.stack([w * part.detach() for part, w in zip(parts, weights, strict=True)]).sum(0)
