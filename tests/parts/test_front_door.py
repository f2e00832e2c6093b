import json

import pytest
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

from fieldmark.parts.front_door import ChannelAttention, FrontDoor, PositionAttention, bottleneck_kl


def slow_position(layer, x):  # (d, hw)
    attention = (layer.query(x.T) @ layer.key(x.T).T).softmax(1)
    return x + layer.gamma * layer.value(x.T).T @ attention.T


def slow_channel(layer, x):
    return x + layer.gamma * (-x @ x.T).softmax(1) @ x


@pytest.mark.parametrize(
    ("make", "slow"),
    [(lambda: PositionAttention(16), slow_position), (ChannelAttention, slow_channel)],
)
def test_attention_starts_as_the_identity_and_matches_the_full_map(make, slow):
    torch.manual_seed(0)
    layer, cells = make().double(), torch.randn(2, 16, 6, dtype=torch.float64, requires_grad=True)
    assert torch.equal(layer(cells), cells.mean(2))
    nn.init.constant_(layer.gamma, 0.7)
    outputs = layer(cells), torch.stack([slow(layer, x).mean(1) for x in cells])
    assert_close(*outputs)
    inputs = [cells, *layer.parameters()]
    assert_close(*(torch.autograd.grad(output.square().sum(), inputs) for output in outputs))


@pytest.mark.parametrize("merge", ["concat", "sum"])
def test_the_neck_starts_by_keeping_the_pooled_features_geometry(merge):
    torch.manual_seed(0)
    features = torch.randn(3, 8, 2, 2)
    mean, deviation = FrontDoor(8, 12, 20, merge).distribution(features)
    pooled = features.mean((2, 3))
    assert_close(mean @ mean.T, pooled @ pooled.T)
    assert_close(deviation, torch.full((3, 12), 0.0067153))  # softplus(-5)


@pytest.mark.parametrize(
    "changes", [{}, {"merge": "sum"}, {"position": False}, {"channel": False}, {"damped": False}]
)
def test_the_config_rebuilds_the_neck(changes):
    neck, features = FrontDoor(8, 4, 6, **changes), torch.randn(2, 8, 3, 3)
    for parameter in neck.parameters():
        nn.init.normal_(parameter)
    rebuilt = FrontDoor(**json.loads(json.dumps(neck.config)))
    rebuilt.load_state_dict(neck.state_dict())
    assert torch.equal(rebuilt(features), neck.distribution(features)[0])


@pytest.mark.parametrize("merge", ["concat", "sum"])
def test_a_short_run_learns_at_a_linear_heads_high_rate(merge):
    torch.manual_seed(0)
    labels = torch.arange(80) % 10
    features = 2 * (torch.randn(10, 128)[labels] / 2 + torch.randn(80, 128)).relu()[..., None, None]
    model = nn.Sequential(FrontDoor(128, 128, 256, merge, False, False), nn.Linear(128, 10))
    optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True)
    for _ in range(60):
        rows = torch.randint(80, (16,))
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(features[rows]), labels[rows]).backward()
        optimiser.step()
    assert (model(features).argmax(1) == labels).float().mean() > 0.9


@pytest.mark.parametrize("merge", ["concat", "sum"])
def test_an_undamped_neck_is_made_of_plain_layers(merge):
    neck, features = FrontDoor(8, 4, 6, merge, damped=False), torch.randn(2, 8, 3, 3)
    pooled = features.mean((2, 3))
    merged = 2 * pooled if merge == "sum" else neck.hidden(pooled.repeat(1, 2)).relu()
    assert_close(neck(features), neck.mean(merged))
    assert "damped" not in FrontDoor(8).config  # or the first release could not load the model


def test_the_kl_matches_torch_distributions():
    torch.manual_seed(0)
    inputs = (torch.randn(3, 5).requires_grad_(), (torch.rand(3, 5) + 0.1).requires_grad_())
    losses = bottleneck_kl(*inputs), kl_divergence(Normal(*inputs), Normal(0, 1)).sum(1).mean()
    assert_close(*losses)
    assert_close(*(torch.autograd.grad(loss, inputs) for loss in losses))


def test_an_unknown_merge_is_refused():
    with pytest.raises(ValueError, match="merge"):
        FrontDoor(8, merge="product")
