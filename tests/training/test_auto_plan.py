from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fieldmark.config.auto import AutoOptions
from fieldmark.models.loading import load_backbone
from fieldmark.training.auto.cost_model import CostModel, Speed, measure_speed
from fieldmark.training.auto.planner import Planner, make_candidates, probe_settings


def modelled(candidate):
    width = 4 if candidate.backbone == "dinov2-base" else 1
    block, top = 0.008 * (candidate.size / 224) ** 2 * width, candidate.blocks
    return Speed(block * (12 - top), block * top, 2 * block * top)


def plan_for(seconds, photos=(400, 100), speed=modelled, pinned=None, slowness=1, **cost):
    """The stages, where the probe takes `slowness` times its estimate."""
    left = [seconds]
    planner = Planner(
        candidates=make_candidates("dinov2-small", "dinov2-base", 224, pinned or {}),
        cost=CostModel(train=photos[0], val=photos[1], **cost),
        speed_of=speed,
        seconds_left=lambda: left[0],
    )
    probe = planner.probe(missing=sum(photos))
    left[0] -= slowness * probe.seconds
    return [probe, *(planner.tuning(sum(photos)) if probe.settings["blocks"] else ())]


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


@given(st.integers(1, 1_000_000), st.integers(4, 20_000), st.integers(1, 5))
def test_a_plan_fits_its_time_or_is_the_least_that_can_be_done(seconds, photos, folds):
    plan = plan_for(seconds, (photos, photos // 4), folds=folds)
    is_least = [each.settings for each in plan] == [probe_settings(112)]
    assert sum(each.seconds for each in plan) <= seconds or is_least


def test_more_time_buys_size_tuning_resolution_depth_and_a_larger_backbone():
    last = [plan_for(seconds)[-1] for seconds in (35, 60, 200, 1000, 3500, 200_000)]
    assert [(s.method, *map(s.settings.get, ("size", "blocks", "backbone"))) for s in last] == [
        ("probe", 168, 0, None),
        ("probe", 224, 0, None),
        ("protoreg-lp", 224, 2, None),
        ("protoreg-lp", 323, 2, None),
        ("protoreg-lp", 323, 4, None),
        ("protoreg-lp", 323, 4, "dinov2-base"),
    ]


def test_processes_train_folds_side_by_side_and_spare_ones_take_cheaper_candidates():
    (_, one), (_, five) = (plan_for(250, (80, 20), folds=5, ranks=ranks) for ranks in (1, 5))
    assert one.settings["size"] < five.settings["size"]
    _, *stages = plan_for(1e6, ranks=3)
    assert [(s.settings["blocks"], s.settings.get("backbone")) for s in stages] == [
        (4, "dinov2-base"),
        (4, None),
        (2, None),
    ]
    assert len(plan_for(1e6, folds=2, ranks=3)) == 2


def test_weights_that_cannot_be_had_end_the_candidates():
    last = plan_for(1e6, speed=lambda each: None if "base" in each.backbone else modelled(each))[-1]
    assert (last.settings.get("backbone"), last.settings["blocks"]) == (None, 4)


def test_views_beyond_the_cache_are_priced_as_encoded_again():
    def epochs(cache_bytes):
        def speed(candidate):
            return modelled(candidate)._replace(cached_bytes=10)

        return plan_for(500, speed=speed, cache_bytes=cache_bytes)[-1].settings.get("epochs", 0)

    assert 0 < epochs(5000) <= epochs(100_000) / 2


def test_stored_views_are_not_priced():
    cost, speed = CostModel(train=400, val=100), Speed(0.1, 0.01, 0.02)
    assert cost.tuning(speed, 2, 8, 0) - cost.tuning(speed, 2, 8, 500) == pytest.approx(50)


def test_a_model_of_one_size_is_not_shrunk():
    (probe,) = plan_for(5, speed=lambda each: modelled(each) if each.size == 224 else None)
    assert probe.settings == probe_settings(224)


def test_what_the_user_gives_is_kept_and_no_validation_means_no_tuning():
    pinned = {"backbone": "dinov2-small", "size": 224, "epochs": 3, "blocks": 1}
    _, tuning = (each.settings for each in plan_for(1e6, pinned=pinned))
    assert (tuning["size"], tuning["epochs"], tuning["blocks"]) == (224, 3, 1)
    assert "backbone" not in tuning
    assert [each.settings for each in plan_for(1e6, (500, 0))] == [probe_settings(224)]


def test_a_slow_probe_shortens_the_tuning():
    (probe, usual), (_, slow) = (plan_for(400, slowness=each) for each in (1, 3))
    assert 0 < slow.seconds < usual.seconds
    assert slow.settings["cached_views"] < usual.settings["cached_views"]  # views go first
    assert slow.seconds <= 400 - 3 * probe.seconds
    assert len(plan_for(400, slowness=8)) == 1


@given(st.floats(-10, 500), st.floats(0.1, 60))
def test_the_last_step_takes_no_more_time_than_is_left(left, pace):
    epochs = CostModel(train=400, val=100).final_epochs(Speed(0.08, 0.016, 0.032), pace, left)
    assert epochs == 0 or epochs * pace * 500 / 400 <= left


def test_in_bf16_the_slow_first_pass_of_a_shape_is_not_taken_for_the_pace(monkeypatch):
    clock, seen = [0.0], set()

    def tick(module, inputs):
        kind = module, inputs[0].shape, torch.is_grad_enabled()
        clock[0] += len(inputs[0]) * (1 if kind in seen else 10)
        seen.add(kind)

    backbone = load_backbone("resnet18", size=32, pretrained=False)
    for part in (parts := backbone.split(2)):
        part.register_forward_pre_hook(tick)
    monkeypatch.setattr(backbone, "split", lambda _: parts)
    timer = SimpleNamespace(perf_counter=lambda: clock[0])
    monkeypatch.setattr("fieldmark.training.auto.cost_model.time", timer)
    runtime = SimpleNamespace(device=torch.device("cpu"), bf16=True, autocast=nullcontext)
    assert measure_speed(backbone, 2, 16, runtime)[:3] == (1, 1, 1)


@pytest.mark.parametrize(("pinned", "views"), [({}, 0), ({"cached_views": 2}, 2)])
def test_a_backbone_that_cannot_be_split_gets_no_fixed_views_unless_asked(pinned, views):
    candidates = make_candidates("convnext_tiny", None, 224, pinned, can_split=False)
    assert {candidate.cached_views for candidate in candidates} == {views}
