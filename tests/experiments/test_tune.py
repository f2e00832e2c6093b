import shutil
from dataclasses import replace

import numpy as np
import pytest
from optuna import TrialPruned
from typer.testing import CliRunner

import fieldmark
from fieldmark import FieldmarkError
from fieldmark.algorithms.registry import BUILT_IN
from fieldmark.cli.main import app
from fieldmark.config.run_config import resolve
from fieldmark.data.digests import FileDigest
from fieldmark.experiments.folder import StudyFolder
from fieldmark.experiments.grid import Cell
from fieldmark.experiments.search import Pruner, Search, Trial, run_trial, search_space
from tests.study_sets import untimed, write_close_set

pytestmark = pytest.mark.xdist_group("tune")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_close_set(tmp_path_factory.mktemp("close"))


def search_of(method, tiny, trials, parallel):
    config = resolve({"data": "d", "method": method, **tiny["cnn"]})
    return Search(Cell(variant=method, dataset="d", config=config, trials=trials), "", parallel)


def test_the_best_trial_repeats_and_a_stopped_search_ends_the_same(data, tiny, tmp_path, interrupt):
    arguments = {"method": "protoreg", "parallel": 1, "seed": 3, **tiny["cnn"], "epochs": 3}
    whole = fieldmark.tune(data, tmp_path / "whole", trials=5, **arguments)
    complete = [trial for trial in whole["trials"] if trial["state"] == "complete"]
    assert whole["score"] == max(trial["score"] for trial in complete)
    assert whole["trials"][0]["values"] == {}
    run = fieldmark.train(out=tmp_path / "run", config=tmp_path / "whole/config.toml", report=False)
    assert run.metrics["val"]["top1"] == pytest.approx(whole["score"])
    assert run.metrics["test"]
    assert not list((tmp_path / "whole").rglob("*.safetensors"))

    interrupt(17)  # within the second trial
    with pytest.raises(KeyboardInterrupt):
        fieldmark.tune(data, tmp_path / "stopped", trials=3, **arguments)
    assert len(list(tmp_path.glob("stopped/trials/*/*"))) == 1
    resumed = fieldmark.tune(data, tmp_path / "stopped", trials=5, **arguments)
    assert untimed(resumed) == untimed(whole)


def test_no_test_photo_is_read_and_no_point_is_tried_twice(data, tiny, tmp_path, monkeypatch):
    copy = shutil.copytree(data, tmp_path / "data")
    for photo in copy.glob("test/*/*"):
        photo.write_bytes(b"no photo")
    read, digest = [], FileDigest.__init__
    monkeypatch.setattr(FileDigest, "__init__", lambda self, p: read.append(p) or digest(self, p))
    command = ["tune", str(copy), "--out", str(tmp_path / "out"), "--method", "probe"]
    command += [f"--set={key}={value}" for key, value in tiny["cnn"].items()]
    shown = CliRunner().invoke(app, command, catch_exceptions=False)
    assert "fieldmark train --config" in shown.stdout
    assert {path.parts[-3] for path in read if path.suffix == ".png"} == {"train"}
    trials = fieldmark.tune(copy, tmp_path / "out", method="probe", **tiny["cnn"])["trials"]
    tried = sorted(trial["values"]["probe_l2"] for trial in trials[1:])
    assert tried == sorted(fieldmark.methods("probe")[0]["space"]["probe_l2"])


def test_baselines_search_the_rates_too_and_given_values_stay():
    def names(method, **given):
        return search_space(resolve({"data": "d", "method": method, **given})).names

    for method in BUILT_IN.keys() - {"auto", "probe", "scratch"}:
        assert names(method) == ["lr", "head_lr", *fieldmark.methods(method)[0]["space"]]
    assert names("protoreg", lr=1, sep_weight=0) == ["head_lr", "aggr_weight"]
    assert names("scratch") == names("probe", probe_solver="epochs") == ["head_lr"]
    assert names("probe", probe_solver="best") == names("auto") == []
    with pytest.raises(FieldmarkError, match="--trials must be from 1"):
        fieldmark.tune("d", "out", method="ce", trials=0)


def test_the_order_in_which_trials_finish_changes_no_suggestion(tiny, tmp_path):
    def suggestions(seed):
        store, rng = StudyFolder(tmp_path / str(seed)), np.random.default_rng(seed)
        search = search_of("bss", tiny, trials=30, parallel=4)
        running = []
        while not search.is_done:
            running += iter(search.ask, None)
            assert len(running) <= 4
            trial = running.pop(rng.integers(len(running)) if seed else 0)
            score = -abs(np.log(trial.params["lr"] / 3))
            search.tell(replace(trial, state="complete", score=score, loss=0.0), store)
        return search.finished

    trials = suggestions(0)
    assert trials == suggestions(1)
    scores = [trial.score for trial in trials]
    assert np.median(scores[15:]) > np.median(scores[:9])  # it learns from them


def test_a_trial_below_the_median_stops_after_a_third_of_its_epochs(data, tiny, tmp_path):
    def known(*levels):
        done = {"values": {}, "params": {}, "state": "complete"}
        return [Trial(number=n, score=s, curve=[s] * 6, **done) for n, s in enumerate(levels)]

    low, high = (Pruner(known(0.2, 0.5, 0.9), 6) for _ in range(2))
    for pruner, epoch, score in ((high, 1, 0.6), (high, 2, 0.6), (low, 1, 0.4)):
        pruner.on_epoch_end({"epoch": epoch, "prelude": False, "val_top1": score})
    low.on_epoch_end({"epoch": 2, "prelude": True, "val_top1": 0.4})
    with pytest.raises(TrialPruned):
        low.on_epoch_end({"epoch": 2, "prelude": False, "val_top1": 0.4})

    given = resolve({"data": data, "method": "lp-ft", **tiny["cnn"], "epochs": 6})
    trial = Trial(number=2, values={}, params={})
    pruned = run_trial(trial, given, known(2, 2), tmp_path / "work")
    assert (pruned.state, len(pruned.curve)) == ("pruned", 2)
    wild = replace(trial, values={"lr": 1e30})
    assert run_trial(wild, given, [], tmp_path / "work").state == "diverged"


@pytest.mark.parametrize("method", ["ce", "protoreg"])
def test_the_opening_trials_span_the_rates_alike_for_all_methods(method, tiny):
    search = search_of(method, tiny, trials=5, parallel=5)
    trials = list(iter(search.ask, None))
    for rate in ("lr", "head_lr"):
        usual = getattr(search.config.optim, rate)
        factors = [trial.values.get(rate, usual) / usual for trial in trials]
        assert factors == pytest.approx([1, 1 / 3, 3, 1 / 10, 10], rel=0.05)
