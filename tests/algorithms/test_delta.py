import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, linear

from fieldmark.algorithms.delta import (
    Delta,
    DeltaOptions,
    attention_from,
    response_distance,
    responses,
    watched_layers,
)
from fieldmark.errors import FieldmarkError
from tests.support import tiny_net, tiny_task


def test_the_distance_matches_a_loop():
    torch.manual_seed(0)
    tuned, original = torch.randn(2, 3, 2, 4, 5, dtype=torch.float64)
    tuned.requires_grad_()
    attention = torch.randn(5, dtype=torch.float64).softmax(0)
    slow = sum(
        5 * attention[c] * ((tuned[i, ..., c] - original[i, ..., c]) ** 2).sum() / 8 / 2 / 3
        for i in range(3)
        for c in range(5)
    )
    fast = response_distance(tuned, original, attention)
    torch.testing.assert_close(fast, slow)
    torch.testing.assert_close(torch.autograd.grad(fast, tuned), torch.autograd.grad(slow, tuned))


def test_uniform_attention_gives_the_plain_squared_distance_summed_over_48_photos():
    net, task = tiny_net(), tiny_task()
    method = Delta(net, DeltaOptions(attention="uniform"), task).eval()
    method.setup()
    batch = next(task.train.batches(4))
    assert method(batch)["maps"] == 0

    outputs = []
    for layer in method.layers + method.original_layers:
        layer.register_forward_hook(lambda _, __, output: outputs.append(output.clone()))
    term = method.train()(batch)["maps"]  # the copy keeps its running statistics
    plain = sum(
        ((tuned - original) ** 2).mean((2, 3)).sum() / 2
        for tuned, original in zip(outputs[:4], outputs[4:], strict=True)
    )
    assert term > 0
    torch.testing.assert_close(term, 0.01 * 48 / 4 * plain)


def test_the_watched_layers():
    cnn, vit = tiny_net().backbone, tiny_net("vit").backbone
    model = cnn.model
    expected = [model.layer1[0].conv2, model.layer2[0].conv2, model.layer3[0].conv3]
    assert watched_layers(cnn) == [*expected, model.layer4[0].conv2]
    assert watched_layers(vit) == [stage[-1] for stage in vit.stages()]
    cnn.freeze(1)
    assert watched_layers(cnn) == [model.layer4[0].conv2]


def test_a_response_is_kept_from_before_an_in_place_activation():
    model = nn.Sequential(nn.Identity(), nn.ReLU(inplace=True))
    _, (kept,) = responses(model, [model[0]], -torch.ones(1, 3, 2, 2))
    assert torch.equal(kept, -torch.ones(1, 2, 2, 3))


@pytest.mark.parametrize("kind", ["cnn", "vit"])
def test_setup_gives_each_layer_uneven_weights_that_sum_to_one(kind):
    torch.manual_seed(0)
    method = Delta(tiny_net(kind), DeltaOptions(), tiny_task()).eval()
    before = copy.deepcopy(method.net.state_dict())
    method.setup()
    for attention in method.attention.split(method.widths):
        assert attention.sum().item() == pytest.approx(1)
        assert attention.log().std(correction=0).item() == pytest.approx(1 / 5, rel=1e-3)
    torch.testing.assert_close(method.net.state_dict(), before, atol=0, rtol=0)


def test_attention_favours_high_scores_and_survives_equal_ones():
    expected = torch.tensor([-0.2, 0.2]).softmax(0)
    torch.testing.assert_close(attention_from(torch.tensor([3.0, 9]), 5), expected)
    for value in (0.0, 0.1):
        torch.testing.assert_close(attention_from(torch.full((7,), value), 5), torch.ones(7) / 7)


@pytest.mark.parametrize("attention", ["ablate", "taylor"])
def test_scores_match_scaling_a_kernel_by_hand(attention):
    torch.manual_seed(0)
    net, task = tiny_net().eval(), tiny_task()
    net.backbone.freeze(1)
    batch = next(task.train.batches(2))
    probe = torch.randn(3, net.backbone.dim), torch.zeros(3)
    scores = Delta(net, DeltaOptions(attention=attention), task).channel_importance(batch, *probe)

    @torch.no_grad()
    def loss(channel, factor):
        backbone = copy.deepcopy(net.backbone).double()
        backbone.model.layer4[0].conv2.weight[channel] *= factor
        logits = linear(backbone(batch.images.double()), probe[0].double())
        return cross_entropy(logits, batch.labels, reduction="sum").item()

    cut = 1 if attention == "ablate" else 1e-6
    for channel in (scores.argmax(), scores.argmin()):
        by_hand = (loss(channel, 1 - cut) - loss(channel, 1)) / cut
        assert scores[channel].item() == pytest.approx(by_hand, rel=1e-2)


def test_a_frozen_backbone_is_refused():
    net = tiny_net()
    net.backbone.freeze(0)
    with pytest.raises(FieldmarkError, match="no trainable stage"):
        Delta(net, DeltaOptions(), tiny_task())
