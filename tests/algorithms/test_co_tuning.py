import pytest
import torch
from torch.nn.functional import cross_entropy

from fieldmark.algorithms import co_tuning
from fieldmark.algorithms.co_tuning import CoTuning, CoTuningOptions
from fieldmark.errors import FieldmarkError
from tests.support import SOURCE_CLASSES, tiny_net, tiny_task


@pytest.fixture
def method(monkeypatch):
    monkeypatch.setattr(co_tuning, "CHUNK", 2)
    method = CoTuning(tiny_net(), CoTuningOptions(weight=2.3), tiny_task(photos=5)).eval()
    method.source_head.weight.data *= 30  # so that photos differ in their predictions
    method.setup()
    return method


def test_the_relation_is_each_class_s_mean_source_prediction(method):
    photos = method.task.train
    predictions = method.source_head(method.net.backbone(photos.images)).softmax(1)
    for label in range(3):
        own = [row for row, y in zip(predictions, photos.labels, strict=True) if y == label]
        torch.testing.assert_close(method.relation[label], sum(own) / len(own))
    torch.testing.assert_close(method.relation.sum(1), torch.ones(3))


def test_the_source_term_matches_a_loop(method):
    batch = next(method.task.train.batches(4))
    logits = method.source_head(method.net.backbone(batch.images))
    slow = (
        -2.3
        / 4
        * sum(
            method.relation[y, s] * (row[s] - row.logsumexp(0))
            for row, y in zip(logits, batch.labels, strict=True)
            for s in range(SOURCE_CLASSES)
        )
    )
    fast = method(batch)["source"]
    weights = [*method.source_head.parameters(), next(method.net.backbone.parameters())]
    torch.testing.assert_close(fast, slow)
    torch.testing.assert_close(
        torch.autograd.grad(fast, weights), torch.autograd.grad(slow, weights), atol=1e-4, rtol=1e-3
    )


def test_a_one_hot_relation_gives_cross_entropy_on_the_source_head(method):
    sources = torch.tensor([7, 0, 4])
    method.relation.copy_(torch.eye(SOURCE_CLASSES)[sources])
    batch = next(method.task.train.batches(4))
    logits = method.source_head(method.net.backbone(batch.images))
    expected = 2.3 * cross_entropy(logits, sources[batch.labels])
    torch.testing.assert_close(method(batch)["source"], expected)


def test_the_source_head_is_a_copy_at_the_backbone_s_rate_and_is_not_shipped(method):
    assert method.source_head is not method.net.backbone.source_head
    assert set(method.head_rate_parameters()) == set(method.net.head.parameters())
    assert method.net.state_dict().keys() == tiny_net().state_dict().keys()


@pytest.mark.parametrize(("ratio", "weight"), [(10, 0.23), (0.5, 2.3), (0, 2.3)])
def test_the_default_weight_makes_up_for_a_larger_source_head(ratio, weight):
    net, task = tiny_net(), tiny_task()
    rows = net.backbone.source_head.weight.data
    rows *= ratio * net.head.weight.norm(dim=1).mean().item() / rows.norm(dim=1, keepdim=True)
    terms = []
    for options in (CoTuningOptions(), CoTuningOptions(weight=1)):
        method = CoTuning(net, options, task).eval()
        method.setup()
        terms.append(method(next(task.train.batches(4)))["source"])
    torch.testing.assert_close(terms[0], weight * terms[1])


def test_weights_without_a_classifier_are_refused():
    net = tiny_net()
    net.backbone.source_head = None
    with pytest.raises(FieldmarkError, match="trained with labels"):
        CoTuning(net, CoTuningOptions(), tiny_task())
