"""A cell is known by its run's fingerprint, and reuses what other cells have computed."""

import json
import shutil
from dataclasses import replace

import pytest

import fieldmark
from fieldmark.config import run_config
from fieldmark.experiments import dry_run
from fieldmark.experiments.grid import grid
from fieldmark.experiments.scheduler import run_study
from fieldmark.experiments.study import Study
from fieldmark.features.encoder import Encoder
from fieldmark.training.auto.cost_model import Speed
from tests.release.common import optimiser_steps
from tests.study_sets import untimed, write_close_set

pytestmark = pytest.mark.xdist_group("identity")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_close_set(tmp_path_factory.mktemp("close"))


@pytest.mark.parametrize("splits", [[("train", 8), ("test", 2)], [("", 10)]])
def test_a_cell_is_named_by_the_identity_that_its_run_holds(splits, tiny, tmp_path):
    data = write_close_set(tmp_path / "data", splits)
    first = min(data.rglob("a/1.png"), key=lambda path: "test" in path.parts)
    shutil.copy(first, first.with_name("copy.png"))  # copies are grouped, which changes the split
    cells = grid({"p": {"method": "probe"}}, data, seeds=[1], settings=tiny["cnn"] | {"shots": 6})
    study = Study(cells, tmp_path / "out")
    (result,), config = run_study(study), study.config(study.cells[0])
    identity = json.loads((study.folder.path / result.run / "run.json").read_text())["identity"]
    photos = identity["digest of the photos or labels"]
    assert identity == json.loads(json.dumps(config.identity(photos)))
    assert result.run == f"runs/probe-6-shots-seed-1-{config.fingerprint(photos)[:12]}"


def test_a_changed_recipe_gives_new_cells_and_trials(data, tiny, tmp_path, monkeypatch):
    arguments = {"methods": "ce", "seeds": 1, "trials": 1, **tiny["cnn"]}
    before = fieldmark.compare(data, tmp_path, **arguments)["cells"][0]
    resolve = run_config.resolve_backbone

    def revised(*name, **more):
        found = resolve(*name, **more)
        return replace(found, recipe={**found.recipe, "weight_decay": 0.123})

    monkeypatch.setattr(run_config, "resolve_backbone", revised)
    after = fieldmark.compare(data, tmp_path, **arguments)["cells"][0]
    assert after["run"] != before["run"]
    assert fieldmark.Run(tmp_path / after["run"]).config["weight_decay"] == 0.123
    assert len(list(tmp_path.glob("trials/*/000.json"))) == 2


def test_equal_settings_spelled_differently_share_a_training(data, tiny, tmp_path, trainings):
    weight = fieldmark.methods("protoreg")[0]["options"]["aggr_weight"]["default"]
    spelled = {"method": "ProtoReg", "options.aggr_weight": f"{weight:.1f}", "warmup": "1e-1"}
    methods = {"protoreg": {}, "spelled": spelled}
    one, two = fieldmark.compare(data, tmp_path, methods=methods, seeds=1, **tiny["cnn"])["cells"]
    assert (one["run"], len(trainings)) == (two["run"], 1)
    assert two["test"]

    settings = {"method": "ce", "trials": 1, **tiny["cnn"]}
    tuning = fieldmark.tune(data, tmp_path, **settings)
    assert fieldmark.tune(data, tmp_path, flip="yes", seed=0, **settings) == tuning
    assert len(trainings) == 2


@pytest.mark.parametrize("keep_models", [True, False])
def test_a_test_set_is_added_to_the_same_cell(keep_models, data, tiny, tmp_path):
    other, out = write_close_set(tmp_path / "other", [("test", 3)]), tmp_path / "out"
    arguments = {"methods": "ce", "seeds": 1, **tiny["cnn"]}
    (before,) = fieldmark.compare(data, out, keep_models=keep_models, **arguments)["cells"]
    with optimiser_steps() as steps:
        (after,) = fieldmark.compare(data, out, tests=[other], **arguments)["cells"]
    assert untimed(after | {"extra": {}}) == untimed(before)
    assert after["extra"]["other"]["count"] == 9
    assert bool(steps) != keep_models  # only a model that was dropped is trained again
    assert fieldmark.Run(out / after["run"]).model_path.exists() == keep_models

    with optimiser_steps() as steps:
        assert fieldmark.compare(data, out, **arguments)["cells"] == [after | {"extra": {}}]
    assert not steps
    (other / "test/a/0.png").unlink()
    (changed,) = fieldmark.compare(data, out, tests=[other], **arguments)["cells"]
    assert changed["extra"]["other"]["count"] == 8


def test_the_best_solved_head_is_a_baseline_with_nothing_to_search(data, tiny, tmp_path):
    arguments = {"methods": "ce,probe probe_solver=best", "seeds": 1, "trials": 2, **tiny["vit"]}
    left = fieldmark.compare(data, tmp_path, dry_run=True, **arguments)
    assert (left["cells"], left["trials"], left["problems"]) == (2, 2, {})
    ce, best = fieldmark.compare(data, tmp_path, **arguments)["cells"]
    assert (ce["trials"], best["trials"], best["error"]) == (2, 0, None)
    alone = fieldmark.train(
        data, tmp_path / "run", method="probe", probe_solver="best", **tiny["vit"]
    )
    assert best["test"] == pytest.approx(alone.metrics["test"], abs=1e-4)


def test_the_frozen_blocks_run_once_for_each_photo(data, tiny, tmp_path, monkeypatch):
    counts, compute = [], Encoder._compute
    monkeypatch.setattr(Encoder, "_compute", lambda e, v: counts.append(len(v)) or compute(e, v))
    arguments = {"methods": "probe,probe probe_solver=lda", "seeds": 2, **tiny["cnn"]}
    first = fieldmark.compare(data, tmp_path / "one", **arguments)
    assert sum(counts) == len(list(data.rglob("*.png")))
    counts.clear()
    assert untimed(fieldmark.compare(data, tmp_path / "two", **arguments)) == untimed(first)
    assert not counts


def test_a_dry_run_is_not_fooled_by_stored_features(data, tiny, tmp_path, monkeypatch):
    def seconds(seeds):
        return fieldmark.compare(data, tmp_path, seeds=seeds, dry_run=True, **arguments)["seconds"]

    arguments = {"methods": "probe probe_solver=lda", **tiny["cnn"]}
    monkeypatch.setattr(dry_run, "measure_speed", lambda *_: Speed(frozen=1.0, forward=0, step=0))
    assert seconds(1) == 36 + 24
    assert seconds(2) == 36 + 2 * 24  # the second seed splits the same photos anew
    fieldmark.compare(data, tmp_path, seeds=1, **arguments)
    assert seconds(2) == 36 + 24
