"""What the release stored opens whole, in another folder than it was written in."""

import csv

import pytest
from safetensors.torch import load_file

import fieldmark
from fieldmark import analysis
from tests.release import common

pytestmark = pytest.mark.xdist_group("release-stored")

FINISHED = ["single", "auto-kept", "auto-dropped"]
STOPPED = [name for name in common.RUNS if name.endswith("-stopped")]


def stored(name, folder):
    return common.read_json(common.unpack(name, folder) / "expected.json")


def assert_holds(present, released, tolerance=1e-6, ignored=(), path=""):
    """`present` has all that `released` has, and may have further keys."""
    if isinstance(released, dict):
        for key in released.keys() - set(ignored):
            assert_holds(present[key], released[key], tolerance, ignored, f"{path}.{key}")
    elif isinstance(released, list):
        assert len(present) == len(released), path
        for number, pair in enumerate(zip(present, released, strict=True)):
            assert_holds(*pair, tolerance, ignored, f"{path}[{number}]")
    elif isinstance(released, float):
        assert present == pytest.approx(released, rel=tolerance, abs=tolerance), path
    else:
        assert present == released, path


def tuning(rows):
    """The epochs of the main tuning, without its probe and its further folds."""
    return [row for row in rows if row["stage"] in ("tuning", "step-2")]


def assert_trained_alike(run, rows, expected, inputs):
    """The tolerances allow for another processor's rounding, but not for a lost optimiser."""
    released = expected["epochs"][expected.get("epochs_before_stop", 0) :]
    losses = [{key: row[key] for key in ("epoch", "loss")} for row in tuning(released)]
    assert losses
    assert_holds(tuning(rows), losses, 0.002)
    for key in ("classes", "counts"):
        assert_holds(run.metrics[key], expected["metrics"][key])
    assert run.metrics["test"]["top1"] == pytest.approx(
        expected["metrics"]["test"]["top1"], abs=0.12
    )
    if run.metrics["method"] != "auto":  # whose choice among heads can turn on rounding
        present = common.predictions(run, inputs / "photos" / "test")
        assert_holds(present, expected["predictions"], 0.03, ignored=("unknown", "candidates"))


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_reads_and_predicts_as_it_did(name, inputs, tmp_path):
    expected, run = stored(name, tmp_path), tmp_path / "run"
    assert_holds(common.predictions(run, inputs / "photos/test"), expected["predictions"], 1e-3)
    assert_holds(fieldmark.Run(run).metrics, expected["metrics"], ignored=["format"])
    logits = load_file(run / "outputs.safetensors")["test.logits"]
    assert analysis.read_outputs(run).logits.tolist() == logits.tolist()


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_is_not_trained_again(name, inputs, tmp_path):
    expected, folder = stored(name, tmp_path), tmp_path / "run"
    model = (folder / "model.safetensors").read_bytes()
    files = {"data": inputs / "photos", "backbone": inputs / "tiny-vit.safetensors"}
    with common.optimiser_steps() as steps:
        common.train(name, inputs, folder)
        run = fieldmark.train(
            out=folder, config=folder / "config.toml", architecture="test_vit", **files
        )
    assert steps == []
    assert run.model_path.read_bytes() == model
    assert run.metrics["seconds"] == expected["metrics"]["seconds"]
    with pytest.raises(fieldmark.FieldmarkError):
        common.train(name, inputs, folder, seed=7)


@pytest.mark.parametrize("name", FINISHED)
def test_the_report_knows_whether_a_tuning_was_dropped(name, tmp_path):
    common.unpack(name, tmp_path)
    page = fieldmark.report(tmp_path / "run", saved_only=True, quiet=True)
    # docs/reports.md promises this mark on the curves of a dropped tuning.
    assert ("not kept" in page.read_text(encoding="utf-8")) == (name == "auto-dropped")


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_goes_on_from_its_checkpoint(name, inputs, tmp_path):
    expected, rows = stored(name, tmp_path), []
    run = common.train(name, inputs, tmp_path / "run", on_epoch=rows.append)
    assert_trained_alike(run, rows, expected, inputs)
    history = common.read_json(run.folder / "history.json")["epochs"]
    assert_holds(history[0], expected["epochs"][0], 0.005, ignored=["seconds"])
    assert [row["epoch"] for row in tuning(history)] == [1, *(r["epoch"] for r in tuning(rows))]


@pytest.mark.parametrize("name", ["single", "auto-kept"])
def test_a_config_repeats_its_run(name, inputs, tmp_path):
    expected, rows = stored(name, tmp_path), []
    run = fieldmark.train(
        inputs / "photos",
        tmp_path / "again",
        config=tmp_path / "run" / "config.toml",
        backbone=inputs / "tiny-vit.safetensors",
        architecture="test_vit",
        on_epoch=rows.append,
    )
    assert_trained_alike(run, rows, expected, inputs)
    splits = [common.read_json(tmp_path / each / "split.json") for each in ("again", "run")]
    assert_holds(*splits, ignored=("format", "root"))


def test_a_model_with_added_classes_predicts_as_it_did(inputs, tmp_path):
    expected, model = stored("added", tmp_path), tmp_path / "added.safetensors"
    present = common.predictions(model, [inputs / "photos/test", inputs / "new"])
    assert_holds(present, expected["predictions"], 1e-3)
    assert fieldmark.load(model).classes == ["a", "b", "c", "d"]
    assert fieldmark.load(model).notes


def test_a_finished_study_trains_nothing_and_gives_the_same(inputs, tmp_path):
    expected, study = stored("compare", tmp_path), tmp_path / "study"
    with common.optimiser_steps() as steps:
        left = common.compare(inputs, study, dry_run=True)
        results = common.compare(inputs, study)
    assert (left["cells"], left["finished"], left["trials"], steps) == (8, 8, 0, [])
    assert_holds(results, expected["results"], ignored=["notes"])  # with its seconds


def test_a_stopped_study_trains_only_what_is_left(inputs, tmp_path):
    expected, study = stored("compare-stopped", tmp_path), tmp_path / "study"
    left = common.compare(inputs, study, dry_run=True)
    assert_holds(left, expected["left"], ignored=["seconds"])
    with common.optimiser_steps() as steps:
        results = common.compare(inputs, study)
    assert len(steps) == expected["steps_left"]  # a cell and a half
    assert {cell["seconds"] for cell in results["cells"]} > set(expected["seconds"])
    for cell, released in zip(results["cells"], expected["results"]["cells"], strict=True):
        assert_holds(cell, {key: released[key] for key in ("arm", "seed", "chosen", "error")})
        assert cell["test"]["top1"] == pytest.approx(released["test"]["top1"], abs=0.12)


def test_a_search_keeps_its_trials_and_can_go_on(inputs, tmp_path):
    expected, study = stored("tune", tmp_path)["results"], tmp_path / "study"
    with common.optimiser_steps() as steps:
        assert common.tune(inputs, study, dry_run=True)["trials"] == 0
        assert_holds(common.tune(inputs, study), expected)  # with its seconds
    assert steps == []
    longer = common.tune(inputs, study, trials=4)
    assert_holds(longer["trials"][:3], expected["trials"])
    with (study / "trials.csv").open(encoding="utf-8-sig", newline="") as file:
        assert len(list(csv.DictReader(file))) == 4
