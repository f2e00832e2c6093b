"""Repositories in timm's format, and fieldmark's own models, as backbones."""

import json
import shutil
from unittest.mock import Mock

import pytest
import timm
import torch
from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import save_file
from torch.testing import assert_close

import fieldmark
from fieldmark.config.run_config import resolve
from fieldmark.errors import FieldmarkError
from fieldmark.inference.model_file import read_model
from fieldmark.models import hub
from fieldmark.models.loading import load_backbone, resolve_backbone
from fieldmark.models.weights import read_header
from tests.support import seeded

IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
ARGUMENTS = {"img_size": 32, "depth": 2, "num_heads": 4, "global_pool": "avg"}
QUICK = {"method": "probe", "device": "cpu", "precision": "fp32", "report": False}
REVISION = "1" * 40


def write_repository(folder, **changes):
    """Returns the model that the folder then holds."""
    with seeded(0):
        model = timm.create_model("test_vit", num_classes=7, **ARGUMENTS).eval()
    inputs = {"input_size": [3, 32, 32], "mean": [0.1, 0.2, 0.3], "interpolation": "bilinear"}
    config = {"architecture": "test_vit", "model_args": ARGUMENTS, "pretrained_cfg": inputs}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"num_classes": 7} | changes))
    save_file(model.state_dict(), folder / "model.safetensors")
    return model


def identity(backbone):
    return resolve({"data": "photos", "method": "ce", "backbone": backbone}).identity("")


def test_a_folder_gives_timms_model_and_counts_by_content(tmp_path):
    model = write_repository(folder := tmp_path / "a#1")
    backbone = load_backbone(f"local-dir:{folder}")
    assert_close(backbone.source_head(backbone(IMAGES)), model(IMAGES))
    assert (backbone.inputs.size, backbone.inputs.mean) == (32, (0.1, 0.2, 0.3))
    assert backbone.spec == resolve_backbone(str(folder)).spec
    assert load_backbone(str(folder), size=48).inputs.size == 48

    moved = shutil.copytree(folder, tmp_path / "moved")
    assert identity(moved) == identity(folder)
    write_repository(moved, model_args=ARGUMENTS | {"num_heads": 2})
    assert identity(moved) != identity(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "local-dir:other"}, "Unknown backbone"),
        ({"model_args": {"checkpoint_path": "other.pth"}}, "'checkpoint_path' is not an argument"),
        ({"model_args": {"colour": "red"}}, "config.json.*colour"),
        ({"model_args": {"depth": 1}}, "does not fit test_vit.*copy it again"),
        ({"pretrained_cfg": {"mean": [0.5]}}, "three channels"),
    ],
)
@pytest.mark.parametrize("function", [load_backbone, resolve_backbone])
def test_a_bad_config_is_refused(tmp_path, function, changes, message):
    write_repository(tmp_path, **changes)
    with pytest.raises(FieldmarkError, match=message):
        function(f"local-dir:{tmp_path}")


def test_a_repositorys_pickled_code_is_refused(tmp_path):
    torch.save(write_repository(tmp_path), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(FieldmarkError, match="would have to run code"):
        load_backbone(f"local-dir:{tmp_path}")


def test_a_hub_model_is_recorded_and_outlives_its_repository(photos, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    cached = tmp_path / "hub" / "models--someone--beetles"
    model = write_repository(snapshot := cached / "snapshots" / REVISION)
    (snapshot / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(REVISION)
    run = fieldmark.train(photos, tmp_path / "run", backbone="hf-hub:someone/beetles", **QUICK)
    assert capfd.readouterr().err.count("forbids commercial use") == 1

    shutil.rmtree(tmp_path / "hub")
    origin = {"repository": "someone/beetles", "revision": REVISION, "licence": "cc-by-nc-4.0"}
    saved = read_model(run.folder).net.backbone
    assert run.metrics["origin"] == saved.origin == load_backbone(str(run.folder)).origin == origin
    assert_close(saved(IMAGES), model.forward_head(model.forward_features(IMAGES), pre_logits=True))
    fieldmark.export(run, timm=tmp_path / "timm")
    exported = load_backbone(str(tmp_path / "timm"))
    assert_close(exported(IMAGES), saved(IMAGES))
    assert (exported.inputs, exported.origin["licence"]) == (saved.inputs, "cc-by-nc-4.0")


def test_a_gated_repository_is_named_as_the_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    refusal = GatedRepoError("401 Client Error.", response=Mock(headers={}))
    monkeypatch.setattr(hub, "get_hf_file_metadata", Mock(side_effect=refusal))
    with pytest.raises(FieldmarkError, match=r"gated repository.*timm/vit_small_patch16_dinov3"):
        load_backbone("dinov3-small")


@pytest.mark.parametrize("kind", ["cnn", "vit"])
def test_a_run_is_a_backbone_with_its_preprocessing(photos, tiny, tmp_path, kind):
    views = {"resize": "short-side", "eval_crop": 0.9, "interpolation": "nearest"}
    first = fieldmark.train(photos, tmp_path / "first", method="ce", **tiny[kind], **views)
    assert read_header(first.model_path)["backbone"].keys() == {"architecture", "size", "patches"}
    second = fieldmark.train(photos, tmp_path / "second", backbone=first, **QUICK)
    before, after = read_model(first.folder), read_model(second.folder)
    assert after.preprocessing == before.preprocessing
    assert_close(after.net.backbone.state_dict(), before.net.backbone.state_dict(), rtol=0, atol=0)
    assert load_backbone(str(first.folder), size=64).inputs.size == 64

    copy = shutil.copy(first.model_path, tmp_path / "copy.safetensors")
    assert identity(copy) == identity(first.folder) != identity(second.folder)
    with pytest.raises(FieldmarkError, match="replace its own backbone"):
        fieldmark.train(photos, first.folder, backbone=first.folder, overwrite=True, **QUICK)
    with pytest.raises(FieldmarkError, match="Leave --architecture out"):
        load_backbone(str(copy), architecture="resnet18")
    with pytest.raises(FieldmarkError, match=r"holds no model\.safetensors"):
        load_backbone(str(tmp_path))
