from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fieldmark.engine.sampler import BatchSampler

sizes = {"photos": st.integers(2, 90), "share": st.integers(2, 9), "parts": st.integers(1, 4)}


@given(**sizes)
def test_an_epoch_sees_every_photo_in_equal_shares_of_two_or_more(photos, share, parts):
    order = BatchSampler(photos=photos, batch_size=share * parts, seed=0, micro_batches=parts)
    steps = order.epoch(3)
    assert len(steps) == order.steps
    for shares in steps:
        (length,) = {len(each) for each in shares}
        assert len(shares) == parts
        assert 2 <= length <= max(share, 4)
    seen = Counter(np.concatenate([each for shares in steps for each in shares])[:, 0].tolist())
    assert seen.keys() == set(range(photos))
    assert seen.total() < photos + parts or seen.total() == 2 * parts


@given(**sizes, steps=st.integers(1, 9))
def test_epochs_of_fixed_length_go_on_through_whole_laps(photos, share, parts, steps):
    order = BatchSampler(
        photos=photos, batch_size=share * parts, seed=1, micro_batches=parts, fixed_steps=steps
    )
    draws = np.concatenate([np.concatenate(s) for epoch in range(3) for s in order.epoch(epoch)])
    assert len(draws) == len(np.unique(draws, axis=0)) == 3 * steps * share * parts
    assert draws[:, 1].max() == (len(draws) - 1) // photos


def test_the_order_depends_on_the_seed_and_the_epoch():
    def first(seed, epoch):
        return BatchSampler(photos=30, batch_size=10, seed=seed).epoch(epoch)[0][0][:, 0].tolist()

    assert first(0, 1) == first(0, 1)
    assert first(0, 0) != first(0, 1) != first(1, 1)
