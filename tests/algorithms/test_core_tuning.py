import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cosine_similarity, cross_entropy

from fieldmark.algorithms.core_tuning import (
    CoreTuning,
    CoreTuningOptions,
    focal_contrast,
    hard_pairs,
    mine,
)
from tests.support import tiny_net, tiny_task

LABELS = st.lists(st.integers(0, 3), min_size=2, max_size=7).filter(lambda y: len(set(y)) > 1)


@given(labels=LABELS, seed=st.integers(0, 99))
def test_mining_and_mixing_match_a_loop(labels, seed):
    torch.manual_seed(seed)
    count, y = len(labels), torch.tensor(labels)
    z = torch.randn(count, 5, dtype=torch.float64, requires_grad=True)
    torch.manual_seed(seed)
    *_, randoms = mine(z, y)
    torch.manual_seed(seed)
    mixed, soft = hard_pairs(z, y, 4, 0.8)

    positives, negatives = [], []
    for i, label in enumerate(labels):
        ranked = sorted(range(count), key=lambda j: cosine_similarity(z[i], z[j], 0).item())
        far = next((j for j in ranked if labels[j] == label and j != i), i)
        near = next(j for j in reversed(ranked) if labels[j] != label)
        random = randoms[i]
        own, other = soft[i, label], soft[count + i, labels[random]]
        assert labels[random] != label
        assert other >= 0.8
        torch.testing.assert_close(soft[i, labels[near]], 1 - own)
        torch.testing.assert_close(soft[count + i, label], 1 - other)
        positives.append(own * z[far] + (1 - own) * z[near])
        negatives.append((1 - other) * z[i] + other * z[random])
    slow = torch.stack(positives + negatives)
    torch.testing.assert_close(mixed, slow)
    torch.testing.assert_close(soft.sum(1), torch.ones(2 * count, dtype=torch.float64))
    direction = torch.randn_like(slow)
    torch.testing.assert_close(
        torch.autograd.grad(mixed, z, direction), torch.autograd.grad(slow, z, direction)
    )


@pytest.mark.parametrize("labels", [[0, 1, 0, 2, 0], [0, 1, 2]])
def test_the_contrast_matches_a_loop(labels):
    torch.manual_seed(0)
    count = len(labels)
    v = torch.randn(3 * count, 6, dtype=torch.float64, requires_grad=True)
    slow = 0
    for i in range(count):
        others = [j for j in range(3 * count) if j != i]
        weights = {j: (cosine_similarity(v[i], v[j], 0) / 0.07).exp() for j in others}
        positives = [j for j in range(count) if j != i and labels[j] == labels[i]] + [count + i]
        for j in positives:
            p = weights[j] / sum(weights.values())
            slow = slow - (1 - p) * p.log() / len(positives) / count
    fast = focal_contrast(v, torch.tensor(labels), 0.07)
    torch.testing.assert_close(fast, slow)
    torch.testing.assert_close(torch.autograd.grad(fast, v), torch.autograd.grad(slow, v))


def test_the_two_cross_entropies_add_up_to_one_over_all_3b_features():
    net, task = tiny_net(), tiny_task()
    method, batch = CoreTuning(net, CoreTuningOptions(), task), next(task.train.batches(5))
    torch.manual_seed(0)
    terms = method(batch)
    torch.manual_seed(0)
    z = net.features(batch.images)
    mixed, soft = hard_pairs(z, batch.labels, 3, 0.8)
    targets = torch.cat([torch.eye(3)[batch.labels], soft])
    expected = cross_entropy(net.head(torch.cat([z, mixed])), targets)
    torch.testing.assert_close(terms["ce"] + terms["mixed"], expected)


def test_a_batch_of_one_class_gets_cross_entropy_alone():
    net, task = tiny_net(), tiny_task()
    batch = next(task.train.batches(3, [0, 3, 6]))
    terms = CoreTuning(net, CoreTuningOptions(), task)(batch)
    fast, plain = sum(terms.values()), cross_entropy(net(batch.images), batch.labels)
    weights = list(net.parameters())
    torch.testing.assert_close(fast, plain)
    torch.testing.assert_close(*(torch.autograd.grad(loss, weights) for loss in (fast, plain)))
