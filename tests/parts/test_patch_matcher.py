import pytest
import torch
from torch.testing import assert_close

from fieldmark.parts.contrast import l2_normalise
from fieldmark.parts.patch_matcher import PatchMatcher


def sets(*shape):
    return l2_normalise(torch.randn(*shape, 4, 6, dtype=torch.float64))


def slow_loss(matcher, queries, own, keys, filled, labels, scores):
    def similarities(query, key, count):
        cosines = torch.stack([a @ b for a in query for b in key])
        plan = matcher.plan(cosines.view(len(query), len(key))).flatten()
        if matcher.match == "emd":
            return [1 - (plan * (1 - cosines)).sum()]
        return [cosines[i] for i in sorted(range(len(plan)), key=lambda i: -plan[i])[:count]]

    losses = []
    for query, mine, label, score in zip(queries, own, labels, scores, strict=True):
        wrong = sorted((c for c in range(len(keys)) if c != label), key=lambda c: -score[c])
        positive, negative = [], []
        for key in [mine, *keys[label][filled[label]]]:
            positive += similarities(query, key, 1)
        for rival in wrong[: matcher.negative_classes]:
            for key in keys[rival][filled[rival]]:
                negative += similarities(query, key, 10)
        total = sum((value / 0.07).exp() for value in positive + negative)
        losses.append(-sum(((p / 0.07).exp() / total).log() for p in positive) / len(positive))
    return sum(losses) / len(losses)


@pytest.mark.parametrize("match", ["pairs", "emd"])
@pytest.mark.parametrize(("negative_classes", "counts"), [(2, [2, 0, 1, 2]), (100, [2, 2, 2, 2])])
def test_the_loss_matches_loops(match, negative_classes, counts):
    torch.manual_seed(0)
    matcher = PatchMatcher(match=match, negative_classes=negative_classes, positive_pairs=1)
    queries, filled = sets(3).requires_grad_(), torch.arange(2) < torch.tensor(counts)[:, None]
    inputs = (queries, sets(3), sets(4, 2), filled, torch.tensor([0, 1, 3]), torch.randn(3, 4))
    fast, slow = matcher.loss(*inputs), slow_loss(matcher, *inputs)
    assert_close(fast, slow)
    assert_close(torch.autograd.grad(fast, queries), torch.autograd.grad(slow, queries))


@pytest.mark.parametrize("match", ["pairs", "emd"])
def test_empty_queues_give_no_loss_and_no_gradient(match):
    queries, filled = sets(2).requires_grad_(), torch.zeros(2, 3, dtype=torch.bool)
    loss = PatchMatcher(match=match).loss(
        queries, sets(2), sets(2, 3), filled, torch.tensor([0, 1]), torch.eye(2)
    )
    assert loss == 0
    assert not torch.autograd.grad(loss, queries)[0].any()


def test_a_positive_draws_among_three_heavy_pairs_and_a_negative_takes_ten():
    torch.manual_seed(0)
    plans = torch.arange(81.0).expand(300, 2, 81)
    pairs, owners = PatchMatcher().choose_pairs(plans, positives=1)
    assert owners.tolist() == [0] + [1] * 10
    assert (pairs[:, 1:].sort().values == torch.arange(71, 81)).all()
    drawn, times = pairs[:, 0].unique(return_counts=True)
    assert drawn.tolist() == [78, 79, 80]
    assert times.min() > 70


def test_similarity_ignores_patch_order_and_broadcasts():
    torch.manual_seed(0)
    matcher, queries, keys = PatchMatcher(), sets(3), sets(5)
    similarity = matcher(queries[:, None], keys)
    assert similarity.shape == (3, 5)
    assert_close(matcher(queries.flip(1)[:, None], keys.roll(1, 1)), similarity)
    assert_close(matcher(queries, queries.flip(1)), torch.ones(3).double(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("bad", [{"match": "best"}, {"temperature": 0}, {"negative_pairs": 0}])
def test_bad_settings_are_refused(bad):
    with pytest.raises(ValueError, match="must be"):
        PatchMatcher(**bad)
