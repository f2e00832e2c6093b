"""Held-out photos: which there are, which stage they favour, and what they show of calibration."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fieldmark.config.run_config import RunConfig
from fieldmark.data.dataset import Sample, Splits
from fieldmark.data.folds import cross_validation_splits, first_folds, shuffled_groups
from fieldmark.evaluation.held_out import HeldOut
from fieldmark.training.stage import FitResult

# Folds are added until this many photos are held out. Frozen features are shared by all folds;
# fine-tuning must be repeated for each.
HELD_OUT_FROZEN, HELD_OUT_TUNED = 2000, 100
_MAX_HOLDOUT, _HOLDOUT_SHARE = 12, 0.25  # of the validation photos


def stage_folds(config: RunConfig, splits: Splits, is_frozen: bool) -> Sequence[Splits]:
    """The run's own split, and as many further folds as a stage of `auto` needs."""
    held_out = HELD_OUT_FROZEN if is_frozen else HELD_OUT_TUNED
    if not config.options.use_validation or not 0 < len(splits.val) < held_out:
        return [splits]
    return first_folds(cross_validation_splits(splits, config.general.seed), held_out)


def compare_stages(new: HeldOut, old: HeldOut, balanced: bool) -> tuple[bool, float]:
    """Whether `new` is better, and its gain in top-1, on the held-out photos of both.

    Both list the same folds in the same order, so those are the shorter one's rows. Any gain
    counts, as fine-tuning usually helps even where too few photos are held out to prove it.
    """
    count = min(len(new.labels), len(old.labels))
    new, old = (HeldOut(*(part[:count] for part in each)) for each in (new, old))
    return new.loss(balanced) < old.loss(balanced), new.top1() - old.top1()


def is_flawless(result: FitResult) -> bool:
    """Whether every class has held-out photos, and none of them is wrong."""
    held = result.held_out
    return bool(held and held.top1() == 1 and not result.calibration.unscored_classes)


def calibration_holdout(splits: Splits, seed: int) -> tuple[Sample, ...]:
    """A few validation photos to keep out of the last fine-tuning. Groups stay whole.

    That fine-tuning makes the net more confident on new photos, and these show by how much.
    """
    room = min(_MAX_HOLDOUT, _HOLDOUT_SHARE * len(splits.val))
    in_training = {sample.group for sample in splits.train} - {None}
    chosen: list[Sample] = []
    for group in shuffled_groups(splits.val, seed):
        if len(chosen) + len(group) <= room and group[0].group not in in_training:
            chosen += group
    return tuple(chosen)


def logit_scale(before: Tensor, after: Tensor) -> float:
    """The factor, at most 1, that gives the logits `after` the mean entropy of those `before`."""

    def entropy(logits: Tensor) -> float:
        return torch.special.entr(logits.double().softmax(1)).sum(1).mean().item()

    factors, target = torch.logspace(0, -1, 101).tolist(), entropy(before)
    return next((factor for factor in factors if entropy(factor * after) >= target), factors[-1])
