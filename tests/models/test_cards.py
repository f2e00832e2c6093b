"""The table of families, and `resolve_backbone` against what `load_backbone` then gives."""

import os
from dataclasses import replace

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from fieldmark.errors import FieldmarkError
from fieldmark.models import hub
from fieldmark.models.cards import CARDS, BackboneCard, short_names
from fieldmark.models.loading import build_backbone, load_backbone, resolve_backbone
from tests.support import seeded, tiny_weights

DINOV2 = {"blocks": 2, "cached_views": 2, "epochs": 8, "lr": 2e-4, "head_lr": 1e-3}
TRANSFORMER = {"lr": 3e-5, "head_lr": 1e-3}
CNN = {"lr": 1e-4, "head_lr": 3e-3}
A1_TO_A3 = {"lr": 1e-3, "head_lr": 1e-2}
IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def no_download(monkeypatch):
    monkeypatch.setattr(hub, "fetch", lambda *_: pytest.fail("fetched weights"))


@pytest.mark.parametrize(
    ("name", "size", "recipe", "larger"),
    [
        ("dinov2-small", 224, DINOV2, "dinov2-base"),
        ("dinov2-base", 224, DINOV2, None),
        ("dinov3-small", 256, DINOV2, "dinov3-base"),
        ("vit_small_patch16_dinov3", 256, TRANSFORMER, None),
        ("siglip2-base", 224, DINOV2 | {"lr": 5e-5}, None),
        ("vit_small_patch14_reg4_dinov2", 518, DINOV2, None),
        ("vit_tiny_patch16_224", 224, TRANSFORMER, None),
        ("halonet50ts.a1h_in1k", 256, TRANSFORMER, None),
        ("resnet18", 224, A1_TO_A3, None),
        ("resnet18.a3_in1k", 160, A1_TO_A3, None),
        ("resnet18.tv_in1k", 224, CNN, None),
    ],
)
def test_a_name_has_its_family_defaults(name, size, recipe, larger):
    info = resolve_backbone(name)
    assert (info.inputs.size, info.recipe, info.larger) == (size, recipe, larger)


@pytest.mark.parametrize("name", short_names())
def test_every_short_name_resolves(name):
    assert name == name.lower()
    info = resolve_backbone(name.upper())
    assert info.name == info.spec.architecture == name
    if info.larger:
        assert resolve_backbone(info.larger).name == info.larger


@pytest.mark.parametrize(
    "name",
    [
        "test_resnet",
        "test_convnext",
        "test_efficientnet",
        "test_mambaout",
        "test_vit",
        "test_vit3",
        "byol-test_resnet",
        "mae-test_vit",
    ],
)
def test_resolving_agrees_with_loading_and_draws_nothing(name):
    state = torch.get_rng_state()
    info = resolve_backbone(name, size=43, pretrained=False)
    assert torch.equal(torch.get_rng_state(), state)
    backbone = load_backbone(name, size=43, pretrained=False)
    assert (info.spec, info.inputs) == (backbone.spec, backbone.inputs)
    assert info.recipe == (TRANSFORMER if backbone.is_transformer else CNN)


def test_a_file_does_not_take_the_recipe_of_its_architectures_tag(tmp_path):
    path = tmp_path / "dinov2.safetensors"
    save_file(timm.create_model("resnet18").state_dict(), path)
    info = resolve_backbone(str(path), architecture="resnet18.a1_in1k")
    assert (info.name, info.recipe, info.larger) == (str(path), CNN, None)


def test_a_file_is_read_once_until_it_changes(tmp_path, monkeypatch):
    path = tmp_path / "weights.pth"
    weights = timm.create_model("test_resnet", num_classes=0).state_dict()
    torch.save(weights, path)
    first = resolve_backbone(str(path), architecture="test_resnet")
    first.recipe.clear()
    with monkeypatch.context() as patch:
        patch.setattr(torch, "load", lambda *_, **__: pytest.fail("read again"))
        assert resolve_backbone(str(path), architecture="test_resnet") == replace(first, recipe=CNN)

    before = path.stat()
    torch.save({f"encoder_q.{key}": value for key, value in weights.items()}, path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    changed = resolve_backbone(str(path), architecture="test_resnet")
    loaded = load_backbone(str(path), architecture="test_resnet")
    assert changed.spec.architecture == "moco-test_resnet"
    assert (changed.spec, changed.inputs) == (loaded.spec, loaded.inputs)
    with pytest.raises(FieldmarkError, match="does not fit moco-test_vit"):
        resolve_backbone(str(path), architecture="test_vit")


def test_one_card_adds_a_family(tmp_path, monkeypatch):
    source = tiny_weights("vit", tmp_path)
    reference = load_backbone(source["backbone"], architecture="test_vit", size=32)
    path = tmp_path / "model.safetensors"
    save_file({f"tower.{key}": value for key, value in reference.model.state_dict().items()}, path)
    card = BackboneCard(
        names={"toy-small": "test_vit"},
        repository="Someone/{name}",
        inputs={"size": 32, "mean": (0.1, 0.2, 0.3)},
        larger={"toy-small": "test_vit2"},
        remap=lambda weights: {key.removeprefix("tower."): weights[key] for key in weights},
        recipe={"lr": 0.5},
    )
    monkeypatch.setitem(CARDS, "toy", card)
    info = resolve_backbone("someone/toy-small")
    assert (info.name, info.recipe, info.larger) == ("toy-small", {"lr": 0.5}, "test_vit2")
    assert (info.inputs.size, info.inputs.mean) == (32, (0.1, 0.2, 0.3))

    monkeypatch.setattr(hub, "fetch", lambda _, source, __: {"Someone/toy-small": path}[source])
    backbone = load_backbone("toy-small")
    assert backbone.inputs == build_backbone(backbone.spec).inputs == info.inputs
    assert_close(backbone(IMAGES), reference(IMAGES))


@pytest.mark.parametrize("name", ["test_vit3", "swin_tiny_patch4_window7_224"])
def test_skipped_initialisation_leaves_nothing_unset(name):
    with seeded(0):
        reference = load_backbone(name, size=32, pretrained=False)
    rebuilt = build_backbone(reference.spec)
    rebuilt.load_state_dict(reference.state_dict())
    assert_close(dict(rebuilt.named_buffers()), dict(reference.named_buffers()))
    assert torch.equal(rebuilt(IMAGES), reference(IMAGES))


def test_untrained_weights_are_timms_own_for_the_seed():
    with seeded(3):
        backbone = load_backbone("test_vit", size=32, pretrained=False)
    with seeded(3):
        expected = timm.create_model("test_vit", img_size=32)
    expected.reset_classifier(0)
    assert_close(backbone.model.state_dict(), expected.state_dict(), rtol=0, atol=0)
