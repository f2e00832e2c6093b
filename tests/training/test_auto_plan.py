from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from fieldmark.training.auto.ladder import read_step
from hypothesis import given
from hypothesis import strategies as st

from fieldmark.config.auto import AutoOptions
from fieldmark.models.loading import load_backbone
from fieldmark.training.auto.cost_model import Speed, measure
from fieldmark.training.auto.planner import Job, make_plan


def modelled(rung):
    block = 0.008 * (rung.size / 224) ** 2 * (4 if rung.backbone == "dinov2-base" else 1)
    return Speed(block * (12 - rung.blocks), block * rung.blocks, 2 * block * rung.blocks)


def plan_for(seconds, photos=(400, 100), folds=1, speed=modelled, **pinned):
    train, val = photos
    job = Job(backbone="dinov2-small", size=224, pinned=pinned, train=train, val=val, folds=folds)
    return make_plan(job, speed, lambda: seconds)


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
    plan = plan_for(seconds, (photos, photos // 4), folds)
    assert plan.seconds <= seconds or plan.steps() == ("probe size=112 blocks=0 cached_views=1",)


def test_more_time_buys_size_tuning_resolution_depth_a_larger_backbone_and_concept_tuning():
    budgets = (35, 60, 200, 1000, 3500, 15_000, 200_000)
    last = [read_step(plan_for(seconds).steps()[-1]) for seconds in budgets]
    assert [(s["method"], s["size"], s["blocks"], s.get("backbone")) for s in last] == [
        ("probe", "168", "0", None),
        ("probe", "224", "0", None),
        ("protoreg-lp", "224", "2", None),
        ("protoreg-lp", "323", "2", None),
        ("protoreg-lp", "323", "4", None),
        ("protoreg-lp", "323", "4", "dinov2-base"),
        ("concept-tuning", "323", "4", "dinov2-base"),
    ]


def test_weights_that_cannot_be_had_end_the_ladder():
    plan = plan_for(1e6, speed=lambda rung: None if "base" in rung.backbone else modelled(rung))
    assert (plan.rung.backbone, plan.rung.blocks) == ("dinov2-small", 4)


def test_views_beyond_the_cache_are_priced_as_encoded_again():
    def plan(cache_bytes):
        job = Job(
            backbone="dinov2-small",
            size=224,
            pinned={},
            train=400,
            val=100,
            cache_bytes=cache_bytes,
        )
        return make_plan(job, lambda rung: modelled(rung)._replace(cached_bytes=10), lambda: 500)

    assert plan(1000).epochs < plan(100_000).epochs / 2


def test_a_model_of_one_size_is_not_shrunk():
    plan = plan_for(5, speed=lambda rung: modelled(rung) if rung.size == 224 else None)
    assert plan.steps() == ("probe size=224 blocks=0 cached_views=1",)


def test_what_the_user_gives_is_kept_and_no_validation_means_no_tuning():
    pinned = {"backbone": "dinov2-small", "size": 224, "epochs": 3, "blocks": 1}
    _, tuning = map(read_step, plan_for(1e6, **pinned).steps())
    assert (tuning["size"], tuning["epochs"], tuning["blocks"]) == ("224", "3", "1")
    assert "backbone" not in tuning
    assert plan_for(1e6, (500, 0)).steps() == ("probe size=224 blocks=0 cached_views=1",)


def test_a_slow_probe_shortens_the_tuning():
    plan = plan_for(400)
    left = 400 - 2 * plan.probe_seconds
    revised = plan.revised(2 * plan.probe_seconds, left)
    assert 0 < revised.epochs < plan.epochs
    assert revised.rung.cached_views < plan.rung.cached_views  # views go before epochs run out
    assert 2 * revised.tuning_seconds <= left
    assert len(plan.revised(plan.probe_seconds, 1).steps()) == 1


@given(st.floats(-10, 500), st.floats(0.1, 60))
def test_the_last_step_takes_no_more_time_than_is_left(left, pace):
    epochs = plan_for(400).final_epochs_within(left, pace)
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
    assert measure(backbone, 2, 16, runtime)[:3] == (1, 1, 1)
