"""Each family's card, on small random models of its kind."""

import os
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch.testing import assert_close

import fieldmark
from fieldmark.data.views import Preprocessing
from fieldmark.evaluation.calibration import Calibration
from fieldmark.inference.model_file import ModelBundle, write_model
from fieldmark.models.cards import CARDS
from fieldmark.models.loading import load_backbone
from fieldmark.models.net import Net
from tests.support import seeded

IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
SMALL = {"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2}


def shrink(monkeypatch, family):
    arguments = {**CARDS[family].arguments, "embed_dim": 24, "depth": 3, "num_heads": 2}
    monkeypatch.setitem(CARDS, family, replace(CARDS[family], arguments=arguments))


def randomised(model):
    """With no weight left at 0 or 1, where two swapped keys would go unseen."""
    with seeded(0):
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, std=0.3)
    return model.eval()


def preprocessing_of(backbone):
    side = 2 * backbone.inputs.size
    return Preprocessing(**vars(backbone.inputs), decode_side=side, resize="squash", eval_crop=1)


def test_dinov2_takes_a_state_dict_of_the_installed_transformers(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    shrink(monkeypatch, "dinov2")
    config = transformers.Dinov2Config(**SMALL, image_size=28, patch_size=14)
    reference, images = randomised(transformers.Dinov2Model(config)), IMAGES[..., :28, :28]
    torch.save(reference.state_dict(), path := tmp_path / "dinov2.pth")
    backbone = load_backbone(str(path), architecture="dinov2-small", size=28)
    assert_close(backbone(images), reference(images).pooler_output, atol=1e-5, rtol=0)


@pytest.mark.parametrize("whole", [True, False])
def test_siglip_keys_give_the_features_of_transformers(tmp_path, monkeypatch, whole):
    transformers = pytest.importorskip("transformers")
    shrink(monkeypatch, "siglip2")
    tower = SMALL | {"intermediate_size": 96}
    config = transformers.SiglipConfig(text_config=tower, vision_config=tower | {"image_size": 32})
    reference = randomised(transformers.SiglipModel(config))
    saved = reference if whole else reference.vision_model
    save_file(saved.state_dict(), path := tmp_path / "siglip.safetensors")
    backbone = load_backbone(str(path), architecture="siglip2-base", size=32)
    expected = reference.vision_model(IMAGES).pooler_output
    assert_close(backbone(IMAGES), expected, atol=1e-5, rtol=0)

    larger = load_backbone(str(path), architecture="siglip2-base", size=50)
    images = torch.nn.functional.interpolate(IMAGES, larger.inputs.size)
    expected = reference.vision_model(images, interpolate_pos_encoding=True).pooler_output
    assert_close(larger(images), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["dinov3-small", "vit_small_patch16_dinov3"])
def test_dinov3_has_its_class_token_under_the_short_name_alone(name):
    backbone = load_backbone(name, size=32, pretrained=False)
    tokens, is_short = backbone.model.forward_features(IMAGES), name == "dinov3-small"
    assert_close(backbone(IMAGES), tokens[:, 0] if is_short else tokens[:, 5:].mean(1))
    assert (backbone.with_patches() is not None) == (backbone.split(2) is not None) == is_short


@pytest.fixture(params=["siglip2", "dinov3"])
def backbone(request, monkeypatch):
    shrink(monkeypatch, request.param)
    return randomised(load_backbone(f"{request.param}-base", size=32, pretrained=False))


@pytest.mark.parametrize("blocks", [1, 2, 3])
def test_the_top_blocks_and_the_pooling_train_on_cached_tokens(backbone, blocks):
    backbone.freeze(blocks)
    prefix, top = backbone.split(blocks)
    assert_close(top(prefix(IMAGES)), backbone(IMAGES))
    assert_close(deepcopy(top)(prefix(IMAGES)), backbone(IMAGES))
    assert set(top.parameters()) == {p for p in backbone.parameters() if p.requires_grad}
    assert top.state_dict().keys() <= backbone.state_dict().keys()
    assert all(p.requires_grad for name, p in backbone.named_parameters() if "attn_pool" in name)


def test_a_model_is_explained_and_exported(backbone, tmp_path):
    bundle = ModelBundle(
        net=Net(backbone, randomised(torch.nn.Linear(backbone.dim, 2))),
        classes=("a", "b"),
        preprocessing=preprocessing_of(backbone),
        calibration=Calibration(),
        method="probe",
    )
    write_model(path := tmp_path / "model.safetensors", bundle)
    activation, to_map, pooled = backbone.encode_for_cam(IMAGES)
    assert to_map(torch.autograd.grad(pooled[:, 0].sum(), activation)[0]).abs().sum(1).all()
    # Each export compares its own outputs with PyTorch's, and raises if they differ.
    written = fieldmark.export(path, onnx=tmp_path / "model.onnx", timm=tmp_path / "timm")
    assert all(each.exists() for each in written)


@pytest.mark.hub
@pytest.mark.skipif("FIELDMARK_LARGE_DOWNLOADS" not in os.environ, reason="downloads 1.5 GB")
@torch.no_grad()
def test_siglip2_matches_transformers():
    transformers = pytest.importorskip("transformers")
    repository = "google/siglip2-base-patch16-224"
    grid = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    photo = Image.fromarray(grid).resize((400, 300))
    processor = transformers.AutoImageProcessor.from_pretrained(repository, backend="pil")
    reference = transformers.SiglipModel.from_pretrained(repository)
    expected = reference.get_image_features(**processor(photo, return_tensors="pt")).pooler_output
    backbone = load_backbone("siglip2-base")
    inputs = preprocessing_of(backbone)
    features = backbone(inputs.normalise(torch.tensor(inputs.view(photo))[None]))
    print(f"The largest gap is {(features - expected).abs().max():.1e}.")
    assert_close(features, expected, atol=1e-4, rtol=0)
