from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fieldmark.data.dataset import Sample, Splits
from fieldmark.evaluation.held_out import HeldOut
from fieldmark.training.auto.selection import calibration_holdout, compare_stages, logit_scale


@pytest.mark.parametrize(("sharpened", "factor"), [(0.5, 1), (1, 1), (2, 1 / 2), (5, 1 / 5)])
def test_rescaling_undoes_a_sharpening_and_never_sharpens(sharpened, factor):
    logits = 3 * torch.randn(20, 6, generator=torch.Generator().manual_seed(0))
    assert logit_scale(logits, sharpened * logits) == pytest.approx(factor, rel=0.025)


@given(st.lists(st.none() | st.sampled_from("abcdefgh"), max_size=150), st.integers(0, 9))
def test_the_calibration_holdout_is_small_and_no_group_of_it_is_learnt(groups, seed):
    val = tuple(Sample(f"{n}.jpg", "x", group=group) for n, group in enumerate(groups))
    train = (Sample("train.jpg", "x", group="a"),)
    chosen = calibration_holdout(Splits(classes=("x",), train=train, val=val, test=()), seed)
    room = min(12, len(val) // 4)
    assert min(room, groups.count(None)) <= len(set(chosen)) <= room
    learnt = Counter(sample.group for sample in train + val if sample not in chosen)
    assert not any(learnt[sample.group] for sample in chosen if sample.group)


def held_out(wrong, photos=100):
    labels = torch.arange(photos) % 2
    right = ~torch.isin(torch.arange(photos), torch.tensor(wrong))
    return HeldOut(3 * torch.eye(2)[torch.where(right, labels, 1 - labels)], labels, labels)


def test_brier_has_its_closed_form():
    undecided = HeldOut(torch.zeros(5, 4), torch.arange(5) % 4, torch.zeros(5))
    assert undecided.brier(balanced=False).tolist() == pytest.approx([0.75] * 5)


def test_a_later_step_must_gain_on_the_same_photos():
    old = held_out([*range(10), *range(100, 200)], 200)
    assert compare_stages(held_out([*range(50, 61)]), old, False) == (False, pytest.approx(-0.01))
    assert compare_stages(held_out([*range(10)]), old, False) == (False, 0)
    assert compare_stages(held_out([*range(50, 59)]), old, False) == (True, pytest.approx(0.01))
