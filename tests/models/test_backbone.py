from copy import deepcopy
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from fieldmark.errors import FieldmarkError
from fieldmark.models.class_token import has_shortcut
from fieldmark.models.loading import load_backbone
from tests.support import seeded, tiny_net


def pictures(height=32, width=None):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(2, 3, height, width or height, generator=generator)


@cache
def untrained(name, size=64):
    with seeded(0):
        return load_backbone(name, size=size, pretrained=False)


# name: depth, dim, map_dim, the map's side at 64 px, pool_is_map_mean, is_transformer
FAMILIES = {
    "test_resnet": (4, 96, 96, 2, True, False),
    "test_convnext": (9, 64, 64, 2, False, False),
    "test_efficientnet": (5, 256, 256, 2, True, False),
    "mobilenetv3_small_050": (12, 1024, 288, 2, False, False),
    "test_mambaout": (6, 256, 64, 2, False, False),  # NHWC
    "swin_tiny_patch4_window7_224": (12, 768, 768, 2, True, True),  # NHWC
    "test_vit": (6, 64, 64, 4, False, True),
    "test_vit2": (8, 64, 64, 4, False, True),  # a register, average pooling
    "test_vit3": (9, 96, 96, 4, False, True),  # attention pooling
    "deit_tiny_distilled_patch16_224": (12, 192, 192, 4, False, True),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_offers_the_interface(name):
    depth, dim, map_dim, side, is_mean, is_transformer = FAMILIES[name]
    backbone, images = untrained(name), pictures(64)
    assert (backbone.depth, backbone.dim, backbone.map_dim) == (depth, dim, map_dim)
    assert (backbone.pool_is_map_mean, backbone.is_transformer) == (is_mean, is_transformer)
    assert backbone.source_head is None
    assert len(backbone.stages()) == 4
    assert sum(map(len, backbone.stages())) == depth

    encoded = backbone.encode(images)
    assert encoded.map.shape == (2, map_dim, side, side)
    assert_close(encoded.pooled, backbone.model(images))
    assert_close(backbone(images), encoded.pooled)
    if is_mean:
        assert_close(encoded.map.mean((2, 3)), encoded.pooled)


@pytest.mark.parametrize("name", FAMILIES)
def test_cam_activation_has_gradient_everywhere_even_when_frozen(name):
    backbone = deepcopy(untrained(name))
    backbone.freeze(0)
    activation, to_map, pooled = backbone.encode_for_cam(pictures(64))
    (gradient,) = torch.autograd.grad(
        pooled @ torch.arange(backbone.dim).sin(), activation, torch.ones(2)
    )
    side = FAMILIES[name][3]
    assert to_map(activation).shape == (2, backbone.map_dim, side, side)
    assert to_map(gradient).abs().sum(1).all()


@pytest.mark.parametrize("name", ["test_vit", "test_vit2", "deit_tiny_distilled_patch16_224"])
def test_vit_map_is_the_normalised_patch_grid_at_any_shape(name):
    backbone, images = untrained(name), pictures(32, 48)
    (expected,) = backbone.model.forward_intermediates(
        images, 1, norm=True, intermediates_only=True
    )
    expected = backbone.model.fc_norm(expected.movedim(1, -1)).movedim(-1, 1)
    assert expected.shape[2:] == (2, 3)
    assert_close(backbone.encode(images).map, expected)


def test_a_model_without_a_map_says_so():
    backbone = untrained("pit_ti_224")
    assert not backbone.has_map
    assert backbone(pictures(64)).shape == (2, backbone.dim)
    with pytest.raises(FieldmarkError, match="no feature map"):
        backbone.encode(pictures(64))


@pytest.mark.parametrize(
    ("name", "blocks", "trained"),
    [
        ("test_resnet", 0, ()),
        ("test_resnet", 2, ("layer3", "layer4")),
        ("test_resnet", 99, ("layer",)),
        ("test_vit", 1, ("blocks.5", "norm")),
        ("test_convnext", 2, ("stages.3.blocks", "head")),
        ("test_efficientnet", 1, ("blocks.4", "conv_head", "bn2")),
    ],
)
def test_freezing_keeps_weights_and_statistics_still(name, blocks, trained):
    backbone = deepcopy(untrained(name))
    backbone.freeze(blocks)
    before = deepcopy(backbone.model.state_dict())
    nn.Sequential(backbone).train()(pictures(64))
    for key, parameter in backbone.model.named_parameters():
        assert parameter.requires_grad == key.startswith(trained), key
    for key, buffer in backbone.model.named_buffers():
        if key.endswith("num_batches_tracked"):
            assert bool(buffer > before[key]) == key.startswith(trained), key
    assert not any(module.training for module in backbone.eval().modules())


@given(kind=st.sampled_from(["cnn", "vit"]), blocks=st.integers(0, 7))
def test_split_is_the_same_function_over_the_trained_weights(kind, blocks):
    backbone, images = tiny_net(kind).backbone, pictures()
    backbone.freeze(blocks)
    prefix, top = backbone.split(blocks)
    assert_close(top(prefix.train()(images)), backbone(images))
    assert set(top.parameters()) == {p for p in backbone.parameters() if p.requires_grad}
    assert top.state_dict().keys() <= backbone.state_dict().keys()
    assert (top.dim, top.source_head) == (backbone.dim, backbone.source_head)
    assert top.depth == sum(map(len, top.stages())) == min(blocks, backbone.depth)
    assert top.has_batch_norm == (kind == "cnn" and blocks > 0)
    if blocks:
        assert_close(top.encode(prefix(images)), backbone.encode(images))

    copied = {}
    deepcopy(top, copied)
    assert not any(id(p) in copied for p in backbone.parameters() if not p.requires_grad)


def test_other_models_split_only_after_the_last_layer():
    backbone = untrained("test_convnext")
    assert backbone.split(1) is None
    prefix, top = backbone.split(0)
    assert_close(top(prefix(pictures())), backbone(pictures()))


def test_source_head_is_copied_but_never_saved():
    backbone = tiny_net("cnn").backbone
    assert backbone.source_head not in set(backbone.modules())
    twin = deepcopy(backbone)
    assert twin.source_head is not backbone.source_head
    assert_close(twin.source_head.weight, backbone.source_head.weight)


@pytest.mark.parametrize("blocks", [1, 6])
def test_class_token_shortcut_matches_the_full_block_in_value_and_gradient(blocks):
    backbone = tiny_net("vit").backbone.double()
    with seeded(0):  # at the usual start, attention is flat and the biases are zero
        for parameter in backbone.parameters():
            nn.init.normal_(parameter, std=0.4)
    prefix, top = backbone.split(blocks)
    tokens = prefix(pictures().double())
    assert has_shortcut(backbone.model)
    assert has_shortcut(top.model)

    fast, full = top(tokens), top.encode(tokens).pooled
    assert_close(fast, full)
    sources = [tokens, *top.parameters()]
    assert_close(*(torch.autograd.grad(out.sin().sum(), sources) for out in (fast, full)))


def test_class_token_shortcut_under_autocast():
    backbone = tiny_net("vit").backbone
    with torch.autocast("cpu", torch.bfloat16):
        low = backbone(pictures())
    assert_close(low.float(), backbone(pictures()), atol=0.1, rtol=0)


def test_a_hook_on_the_last_block_sees_every_token():
    backbone, shapes = tiny_net("vit").backbone, []
    backbone.stages()[-1][-1].register_forward_hook(lambda *call: shapes.append(call[2].shape))
    backbone(pictures())
    assert shapes == [(2, 5, 64)]
