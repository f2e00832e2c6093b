"""The budget as a deadline, on a clock that only the work itself moves."""

import json
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fieldmark
from fieldmark.data.dataset import Sample, Splits
from fieldmark.data.splits import keep_first
from fieldmark.engine.step import TrainStep
from fieldmark.features.encoder import Encoder
from fieldmark.models import hub
from fieldmark.training.auto import budget, clock, runner, selection
from tests.photo_sets import write_set


@pytest.fixture(scope="module")
def hard(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("hard"), train=10, strays=3)


@pytest.fixture
def costs(monkeypatch):
    """The seconds that a photo's encoding and an optimiser step take, which no timing foresees."""
    costs = {"now": 0, "photo": 0, "step": 0}
    compute, step = Encoder._compute, TrainStep.step

    def spend(seconds):
        costs["now"] += seconds

    monkeypatch.setattr("fieldmark.training.auto.clock.Clock._now", lambda _: costs["now"])
    monkeypatch.setattr(
        "fieldmark.engine.loop.time", type("T", (), {"perf_counter": lambda: costs["now"]})
    )
    monkeypatch.setattr(
        Encoder, "_compute", lambda s, x: spend(len(x) * costs["photo"]) or compute(s, x)
    )
    monkeypatch.setattr(TrainStep, "step", lambda *a: spend(costs["step"]) or step(*a))
    monkeypatch.setattr(selection, "HELD_OUT_TUNED", 1)
    return costs


def repeats(run, out):
    again = fieldmark.train(config=run.folder / "config.toml", out=out)
    return again.model_path.read_bytes() == run.model_path.read_bytes()


@pytest.mark.parametrize("max_photos", [None, 300])
def test_a_set_too_large_is_cut_evenly_and_says_so(max_photos, costs, tiny, tmp_path, capsys):
    data, costs["photo"] = write_set(tmp_path / "data", train=(150, 150, 10)), 4
    run = fieldmark.train(
        data,
        tmp_path / "run",
        score_test=False,
        max_photos=max_photos,
        **tiny["cnn"] | {"report": True},
    )
    assert 540 <= costs["now"] <= 660
    counts, split = run.metrics["counts"], json.loads((run.folder / "split.json").read_text())
    assert counts["train"] + counts["val"] == run.plan.max_photos == 310 - len(split["unused"])
    assert "red" not in {photo["label"] for photo in split["unused"]}
    assert len(run.outputs("val").labels) == counts["val"]
    assert (
        f"learns from {run.plan.max_photos} of the {max_photos or 310} photos"
        in capsys.readouterr().err
    )
    assert "went unused" in (run.folder / "report.html").read_text()
    assert repeats(run, tmp_path / "again")


def test_a_machine_that_turns_busy_ends_the_tuning_early(costs, hard, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "compare_stages", lambda *_: (True, 0))
    costs["step"] = 40  # three steps an epoch
    run = fieldmark.train(hard, tmp_path / "run", **tiny["vit"] | {"epochs": 10})
    assert (run.plan.stages[1].settings["stop_after"], costs["now"]) == (4, 480)
    assert run.plan.selected == "step-2"
    assert repeats(run, tmp_path / "again")


def test_a_tuning_that_outlasts_the_budget_is_dropped(costs, hard, tiny, tmp_path):
    costs["step"] = 320
    run = fieldmark.train(hard, tmp_path / "run", **tiny["vit"])
    assert (costs["now"], run.plan.selected, run.plan.stages[1].timed_out) == (640, "step-1", True)
    assert repeats(run, tmp_path / "again")


def test_downloads_do_not_count(monkeypatch):
    timer = clock.Clock(100)
    before = hub.download_seconds()
    monkeypatch.setattr(clock, "download_seconds", lambda: before + 1000)
    assert timer.elapsed() < -900


def test_a_diverging_step_is_dropped_and_the_run_finishes(hard, tiny, tmp_path, capsys):
    run = fieldmark.train(hard, tmp_path, lr=1e30, **tiny["vit"] | {"report": True})
    assert "diverged" in run.plan.stages[1].dropped
    assert (run.plan.selected, run.metrics["test"]["top1"]) == ("step-1", 1)
    assert "--overwrite" not in capsys.readouterr().err


def test_a_final_tuning_that_fails_leaves_the_net_before_it(hard, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "compare_stages", lambda *_: (True, 0))
    monkeypatch.setattr(selection, "HELD_OUT_TUNED", 1)
    without = fieldmark.train(hard, tmp_path / "a", final_epochs=0, **tiny["vit"])
    step = TrainStep.step

    def failing(self, *arguments):
        terms = step(self, *arguments)
        if not len(self.method.task.val):
            raise torch.OutOfMemoryError
        return terms

    monkeypatch.setattr(TrainStep, "step", failing)
    run = fieldmark.train(hard, tmp_path / "b", final_epochs=2, **tiny["vit"])
    assert run.model_path.read_bytes() == without.model_path.read_bytes()


@pytest.mark.parametrize(("most_blocks", "stages"), [(0, 1), (2, 2)])
def test_the_plan_does_without_what_runs_out_of_memory(
    most_blocks, stages, hard, tiny, tmp_path, monkeypatch, capsys
):
    measure = budget.measure_speed

    def short_of_memory(backbone, blocks, *rest):
        if blocks > most_blocks:
            raise torch.OutOfMemoryError
        return measure(backbone, blocks, *rest)

    monkeypatch.setattr(budget, "measure_speed", short_of_memory)
    monkeypatch.setattr(selection, "HELD_OUT_TUNED", 1)
    run = fieldmark.train(hard, tmp_path, budget="10m", final_epochs=0, **tiny["vit"])
    assert len(run.plan.stages) == stages
    assert all(stage.settings["blocks"] <= most_blocks for stage in run.plan.stages)
    assert "ran out of memory" in capsys.readouterr().err


def test_the_only_step_still_fails_the_run(hard, tiny, tmp_path):
    with pytest.raises(fieldmark.FieldmarkError, match="diverged"):
        fieldmark.train(hard, tmp_path, steps=["ce lr=1e30"], **tiny["vit"])


def test_a_class_with_one_photo_is_predicted_and_its_lack_of_a_score_is_said(
    tiny, tmp_path, capsys
):
    data = write_set(tmp_path / "data", train=(40, 40, 1), test=10)
    run = fieldmark.train(data, tmp_path / "run", **tiny["cnn"])
    said = capsys.readouterr().err
    assert "WhitenedLogistic" in said
    assert "of 2 of the 3 classes" in said
    assert "nothing to gain" not in said
    assert (run.metrics["val"]["unscored_classes"], run.metrics["test"]["balanced"]) == (1, 1)


@given(
    st.lists(st.tuples(st.integers(1, 12), st.integers(0, 4)), min_size=2, max_size=5),
    st.integers(1, 60),
)
def test_a_cut_keeps_every_class_and_a_larger_one_extends_it(sizes, photos):
    train, val = (
        tuple(
            Sample(f"{part}/{c}/{n}", str(c))
            for c, size in enumerate(sizes)
            for n in range(size[part])
        )
        for part in (0, 1)
    )
    splits = Splits(tuple(map(str, range(len(sizes)))), train, val, ())
    cut, larger = keep_first(splits, photos, 0), keep_first(splits, photos + 3, 0)
    assert len(cut.train + cut.val) == min(max(photos, len(sizes)), len(train + val))
    assert {*cut.train, *cut.val} <= {*larger.train, *larger.val}
    kept = Counter(sample.label for sample in cut.train)
    assert all(
        kept[str(c)] >= min(size[0], max(1, max(kept.values()) - 1)) for c, size in enumerate(sizes)
    )
