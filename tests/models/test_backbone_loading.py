import json
from argparse import Namespace
from dataclasses import asdict
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import timm
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from fieldmark.errors import FieldmarkError
from fieldmark.models import hub
from fieldmark.models.cards import CARDS, BackboneCard
from fieldmark.models.loading import build_backbone, is_downloaded, load_backbone, resolve_backbone
from fieldmark.models.names import BackboneSpec, canonical_name
from tests.support import seeded, tiny_weights

IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def cnn_weights(tmp_path_factory):
    return load_file(tiny_weights("cnn", tmp_path_factory.mktemp("weights"))["backbone"])


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """An empty hub cache and no network. Returns a function that caches a file."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def cache(name, weights):
        folder = tmp_path / f"models--timm--{name}"
        (folder / "refs").mkdir(parents=True)
        (folder / "refs/main").write_text("0" * 40)
        path = folder / "snapshots" / ("0" * 40) / "model.safetensors"
        path.parent.mkdir(parents=True)
        save_file(weights, path)
        return path

    return cache


@pytest.mark.parametrize(
    ("typed", "canonical"),
    [
        ("resnet18", "resnet18.a1_in1k"),
        (" timm/ResNet50.TV_in1k", "resnet50.tv_in1k"),
        ("tv_resnet50", "resnet50.tv_in1k"),
        ("facebook/DINOv2-small", "dinov2-small"),
        ("hf-hub:timm/convnext_tiny.fb_in22k", "convnext_tiny.fb_in22k"),
        ("hf-hub:google/siglip2-base-patch16-224", "siglip2-base"),
        ("hf_hub:Someone/Moths", "hf-hub:Someone/Moths"),
        ("BYOL-resnet50", "byol-resnet50"),
    ],
)
def test_names_are_normalised(typed, canonical):
    assert canonical_name(typed) == canonical_name(canonical) == canonical


def test_a_file_name_becomes_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("Moths.PTH").touch()
    assert canonical_name("Moths.PTH") == str(Path.cwd() / "Moths.PTH")


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("resnett50", {}, "Did you mean 'resnet50'"),
        ("dinov2_small", {}, "Did you mean 'dinov2-small'"),
        ("resnet50.a1_1k", {}, "Did you mean 'resnet50.a1_in1k'"),
        ("absent.pth", {}, "no such weights file"),
        ("hf-hub:moths", {}, "Give hf-hub:OWNER/NAME"),
        ("hf-hub:someone/moths", {}, "not cached.*local-dir:FOLDER"),
        ("local-dir:absent", {}, "not a folder in timm's format"),
        ("resnet200", {}, "no pretrained weights"),
        ("byol-resnet50", {}, "no pretrained weights.*--backbone FILE"),
        ("resnet18", {"architecture": "resnet50"}, "is for a weights file"),
        ("resnet18", {"size": 0}, "from 16 to 2048"),
        ("resnet18", {"size": 100_000}, "from 16 to 2048"),
    ],
)
@pytest.mark.parametrize("function", [load_backbone, resolve_backbone])
def test_a_bad_request_names_its_cause(offline, function, name, settings, message):
    with pytest.raises(FieldmarkError, match=message):
        function(name, **settings)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("resnet18", {}, "not cached and could not be downloaded"),
        ("dinov2-small", {}, "not cached.*facebook/dinov2-small"),
        ("densenet121", {"size": 16, "pretrained": False}, "cannot take pictures of 16 px"),
    ],
)
def test_a_failed_load_names_its_cause(offline, name, settings, message):
    with pytest.raises(FieldmarkError, match=message):
        load_backbone(name, **settings)


def test_cached_weights_load_without_a_request(offline, monkeypatch):
    model = timm.create_model("test_resnet").eval()
    path = offline("test_resnet.r160_in1k", model.state_dict())
    for request in ("get_hf_file_metadata", "hf_hub_download"):
        monkeypatch.setattr(hub, request, lambda *_: pytest.fail("asked the hub"))
    backbone = load_backbone("test_resnet")
    assert backbone.inputs.size == 160
    assert_close(backbone.source_head(backbone(IMAGES)), model(IMAGES))

    damaged = path.read_bytes()[:1000]
    path.unlink()
    path.write_bytes(damaged)
    with pytest.raises(FieldmarkError, match=r"damaged\. Delete"):
        load_backbone("test_resnet")


@pytest.mark.parametrize(
    ("filename", "size", "logged"),
    [
        ("model.safetensors", 1_500_800_904, ["Downloading toy (1.5 GB) from a/b."]),
        ("model.safetensors", 999_900_000, ["Downloading toy (1.0 GB) from a/b."]),
        ("tokenizer.json", 1_000_000, ["Downloading tokenizer.json of toy (1 MB) from a/b."]),
        ("config.json", 999_999, []),
        ("config.json", None, []),
    ],
)
def test_a_large_download_is_announced_first(offline, monkeypatch, filename, size, logged):
    events = []
    monkeypatch.setattr(hub.logger, "info", events.append)
    monkeypatch.setattr(hub, "get_hf_file_metadata", lambda _: SimpleNamespace(size=size))
    monkeypatch.setattr(hub, "hf_hub_download", lambda *_: events.append("download") or filename)
    hub.fetch("toy", "a/b", [filename])
    assert events == [*logged, "download"]


def test_downloads_are_timed_even_if_they_fail(offline, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "monotonic", iter([0, 5, 10, 17, 20, 23]).__next__)
    monkeypatch.setattr(hub, "_download_times", [])
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(timm, "create_model", Mock(side_effect=OSError("no network")))
    for name in ("test_resnet", "gcvit_xxtiny"):  # timm itself downloads the second, from a URL
        with pytest.raises(FieldmarkError, match="not cached"):
            load_backbone(name)
    assert hub.download_seconds() == 12
    offline("cached", {})
    hub.fetch("toy", "timm/cached", hub.WEIGHTS)
    assert hub.download_seconds() == 12
    monkeypatch.setattr(hub, "get_hf_file_metadata", lambda _: SimpleNamespace(size=1))
    monkeypatch.setattr(hub, "hf_hub_download", lambda *_: "file")
    hub.fetch("toy", "a/b", hub.WEIGHTS)
    assert hub.download_seconds() == 15


@pytest.mark.parametrize(
    ("name", "repository", "files"),
    [
        ("ResNet18", "timm/resnet18.a1_in1k", ["pytorch_model.bin"]),
        ("dinov2-small", "facebook/dinov2-small", ["model.safetensors"]),
        ("dinov3-small", "timm/vit_small_patch16_dinov3.lvd1689m", ["model.safetensors"]),
        ("hf-hub:someone/moths", "someone/moths", ["model.safetensors", "config.json"]),
        ("hf-hub:someone/moths", "someone/moths", ["config.json", "pytorch_model.bin"]),
    ],
)
def test_a_backbone_is_downloaded_with_its_last_file(offline, tmp_path, name, repository, files):
    folder = tmp_path / f"models--{repository.replace('/', '--')}"
    (snapshot := folder / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (folder / "refs").mkdir()
    (folder / "refs/main").write_text(snapshot.name)
    for file in files:
        assert not is_downloaded(name)
        (snapshot / file).touch()
    assert is_downloaded(name)


def test_weights_from_a_url_are_looked_for_in_torchs_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (folder := tmp_path / "hub/checkpoints").mkdir(parents=True)
    assert not is_downloaded("gcvit_base")
    (folder / "gcvit_base_224_nvidia-f009139b.pth").touch()
    assert is_downloaded("gcvit_base")


def test_local_weights_count_as_downloaded(offline, tmp_path):
    (tmp_path / "model.safetensors").touch()
    assert is_downloaded(str(tmp_path / "model.safetensors"))
    assert is_downloaded(str(tmp_path))
    assert is_downloaded(f"local-dir:{tmp_path}")
    offline("resnet50.a1_in1k", {})
    assert not is_downloaded("byol-resnet50")


def test_a_short_name_without_a_repository_takes_timms_weights(offline, monkeypatch):
    model = timm.create_model("test_vit").eval()
    offline("test_vit.r160_in1k", model.state_dict())
    monkeypatch.setitem(CARDS, "toy", BackboneCard(names={"toy-vit": "test_vit.r160_in1k"}))
    backbone, images = load_backbone("toy-vit"), IMAGES.repeat(1, 1, 5, 5)
    assert backbone.spec == resolve_backbone("toy-vit").spec == BackboneSpec("toy-vit", 160)
    assert_close(backbone.source_head(backbone(images)), model(images))


@pytest.mark.parametrize("kind", ["cnn", "vit"])
def test_a_spec_rebuilds_the_architecture(offline, tmp_path, kind):
    saved = tiny_weights(kind, tmp_path)
    backbone = load_backbone(saved["backbone"], architecture=saved["architecture"], size=43)
    assert backbone.inputs.size == {"cnn": 43, "vit": 48}[kind]
    rebuilt = build_backbone(BackboneSpec(**json.loads(json.dumps(asdict(backbone.spec)))))
    rebuilt.load_state_dict(backbone.state_dict())
    assert (rebuilt.inputs, rebuilt.source_head) == (backbone.inputs, None)
    assert_close(rebuilt(IMAGES), backbone(IMAGES))


@pytest.mark.parametrize(
    "spec",
    [
        BackboneSpec("hf-hub:timm/resnet18.a1_in1k", 224),
        BackboneSpec("local-dir:weights", 224),
        BackboneSpec("weights.pth", 224),
        BackboneSpec(None, 224),
        BackboneSpec("resnet18", "224"),
        BackboneSpec("resnet18", 10**6),
    ],
)
def test_a_spec_names_only_registered_models(offline, spec):
    with pytest.raises(FieldmarkError):
        build_backbone(spec)


def prefixed(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("plain.pt", lambda weights: weights),
        ("old.bin", lambda weights: {k: v for k, v in weights.items() if "tracked" not in k}),
        ("ranks.pth.tar", lambda weights: {"state_dict": prefixed("module.", weights), "epoch": 3}),
        ("lightning.ckpt", lambda weights: {"state_dict": prefixed("model._orig_mod.", weights)}),
        ("flags.pth", lambda weights: {"model": weights, "args": Namespace(lr=0.1)}),
    ],
)
def test_checkpoints_load_as_people_save_them(tmp_path, cnn_weights, name, wrap):
    torch.save(wrap(cnn_weights), tmp_path / name)
    backbone = load_backbone(str(tmp_path / name), architecture="test_resnet")
    head = prefixed("fc.", backbone.source_head.state_dict())
    assert_close(backbone.model.state_dict() | head, cnn_weights)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: {k: v for k, v in w.items() if k != "bn1.bias"}, "missing: bn1.bias"),
        (lambda w: w | {"extra.weight": torch.ones(1)}, "unused: extra.weight"),
        (lambda w: w | {"bn1.bias": torch.ones(1)}, r"wrong shape: bn1.bias is \[1\]"),
        (lambda w: {"epoch": 3}, "holds no model weights"),
        (lambda w: torch.ones(3), "holds no model weights"),
        (lambda w: torch.nn.Linear(2, 2), r"run code.*\(torch.nn.modules.linear.Linear\)"),
        (lambda w: {"model": w, "rate": Fraction(1, 3)}, r"run code.*\(fractions.Fraction\)"),
    ],
)
@pytest.mark.parametrize("function", [load_backbone, resolve_backbone])
def test_a_file_that_does_not_fit_is_refused(tmp_path, cnn_weights, function, change, message):
    torch.save(change(cnn_weights), tmp_path / "weights.pth")
    with pytest.raises(FieldmarkError, match=f"weights.pth.*{message}"):
        function(str(tmp_path / "weights.pth"), architecture="test_resnet")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_code_is_refused_in_older_formats_too(tmp_path):
    torch.save(Fraction(1, 3), tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    torch.jit.save(torch.jit.script(torch.nn.Linear(2, 2)), tmp_path / "script.pt")
    for name, cause in [("old.pth", "pickled objects"), ("script.pt", "TorchScript")]:
        with pytest.raises(FieldmarkError, match=f"run code.*{cause}"):
            load_backbone(str(tmp_path / name), architecture="test_resnet")


@pytest.mark.parametrize("name", ["weights.pth", "weights.safetensors"])
@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", b"PK\x03\x04 cut short"])
def test_a_file_that_is_not_weights_is_refused(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(FieldmarkError, match="not a weights file"):
        load_backbone(str(tmp_path / name), architecture="test_resnet")
    with pytest.raises(FieldmarkError, match="Add --architecture NAME"):
        load_backbone(str(tmp_path / name))


@pytest.mark.parametrize("zeroed", [False, True])
def test_an_absent_or_zeroed_classifier_is_no_source_head(tmp_path, cnn_weights, zeroed):
    weights = {key: value for key, value in cnn_weights.items() if not key.startswith("fc.")}
    if zeroed:
        weights |= {"fc.weight": torch.zeros(10, 96), "fc.bias": torch.zeros(10)}
    save_file(weights, path := tmp_path / "weights.safetensors")
    assert load_backbone(str(path), architecture="test_resnet").source_head is None


def test_an_image_text_projection_is_no_source_head(offline):
    name = "vit_xsmall_patch16_clip_224.tinyclip_yfcc15m"
    path = offline(name, timm.create_model(name).state_dict())
    assert load_backbone(name, size=32).source_head is None
    assert load_backbone(str(path), architecture=name, size=32).source_head is None


@pytest.mark.hub
def test_resnet_from_the_hub_keeps_its_classifier():
    backbone = load_backbone("resnet18")
    path = hub.fetch("resnet18", "timm/resnet18.a1_in1k", ["model.safetensors"])
    reference = timm.create_model("resnet18", checkpoint_path=path).eval()
    assert_close(backbone.source_head(backbone(IMAGES)), reference(IMAGES))


@pytest.mark.hub
@pytest.mark.parametrize("name", ["dinov2-small", "dinov2-base"])
@torch.no_grad()
def test_dinov2_matches_transformers(name):
    transformers = pytest.importorskip("transformers")
    backbone = load_backbone(name)
    assert (backbone.inputs.size, backbone.token_size, backbone.source_head) == (224, 14, None)
    path = hub.fetch(name, f"facebook/{name}", ["config.json"])
    reference = transformers.Dinov2Model.from_pretrained(path.parent)
    with seeded(0):
        picture = torch.nn.functional.interpolate(torch.randn(1, 3, 7, 7), 224, mode="bicubic")
    expected = reference(picture).last_hidden_state
    assert_close(backbone(picture), expected[:, 0], atol=1e-4, rtol=0)
    patches = backbone.encode(picture).map.flatten(2).mT
    assert_close(patches, expected[:, 1:], atol=1e-3, rtol=0)
