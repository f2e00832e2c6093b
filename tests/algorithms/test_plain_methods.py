import json

import pytest
import torch
from safetensors.torch import load_file

import fieldmark
from fieldmark.models.backbone import Backbone
from tests.photo_sets import weights_of


def backbone_of(run):
    prefix = "backbone.model."
    return {k.removeprefix(prefix): v for k, v in weights_of(run).items() if k.startswith(prefix)}


def history_of(run):
    return json.loads((run.folder / "history.json").read_text())["epochs"]


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "probe"},
        {"method": "probe", "probe_solver": "epochs"},
        {"method": "probe", "probe_solver": "epochs", "blocks": "all"},
    ],
)
def test_a_probe_leaves_the_backbone_bit_identical(settings, photos, tiny, tmp_path):
    start = load_file(tiny["cnn"]["backbone"])
    end = backbone_of(fieldmark.train(photos, tmp_path, **tiny["cnn"] | settings))
    torch.testing.assert_close(end, {key: start[key] for key in end}, rtol=0, atol=0)


def test_a_probe_encodes_each_photo_once(photos, tiny, tmp_path, monkeypatch):
    encoded, forward = [], Backbone.forward

    def counting(self, images):
        encoded.append(len(images) * (images.ndim == 4))
        return forward(self, images)

    monkeypatch.setattr(Backbone, "forward", counting)
    run = fieldmark.train(photos, tmp_path, method="probe", **tiny["cnn"])
    assert sum(encoded) == sum(run.metrics["counts"].values())


def test_lp_ft_starts_from_the_probes_logits(photos, tiny, tmp_path, trained):
    run = fieldmark.train(photos, tmp_path, method="lp-ft", head_lr=0, **tiny["cnn"])
    images = torch.randn(5, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    probe, tuned = (fieldmark.load(each).bundle.net for each in (trained, run))
    features = probe.features(images)
    torch.testing.assert_close(tuned.head(features), probe.head(features), rtol=1e-3, atol=1e-3)
    assert not torch.equal(tuned.features(images), features)


@pytest.mark.parametrize(("patience", "epochs"), [(0, 5), (2, 3)])
def test_the_probe_phase_has_its_own_length_and_patience(patience, epochs, photos, tiny, tmp_path):
    probe = {"probe_solver": "epochs", "probe_epochs": 5, "probe_patience": patience}
    # With no rate the first epoch stays the best.
    run = fieldmark.train(
        photos, tmp_path, method="protoreg-lp", head_lr=0, select="last", **probe, **tiny["cnn"]
    )
    assert [each["stage"] for each in history_of(run)] == ["pre-tuning"] * epochs + ["tuning"] * 2


def test_scratch_loads_no_weights_and_trains_all_at_the_heads_rate(photos, tmp_path, monkeypatch):
    monkeypatch.setattr("fieldmark.models.hub.fetch", lambda *_: pytest.fail("fetched weights"))
    settings = {"method": "scratch", "backbone": "test_resnet", "size": 32, "epochs": 1, "lr": 0}
    still, moved = (
        backbone_of(fieldmark.train(photos, tmp_path / str(rate), head_lr=rate, **settings))
        for rate in (0, 0.01)
    )
    assert not torch.equal(still["conv1.0.weight"], moved["conv1.0.weight"])
