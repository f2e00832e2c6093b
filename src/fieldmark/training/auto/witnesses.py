"""Keep a calibration true through further tuning, which makes a net surer of new photos.

A few validation photos, the witnesses, stay out of that tuning and show by how much.
"""

import torch
from torch import Tensor

from fieldmark.data.dataset import Sample, Splits
from fieldmark.data.folds import shuffled_groups

_MOST, _SHARE = 12, 0.25  # of the validation photos


def choose_witnesses(splits: Splits, seed: int) -> tuple[Sample, ...]:
    """A group stays whole, so there may be none."""
    room = min(_MOST, _SHARE * len(splits.val))
    in_training = {sample.group for sample in splits.train} - {None}
    chosen: list[Sample] = []
    for unit in shuffled_groups(splits.val, seed):
        if len(chosen) + len(unit) <= room and unit[0].group not in in_training:
            chosen += unit
    return tuple(chosen)


def softening(before: Tensor, after: Tensor) -> float:
    """The factor, at most 1, that gives the logits `after` the mean entropy of those `before`."""

    def entropy(logits: Tensor) -> float:
        return torch.special.entr(logits.double().softmax(1)).sum(1).mean().item()

    factors, target = torch.logspace(0, -1, 101).tolist(), entropy(before)
    return next((factor for factor in factors if entropy(factor * after) >= target), factors[-1])
