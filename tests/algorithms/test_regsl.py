import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fieldmark.algorithms.regsl import RegSL, RegSLOptions, project
from fieldmark.errors import FieldmarkError
from tests.support import tiny_net, tiny_task


@given(seed=st.integers(0, 99), radius=st.floats(0.01, 10))
def test_projection_gives_the_nearest_point_of_the_ball_and_is_idempotent(seed, radius):
    torch.manual_seed(seed)
    start, offset = torch.randn(2, 3, 4, dtype=torch.float64)
    weight, radii = start + offset, torch.tensor([radius], dtype=torch.float64)
    for _ in range(2):
        project([weight], [weight - start], radii)
        torch.testing.assert_close(weight, start + offset * min(1, radius / offset.norm()))


def gain(norm):
    return norm.weight / (norm.running_var + 1e-6).sqrt()


@torch.no_grad()
@pytest.mark.parametrize(("kind", "radii"), [("cnn", [0.1, 0.1, 0.3, 0.9]), ("vit", [0.1] * 4)])
def test_each_stage_is_held_to_its_radius_and_the_rest_is_free(kind, radii):
    torch.manual_seed(0)
    net = tiny_net(kind)
    start = copy.deepcopy(net)
    method = RegSL(net, RegSLOptions(radius=0.1, growth=3, head_radius=2), tiny_task())
    for tensor in net.state_dict().values():
        if tensor.is_floating_point():
            tensor += 3 * torch.rand_like(tensor)
    free = {weight: weight.clone() for weight in net.parameters()}

    method.after_step()

    origins = dict(zip(net.modules(), start.modules(), strict=True))
    for stage, radius in zip(net.backbone.stages(), radii, strict=True):
        for layer in nn.ModuleList(stage).modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                distance = (layer.weight - origins[layer].weight).norm()
                assert distance.item() == pytest.approx(radius, rel=1e-3)
                del free[layer.weight]
            elif isinstance(layer, nn.BatchNorm2d):
                first = gain(origins[layer])
                unclamped = free.pop(layer.weight) / (layer.running_var + 1e-6).sqrt()
                expected = first + (unclamped - first).clamp(-radius, radius)
                torch.testing.assert_close(gain(layer), expected)
    assert net.head.weight.norm().item() == pytest.approx(2, rel=1e-4)
    del free[net.head.weight]
    assert all(torch.equal(weight, before) for weight, before in free.items())


def test_a_backbone_with_nothing_to_limit_is_refused():
    net = tiny_net()
    net.backbone.freeze(0)
    with pytest.raises(FieldmarkError, match="limit nothing"):
        RegSL(net, RegSLOptions(), tiny_task())
