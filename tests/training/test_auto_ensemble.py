"""The average of several backbones."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import interpolate, linear, one_hot

import fieldmark
from fieldmark import FieldmarkError, analysis
from fieldmark.config.overrides import merge_overrides
from fieldmark.evaluation.held_out import HeldOut
from fieldmark.inference.model_file import read_model
from fieldmark.models.members import Resize
from fieldmark.models.weights import read_header
from fieldmark.training.auto import members
from fieldmark.training.auto.budget import BudgetScheduler
from fieldmark.training.auto.ensemble import averaging_weights, loss_of_average, promising
from tests.photo_sets import snapshot, write_set

pytestmark = pytest.mark.xdist_group("auto-ensemble")
QUICK = {"device": "cpu", "precision": "fp32", "report": False, "batch_size": 8}
LABELS = torch.arange(300) % 5


def outputs(signal, seed):
    """Calibrated logits, whose errors are independent of those of other seeds."""
    noise = torch.randn(300, 5, generator=torch.Generator().manual_seed(seed))
    return HeldOut(signal * (signal * one_hot(LABELS) + noise), LABELS, torch.zeros(300))


def test_only_a_backbone_that_helps_is_averaged():
    first, other = outputs(2, 0), outputs(2, 1)
    assert averaging_weights([first, other], False) == pytest.approx([0.5, 0.5], abs=0.1)
    assert averaging_weights([first, outputs(0.3, 1), first], False) == [1, 0, 0]


@given(st.lists(st.floats(0.1, 4), min_size=1, max_size=4), st.booleans())
def test_the_average_is_never_worse_than_its_first_model(signals, balanced):
    held = [outputs(signal, seed) for seed, signal in enumerate(signals)]
    weights = averaging_weights(held, balanced)
    assert weights[0] > 0
    assert sum(weights) == pytest.approx(1)
    assert loss_of_average(held, weights, balanced) <= held[0].loss(balanced) + 1e-6


def test_a_better_rival_is_tried_first_then_one_that_errs_differently_and_a_poor_one_never():
    winner = outputs(2.5, 0)
    rivals = {"alike": outputs(2.4, 0), "poor": outputs(0.3, 2), "different": outputs(2.3, 1)}
    pairs = {name: (winner, rival) for name, rival in (rivals | {"best": outputs(2.7, 0)}).items()}
    assert promising(pairs, False) == ["best", "different", "alike"]


@given(st.integers(4, 40), st.integers(4, 40))
def test_resize_is_antialiased_bilinear(size, new_size):
    images = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    expected = interpolate(images, new_size, mode="bilinear", antialias=True)
    torch.testing.assert_close(Resize(size, new_size)(images), expected)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("strays"), train=10, strays=3)


@pytest.fixture(scope="module")
def pair(trained, photos, tiny, tmp_path_factory):
    """Two backbones that differ in their size and their normalisation."""
    settings = tiny["vit"] | {"size": 48, "method": "probe"}
    vit = fieldmark.train(photos, tmp_path_factory.mktemp("vit"), **settings)
    (folder,) = fieldmark.export(vit, timm=vit.folder / "timm")
    config = json.loads((folder / "config.json").read_text())
    config["pretrained_cfg"] |= {"mean": [0.2, 0.5, 0.7], "std": [0.6, 0.4, 0.3]}
    (folder / "config.json").write_text(json.dumps(config))
    return [str(trained.model_path), f"local-dir:{folder}"]


@pytest.fixture(scope="module", autouse=True)
def _always_average():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(members, "averaging_weights", lambda *_: [0.6, 0.4])
        yield


def train(data, out, pair, **settings):
    settings = {"backbone": pair[0], "members": pair[1:], **QUICK, **settings}
    return fieldmark.train(data, out, **settings)


@pytest.fixture(scope="module")
def ensemble(data, pair, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ensemble")
    return train(data, folder, pair, steps=["probe"], use_validation=False, report=True)


def test_chosen_photos_promise_nothing_in_an_ensemble_either(data, pair, tmp_path):
    rows = [f"{path},{path.parent.name},chosen" for path in data.glob("train/*/*")]
    (table := tmp_path / "t.csv").write_text("\n".join(["image,label,sampling", *rows]))
    bundle = fieldmark.load(train(table, tmp_path / "run", pair, steps=["probe"])).bundle
    assert (len(bundle.net.members), bundle.calibration.on_chosen) == (1, True)


@pytest.mark.parametrize("order", [1, -1])
def test_the_saved_model_gives_the_held_out_outputs(order, data, pair, tmp_path):
    run = train(data, tmp_path, pair[::order], steps=["probe"], use_validation=False)
    model, val = fieldmark.load(run, device="cpu"), run.outputs("val")
    features, bundle = model.encoder.encode(val.photos), model.bundle
    logits = linear(features, bundle.net.head.weight, bundle.net.head.bias)
    torch.testing.assert_close(logits, val.logits, atol=2e-3, rtol=1e-3)
    assert isinstance(bundle.net.members[0].resize, Resize)
    scores = sorted(bundle.ood_score(features, logits).tolist())
    assert scores == pytest.approx(bundle.calibration.ood_scores, abs=1e-3)
    assert run.plan.weights == dict(zip(pair[::order], [0.6, 0.4], strict=True))


def test_its_file_is_of_a_format_that_older_readers_refuse(ensemble, trained):
    assert [read_header(run.model_path)["format"] for run in (ensemble, trained)] == [3, 2]
    assert "averaged with the frozen" in (ensemble.folder / "report.html").read_text()


def test_it_explains_exports_and_serves_as_a_backbone(ensemble, data, photos, tmp_path):
    model, photo = fieldmark.load(ensemble), data / "train/red/0.png"
    assert analysis.evidence(model, photo, method="cam").label == model.predict(photo)[0].label
    onnx, folder = tmp_path / "model.onnx", tmp_path / "timm"
    assert fieldmark.export(ensemble, onnx=onnx, timm=folder) == [folder, onnx]  # both verify
    again = fieldmark.train(photos, tmp_path / "run", backbone=ensemble, method="probe", **QUICK)
    assert "members" not in again.metrics
    assert "Left out" not in fieldmark.report(ensemble, out=tmp_path / "r.html").read_text()


def test_adding_a_class_keeps_the_members(ensemble, data, tmp_path):
    (tmp_path / "new").mkdir()
    for name in ("cyan", "pink"):
        (tmp_path / "new" / name).symlink_to(data / "test" / {"cyan": "blue", "pink": "red"}[name])
    added = fieldmark.add(ensemble, tmp_path / "new", tmp_path / "more.safetensors")
    old, new = (fieldmark.load(each).embed(data / "train/red") for each in (ensemble, added))
    np.testing.assert_array_equal(old, new)


def test_a_race_supplies_the_members_and_its_config_repeats_them(data, pair, tmp_path):
    run = fieldmark.train(data, tmp_path / "a", backbones=pair, epochs=2, **QUICK)
    assert sorted(run.plan.weights) == sorted(pair)
    before, config = snapshot(run.folder), run.folder / "config.toml"
    fieldmark.train(data, run, backbones=pair, epochs=2, **QUICK)
    fieldmark.train(config=config, out=run)
    assert snapshot(run.folder) == before
    again = fieldmark.train(config=config, out=tmp_path / "b")
    assert again.model_path.read_bytes() == run.model_path.read_bytes()
    single = fieldmark.train(config=config, out=tmp_path / "c", ensemble=False)
    assert not read_model(single.folder).net.members


def test_stopped_among_the_members_it_has_a_model_and_goes_on(data, pair, tmp_path):
    class Stop(fieldmark.Callback):
        def on_stage_start(self, name, method):
            if name == "member-1":
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fieldmark.train(data, tmp_path, backbones=pair, epochs=2, callback=Stop(), **QUICK)
    assert not read_model(tmp_path).net.members
    assert fieldmark.train(data, tmp_path, backbones=pair, epochs=2, **QUICK).metrics["members"]


@pytest.mark.parametrize(("seconds", "reserved", "kept"), [(100, 100, 1), (450, 0, 1), (700, 0, 0)])
def test_a_member_gets_time_only_within_the_budget(
    seconds, reserved, kept, data, pair, tmp_path, monkeypatch
):
    seen = []
    monkeypatch.setattr(members.Members, "_seconds", lambda *_: seconds)
    monkeypatch.setattr(
        BudgetScheduler, "plan_tuning", lambda s, plan, _: seen.append(s.clock.reserved) or plan
    )
    run = fieldmark.train(data, tmp_path, backbones=pair, **QUICK)
    assert (seen, len(run.config["options"]["members"])) == ([reserved], kept)


def test_a_given_member_that_got_no_time_is_not_in_the_config(data, pair, tmp_path, monkeypatch):
    monkeypatch.setattr(members.Members, "_seconds", lambda *_: 700)
    run = train(data, tmp_path, pair, epochs=2)
    assert run.config["options"]["members"] == []
    before = snapshot(tmp_path)
    fieldmark.train(config=tmp_path / "config.toml", out=tmp_path)
    train(data, tmp_path, pair, epochs=2)
    assert snapshot(tmp_path) == before


def test_a_flag_outdates_what_followed_from_the_stored_choice(tmp_path):
    config = tmp_path / "config.toml"
    config.write_text('backbone = "a"\nadapter = "none"\nlr = 0.1\n[options]\nmembers = ["b"]')
    assert "options.members" not in merge_overrides(config, {"backbone": "c"})
    assert "lr" not in merge_overrides(config, {"adapter": "lora"})
    assert {"lr", "options.members"} < merge_overrides(config, {"backbone": "a"}).keys()


def test_a_member_that_cannot_be_had_costs_only_itself(data, pair, tmp_path, monkeypatch):
    with pytest.raises(FieldmarkError, match="Unknown backbone"):
        train(data, tmp_path / "a", [pair[0], "dinov2-smal"])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    run = train(data, tmp_path / "b", [pair[0], "resnet18.a1_in1k"], steps=["probe"])
    assert json.loads((run.folder / "plan.json").read_text())["weights"] == {}
