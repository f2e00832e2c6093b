from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fieldmark.data.dataset import Sample, Splits
from fieldmark.training.auto.selection import choose_witnesses, softening


@pytest.mark.parametrize(("sharpened", "factor"), [(0.5, 1), (1, 1), (2, 1 / 2), (5, 1 / 5)])
def test_softening_undoes_a_sharpening_and_never_sharpens(sharpened, factor):
    logits = 3 * torch.randn(20, 6, generator=torch.Generator().manual_seed(0))
    assert softening(logits, sharpened * logits) == pytest.approx(factor, rel=0.025)


@given(st.lists(st.none() | st.sampled_from("abcdefgh"), max_size=150), st.integers(0, 9))
def test_witnesses_are_few_and_no_group_of_theirs_is_learnt(groups, seed):
    val = tuple(Sample(f"{n}.jpg", "x", group=group) for n, group in enumerate(groups))
    train = (Sample("train.jpg", "x", group="a"),)
    chosen = choose_witnesses(Splits(classes=("x",), train=train, val=val, test=()), seed)
    room = min(12, len(val) // 4)
    assert min(room, groups.count(None)) <= len(set(chosen)) <= room
    learnt = Counter(sample.group for sample in train + val if sample not in chosen)
    assert not any(learnt[sample.group] for sample in chosen if sample.group)
