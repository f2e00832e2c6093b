import json
import tomllib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fieldmark
from fieldmark import FieldmarkError
from fieldmark.algorithms.auto import AutoOptions
from fieldmark.engine.inputs import PrefixInputs
from fieldmark.training.auto import climb
from fieldmark.training.auto.ladder import make_plan, read_step
from fieldmark.training.auto.speed import Speed
from tests.photo_sets import weights_of

STEPS = ["probe blocks=2 cached_views=1", "protoreg-lp blocks=2 cached_views=2 epochs=4"]


def modelled(rung):
    block = 0.008 * (rung.size / 224) ** 2 * (4 if rung.backbone == "dinov2-base" else 1)
    return Speed(block * (12 - rung.blocks), block * rung.blocks, 3 * block * rung.blocks)


def plan_for(seconds, photos=(400, 100), **pinned):
    return make_plan("dinov2-small", 224, pinned, photos, modelled, lambda: seconds)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90s", 90),
        ("10m", 600),
        (" 10 Min", 600),
        ("1.5h", 5400),
        ("1h 30m", 5400),
        ("2 hours", 7200),
    ],
)
def test_a_budget_reads_as_people_type_it(text, seconds):
    assert AutoOptions(budget=text).seconds == seconds


@given(st.integers(1, 100_000), st.integers(4, 20_000))
def test_a_plan_fits_its_time_or_is_the_least_that_can_be_done(seconds, photos):
    plan = plan_for(seconds, (photos, photos // 4))
    fits = plan.probe_seconds + plan.later_seconds <= seconds
    assert fits or plan.steps() == ("probe size=112 blocks=0 cached_views=1",)


def test_more_time_buys_size_then_tuning_then_depth_then_a_larger_backbone():
    last = [read_step(plan_for(seconds).steps()[-1]) for seconds in (40, 60, 200, 1200, 3000, 9000)]
    assert [(step["size"], step["blocks"], step.get("backbone")) for step in last] == [
        ("168", "0", None),
        ("224", "0", None),
        ("224", "2", None),
        ("224", "4", None),
        ("336", "4", None),
        ("336", "4", "dinov2-base"),
    ]


def test_what_the_user_gives_is_kept_and_no_validation_means_no_tuning():
    pinned = {"backbone": "dinov2-small", "size": 224, "epochs": 3, "blocks": 1}
    assert (
        plan_for(1e6, **pinned).steps()[1]
        == "protoreg-lp size=224 blocks=1 cached_views=4 epochs=3 select=last"
    )
    assert plan_for(1e6, (500, 0)).steps() == ("probe size=224 blocks=0 cached_views=1",)


def test_a_slow_probe_shortens_the_tuning():
    plan = plan_for(600)
    left = 600 - 2 * plan.probe_seconds
    revised = plan.revised(2 * plan.probe_seconds, left)
    assert 0 < revised.epochs < plan.epochs
    assert 2 * revised.later_seconds <= left
    assert len(plan.revised(plan.probe_seconds, 1).steps()) == 1


@pytest.mark.parametrize("kind", ["cnn", "vit"])
def test_its_config_repeats_it_without_a_clock(kind, photos, tiny, tmp_path, monkeypatch, capsys):
    first = fieldmark.train(photos, tmp_path / "a", budget="5h", **tiny[kind])
    assert (first.metrics["method"], first.metrics["test"]["top1"]) == ("auto", 1)
    assert "scoring the test photos comes on top" in capsys.readouterr().err
    config = tomllib.loads((first.folder / "config.toml").read_text())
    assert [step.split()[0] for step in config["options"]["steps"]] == ["probe", "protoreg-lp"]

    monkeypatch.setattr(climb, "measure", lambda *_: pytest.fail("timed the machine"))
    second = fieldmark.train(config=first.folder / "config.toml", out=tmp_path / "b")
    assert second.model_path.read_bytes() == first.model_path.read_bytes()


@pytest.mark.parametrize("winner", ["probe", "protoreg-lp"])
def test_the_better_step_is_kept_and_then_learns_the_validation_photos(
    winner, photos, tiny, tmp_path, monkeypatch, assemblies
):
    monkeypatch.setattr(climb, "_merit", lambda t: (t.resolved.settings.method == winner, 0))
    settings = tiny["vit"] | {"method": "auto", "steps": STEPS}
    before = fieldmark.train(photos, tmp_path / "a", use_validation=False, **settings)
    kept = assemblies[winner != "probe"]
    assert torch.equal(weights_of(before)["head.weight"], kept.net.head.weight)

    after = fieldmark.train(photos, tmp_path / "b", **settings)
    assert len(assemblies[-1].loop.train) == 21
    assert not torch.equal(weights_of(after)["head.weight"], weights_of(before)["head.weight"])
    assert after.metrics["val"] == before.metrics["val"]


def test_steps_share_the_frozen_blocks_output_and_never_anothers(
    photos, tiny, tmp_path, monkeypatch
):
    encoded, encode = [], PrefixInputs._encode
    monkeypatch.setattr(
        PrefixInputs, "_encode", lambda self, x: encoded.append(len(x)) or encode(self, x)
    )
    steps = [*STEPS, "probe blocks=1 cached_views=1", "probe blocks=2 cached_views=1 size=48"]
    settings = tiny["vit"] | {"method": "auto", "use_validation": False}
    fieldmark.train(photos, tmp_path, steps=steps, **settings)
    assert sum(encoded) == 21 + 18 + 21 + 21


def test_ctrl_c_leaves_a_model_and_resuming_ends_as_unbroken(
    photos, tiny, tmp_path, interrupt, capsys
):
    settings = tiny["vit"] | {"budget": "5h"}
    whole = fieldmark.train(photos, tmp_path / "whole", **settings)
    interrupt(5)
    with pytest.raises(KeyboardInterrupt):
        fieldmark.train(photos, tmp_path / "run", **settings)
    assert "The best model so far" in capsys.readouterr().err
    assert fieldmark.evaluate(tmp_path / "run", photos)["top1"] == 1
    resumed = fieldmark.train(photos, tmp_path / "run", **settings)
    assert resumed.model_path.read_bytes() == whole.model_path.read_bytes()
    history = json.loads((resumed.folder / "history.json").read_text())["epochs"]
    assert history[-1]["stage"] == "final"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"budget": "10"}, "with its unit"),
        ({"budget": "0m"}, "with its unit"),
        ({"budget": "5m", "method": "ce"}, "--budget is for --method auto"),
        ({"budget": "5m", "blocks": "all"}, "Give blocks a number"),
        ({"method": "auto", "steps": ["probe", "ce 3"]}, "METHOD KEY=VALUE"),
        ({"method": "auto", "steps": ["auto"]}, "cannot be auto"),
    ],
)
def test_a_wrong_request_is_refused_before_any_work(settings, message, photos, tiny, tmp_path):
    with pytest.raises(FieldmarkError, match=message):
        fieldmark.train(photos, tmp_path / "run", **tiny["vit"], **settings)
    assert not (tmp_path / "run").exists()
