"""The class queue, the momentum copy and the contrast that reads them."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from fieldmark.parts.class_queue import ClassQueue
from fieldmark.parts.contrast import l2_normalise, queue_contrast
from fieldmark.parts.copies import ModelEma, default_momentum


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), max_size=5), st.integers(1, 4))
def test_queues_match_lists_through_wrap_around(batches, slots):
    queue, lists, serial = ClassQueue(3, slots, 1), [[], [], []], 0
    for labels in batches:
        queue.push(serial + torch.arange(len(labels))[:, None], torch.tensor(labels))
        for label in labels:
            lists[label].append(serial)
            serial += 1
        keys, filled = queue.read()
        for label, seen in enumerate(lists):
            assert sorted(keys[label, filled[label], 0].tolist()) == seen[-slots:]


def test_a_random_queue_starts_full_of_unit_vectors():
    keys, filled = ClassQueue(2, 3, 4, 5, random=True).read()
    assert filled.all()
    assert_close(keys.norm(dim=-1), torch.ones(2, 3, 4))


def test_the_contrast_matches_loops():
    torch.manual_seed(0)
    queries, own = l2_normalise(torch.randn(2, 4, 5, dtype=torch.float64)).requires_grad_()
    keys, labels = (
        l2_normalise(torch.randn(3, 2, 5, dtype=torch.float64)),
        torch.tensor([0, 1, 2, 0]),
    )
    filled = torch.tensor([[True, True], [False, False], [True, False]])
    slow = 0
    for query, mine, label in zip(queries, own, labels, strict=True):
        total = sum((query @ key / 0.07).exp() for key in [mine, *keys[filled]])
        positives = [mine, *keys[label][filled[label]]]
        for key in positives:
            slow = slow - ((query @ key / 0.07).exp() / total).log() / len(positives) / 4
    fast = queue_contrast(queries, own, keys, filled, labels, 0.07)
    assert_close(fast, slow)
    assert_close(*(torch.autograd.grad(loss, (queries, own)) for loss in (fast, slow)))


@pytest.mark.parametrize(("full", "expected"), [(True, math.log(1 + 3 * 4)), (False, 0)])
def test_equal_similarities_give_the_log_of_the_key_count(full, expected):
    one, filled = torch.ones(2, 1), torch.full((3, 4), full)
    loss = queue_contrast(one, one, torch.ones(3, 4, 1), filled, torch.tensor([0, 2]), 0.07)
    assert loss.item() == pytest.approx(expected, abs=1e-5)


def test_the_copy_closes_in_by_the_momentum_and_keeps_its_buffers():
    model = nn.BatchNorm1d(2)
    trailing = ModelEma(model, 0.9)
    nn.init.constant_(model.weight, 2)
    model.running_mean += 1
    for step in (1, 2, 3):
        trailing.update(model)
        assert_close(model.weight - trailing.module.weight, torch.full((2,), 0.9**step))
    assert not trailing.module.running_mean.any()
    assert not trailing(torch.randn(3, 2, requires_grad=True)).requires_grad


@pytest.mark.parametrize(("steps", "momentum"), [(5, 0.9), (1000, 0.99), (25_000, 0.999)])
def test_short_runs_get_a_lower_momentum(steps, momentum):
    assert default_momentum(steps) == pytest.approx(momentum)
