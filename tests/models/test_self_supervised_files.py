"""Tiny checkpoints with the keys that each project's training script or converter writes."""

from argparse import Namespace
from copy import deepcopy

import pytest
import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN
from torch import nn
from torch.testing import assert_close

from fieldmark.errors import FieldmarkError
from fieldmark.models.loading import build_backbone, load_backbone
from tests.support import seeded

IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def encoder(name, **arguments):
    usual = {"zero_init_last": False} if "resnet" in name else {"img_size": 32}
    with seeded(0):
        return timm.create_model(name, num_classes=0, **usual, **arguments).eval()


def under(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


def extras(*keys):
    return {key: torch.ones(4, 4) for key in keys}


def stale(weights):
    return {key: torch.zeros_like(value) for key, value in weights.items()}


def moco(weights):
    weights = weights | extras("fc.0.weight", "fc.2.weight")
    state = under("encoder_q.", weights) | under("encoder_k.", stale(weights))
    return {"epoch": 800, "state_dict": under("module.", state | extras("queue", "queue_ptr"))}


def mocov3(weights):
    weights = weights | extras("head.0.weight" if "cls_token" in weights else "fc.0.weight")
    state = under("base_encoder.", weights) | under("momentum_encoder.", stale(weights))
    return {"arch": "", "state_dict": under("module.", state | extras("predictor.0.weight"))}


def swav(weights):
    return under("module.", weights | extras("projection_head.0.weight", "prototypes.weight"))


def mae(weights):
    decoder = extras("mask_token", "decoder_embed.weight", "decoder_pos_embed", "decoder_pred.bias")
    return {"model": weights | decoder, "args": Namespace(mask_ratio=0.75)}


def load(tmp_path, checkpoint, architecture, name="weights.pth.tar"):
    torch.save(checkpoint, tmp_path / name)
    return load_backbone(str(tmp_path / name), architecture=architecture, size=32)


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        (moco, "test_resnet"),
        (mocov3, "test_resnet"),
        (mocov3, "test_vit"),
        (swav, "test_resnet"),
        (mae, "test_vit"),
    ],
)
def test_a_project_is_recognised_and_only_its_encoder_kept(tmp_path, layout, name):
    model = encoder(name)
    backbone = load(tmp_path, layout(model.state_dict()), name)
    assert backbone.spec.architecture == f"{layout.__name__}-{name}"
    assert backbone.source_head is None
    assert backbone.inputs.mean == IMAGENET_DEFAULT_MEAN != model.pretrained_cfg["mean"]
    assert_close(backbone(IMAGES), model(IMAGES))


def test_an_unknown_key_is_not_dropped_with_the_known_ones(tmp_path):
    checkpoint = moco(encoder("test_resnet").state_dict() | extras("neck.weight"))
    with pytest.raises(FieldmarkError, match=r"unused: neck\.weight"):
        load(tmp_path, checkpoint, "test_resnet")


@pytest.mark.parametrize("project", ["mae", "mocov3"])
def test_a_bare_vit_is_recognised_by_its_position_embedding(tmp_path, project):
    rates = 10_000 ** -(torch.arange(16) / 16)
    places = [(row, column) for row in range(2) for column in range(2)]
    rows = [
        torch.cat([wave(axis * rates) for axis in place for wave in (torch.sin, torch.cos)])
        for place in (place[::-1] if project == "mae" else place for place in places)
    ]
    positions = torch.stack([torch.zeros(64), *rows])[None]
    weights = encoder("test_vit").state_dict() | {"pos_embed": positions}
    assert load(tmp_path, {"model": weights}, "test_vit").spec.architecture == f"{project}-test_vit"


def test_the_small_vit_of_moco_v3_has_twelve_heads(tmp_path):
    model = encoder("vit_small_patch16_224", num_heads=12)
    backbone = load(tmp_path, mocov3(model.state_dict()), "vit_small_patch16_224")
    assert backbone.model.blocks[0].attn.num_heads == 12
    assert_close(backbone(IMAGES), model(IMAGES))


def test_simclr_takes_pixels_from_zero_to_one(tmp_path):
    model = encoder("test_resnet")
    checkpoint = {"state_dict": model.state_dict() | extras("fc.weight", "fc.bias")}
    backbone = load(tmp_path, checkpoint, "simclr-test_resnet")
    assert (backbone.inputs.mean, backbone.inputs.std) == ((0, 0, 0), (1, 1, 1))
    assert backbone.source_head is None
    assert_close(backbone(IMAGES), model(IMAGES))


def test_byol_pads_on_the_right_and_below(tmp_path):
    model = encoder("test_resnet")
    reference = deepcopy(model)
    for layer in reference.modules():
        if isinstance(layer, nn.Conv2d | nn.MaxPool2d) and layer.stride in (2, (2, 2)):
            layer.padding = (0, 0)  # each is 3 x 3 and meets an even side
            layer.register_forward_pre_hook(lambda _, args: nn.functional.pad(*args, (0, 1, 0, 1)))
    weights = {key: value for key, value in model.state_dict().items() if "tracked" not in key}
    backbone = load(tmp_path, weights | extras("fc.weight", "fc.bias"), "byol-test_resnet")
    assert backbone.source_head is None
    assert not torch.allclose(reference(IMAGES), model(IMAGES), atol=1e-3)
    assert_close(backbone(IMAGES), reference(IMAGES))

    rebuilt = build_backbone(backbone.spec)
    rebuilt.load_state_dict(backbone.state_dict())
    assert_close(rebuilt(IMAGES), reference(IMAGES))


@pytest.mark.parametrize(
    ("name", "project"), [("resnet50-1x.pth", "simclr"), ("pretrain_res50x1.pth.tar", "byol")]
)
def test_a_converted_file_asks_for_its_prefix(tmp_path, name, project):
    with pytest.raises(FieldmarkError, match=f"--architecture {project}-test_resnet"):
        load(tmp_path, encoder("test_resnet").state_dict(), "test_resnet", name)
