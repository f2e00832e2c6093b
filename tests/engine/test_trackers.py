"""MLflow, W&B and TensorBoard, against the real libraries and with local files only."""

import json
import os
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fieldmark
from fieldmark import FieldmarkError, errors
from fieldmark.config.run_config import resolve
from fieldmark.engine import logs

pytestmark = pytest.mark.xdist_group("trackers")


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    """Without the user's own tracker settings, their home, or any report to the makers."""
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        monkeypatch.delenv(name)
    for name in ("HOME", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    yield
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()  # ends its service process


def mlflow_runs(uri, experiment):
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return client, {run.info.run_name: run for run in runs}, len(runs)


def wandb_records(file):
    """A .wandb file is a LevelDB log: blocks of 32 KiB, with a 7-byte header on each fragment."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pending = file.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (room := -at % 2**15) < 7:
            at += room
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        pending, at = pending + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or its last fragment
            yield Record.FromString(pending)
            pending = b""


def as_dict(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


class Logging(fieldmark.Method):
    def forward(self, batch):
        self.log("|w| (head)", self.net.head.weight.norm())
        return {"ce": self.ce(self.net(batch.images), batch.labels)}


def test_a_resumed_run_is_one_mlflow_run(photos, tiny, tmp_path, interrupt):
    out, settings = tmp_path / "50%25 run", tiny["cnn"] | {"method": Logging, "mlflow": True}
    uri = f"sqlite:///{out}/mlflow.db".replace("%", "%25")
    interrupt(5)
    with pytest.raises(KeyboardInterrupt):
        fieldmark.train(photos, out, **settings)
    assert mlflow_runs(uri, "fieldmark")[1][out.name].info.status == "KILLED"
    for _ in range(2):  # the second call finds it finished, and logs nothing
        run = fieldmark.train(photos, out, **settings | {"cache_mb": 64})

    client, runs, count = mlflow_runs(uri, "fieldmark")
    info, data = runs[out.name].info, runs[out.name].data
    assert (count, info.status, data.params["epochs"]) == (1, "FINISHED", "2")
    logged = client.get_metric_history(info.run_id, "tuning/logged/_w_ _head_")
    expected = [(row["epoch"], row["logged"]["|w| (head)"]) for row in run.history]
    assert sorted((metric.step, metric.value) for metric in logged) == expected
    assert data.metrics["test/top1"] == run.metrics["test"]["top1"]
    assert (data.tags["versions.torch"], data.tags["device"]) == (torch.__version__, "cpu in fp32")
    assert (out / "mlflow.db").exists()
    assert not list((tmp_path / "cwd").iterdir())


def test_every_cell_and_trial_of_a_study_reaches_every_tracker(photos, tiny, tmp_path):
    study, on = tmp_path / "moths", dict.fromkeys(logs.TRACKERS, True)
    settings = tiny["cnn"] | {"methods": "ce", "seeds": 2, "trials": 1}
    fieldmark.compare(photos, study, dry_run=True, **on, **settings)
    assert not study.exists()
    cells = fieldmark.compare(photos, study, **on, **settings)["cells"]
    names = [f"ce on {photos.name} (all), seed {seed}" for seed in (0, 1)]
    trial = f"{names[0]}, trial 0"

    _, in_mlflow, _ = mlflow_runs(f"sqlite:///{study}/mlflow.db", "moths")
    in_wandb = {}
    for file in study.glob("wandb/offline-run-*/*.wandb"):
        records = list(wandb_records(file))
        start = next(record.run for record in records if record.HasField("run"))
        assert (start.run_group, as_dict(start.config.update)["arm"]) == ("moths", "ce")
        in_wandb[start.display_name] = records
    assert in_mlflow.keys() == in_wandb.keys() == {*names, trial}
    assert in_mlflow[trial].data.tags["trial"] == "0"
    assert list(study.glob("trials/*/000/events.out.*"))

    for name, cell in zip(names, cells, strict=True):
        losses = [row["loss"]["ce"] for row in fieldmark.Run(study / cell["run"]).history]
        events = EventAccumulator(str(study / cell["run"] / "tensorboard")).Reload()
        assert [event.value for event in events.Scalars("tuning/loss/ce")] == pytest.approx(losses)
        assert in_mlflow[name].data.metrics["tuning/loss/ce"] == losses[-1]
        rows = [as_dict(r.history.item) for r in in_wandb[name] if r.HasField("history")]
        assert [(r["epoch"], r["tuning/loss/ce"]) for r in rows] == list(enumerate(losses, 1))
        summary = as_dict(item for record in in_wandb[name] for item in record.summary.update)
        assert summary["test/ece"] == in_mlflow[name].data.metrics["test/ece"]
        assert summary["test/ece"] == cell["test"]["ece"]


def test_a_tracker_is_no_part_of_a_runs_identity():
    given = {"data": ".", "method": "ce"}
    tracked = resolve(given | dict.fromkeys(logs.TRACKERS, True))
    assert tracked.fingerprint("") == resolve(given).fingerprint("")


def test_a_tracker_that_cannot_start_is_named(photos, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense:place")
    with pytest.raises(FieldmarkError, match=r"(?s)logging to mlflow: .*nonsense.*mlflow=false"):
        fieldmark.train(photos, tmp_path / "run", method="ce", mlflow=True, **tiny["cnn"])


def test_a_missing_tracker_is_refused_before_any_work(photos, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda module: None if module == "wandb" else True)
    with pytest.raises(FieldmarkError, match=r"needs wandb.*\[tracking\]"):
        fieldmark.compare(photos, tmp_path / "study", methods="ce", wandb=True, **tiny["cnn"])
    assert not (tmp_path / "study").exists()


def test_a_tracker_that_fails_later_does_not_stop_the_run(
    photos, tiny, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(logs.TensorBoard, "log", lambda *_: 1 / 0)
    run = fieldmark.train(photos, tmp_path / "run", method="ce", tensorboard=True, **tiny["cnn"])
    assert len(run.history) == 2
    assert capsys.readouterr().err.count("logging to tensorboard failed") == 1
