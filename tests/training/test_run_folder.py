import errno
import json
import shutil
import subprocess
import sys
import time

import pytest
import torch
from filelock import FileLock

import fieldmark
from fieldmark import FieldmarkError
from fieldmark.engine.step import TrainStep
from fieldmark.runs import files
from tests.photo_sets import snapshot, write_set


def test_a_run_holds_its_files_and_metrics(trained):
    visible = {path.name for path in trained.folder.glob("[!.]*")}
    assert visible == {
        "config.toml",
        "history.json",
        "metrics.json",
        "model.safetensors",
        "outputs.safetensors",
        "run.json",
        "split.json",
    }
    metrics = trained.metrics
    assert metrics["method"] == "probe"
    assert metrics["classes"] == ["blue", "green", "red"]
    assert metrics["counts"] == {"train": 18, "val": 3, "test": 9}
    assert metrics["test"].keys() >= {"top1", "top5", "balanced", "ece"}
    split = json.loads((trained.folder / "split.json").read_text())
    assert len({photo["path"] for name in ("train", "val", "test") for photo in split[name]}) == 30


def test_its_config_repeats_the_run(photos, tiny, tmp_path):
    first = fieldmark.train(
        photos, tmp_path / "a", method="protoreg-lp", shots=4, sep_window="0,0.5", **tiny["vit"]
    )
    second = fieldmark.train(config=first.folder / "config.toml", out=tmp_path / "b")
    assert second.model_path.read_bytes() == first.model_path.read_bytes()
    assert second.metrics["counts"] == {"train": 9, "val": 3, "test": 9}


def test_a_finished_run_is_not_redone_nor_replaced_unasked(tiny, tmp_path):
    data, out = write_set(tmp_path / "data"), tmp_path / "run"
    photos_before = snapshot(data)
    fieldmark.train(data, out, **tiny["cnn"])
    before = snapshot(out)
    assert snapshot(data) == photos_before

    data = data.rename(tmp_path / "moved")
    fieldmark.train(data, out, cache_mb=5, **tiny["cnn"])
    with pytest.raises(FieldmarkError, match=r"a finished run .* seed was 0, now 1.*--overwrite"):
        fieldmark.train(data, out, seed=1, **tiny["cnn"])
    with pytest.raises(FieldmarkError, match="Unknown option"):
        fieldmark.train(data, out, overwrite=True, sede=1, **tiny["cnn"])
    shutil.copy(data / "train/red/0.png", data / "train/red/1.png")
    with pytest.raises(FieldmarkError, match="the photos or labels changed"):
        fieldmark.train(data, out, **tiny["cnn"])
    assert snapshot(out) == before
    (out / "model.safetensors").rename(tmp_path / "shipped.safetensors")
    with pytest.raises(FieldmarkError, match="a finished run"):
        fieldmark.train(data, out, **tiny["cnn"])
    (out / "run.json").write_text("{")

    replaced = fieldmark.train(data, out, overwrite=True, method="ce", **tiny["cnn"])
    assert replaced.metrics["method"] == "ce"


def test_an_unfinished_run_is_kept_from_another(photos, tiny, tmp_path, interrupt):
    interrupt(5)
    with pytest.raises(KeyboardInterrupt):
        fieldmark.train(photos, tmp_path, method="protoreg-lp", **tiny["cnn"])
    with pytest.raises(FieldmarkError, match="an unfinished run"):
        fieldmark.train(photos, tmp_path, method="ce", **tiny["cnn"])
    with pytest.raises(FieldmarkError, match="has not finished"):
        fieldmark.load(tmp_path)
    run = fieldmark.train(photos, tmp_path, method="ce", overwrite=True, **tiny["vit"])
    assert run.metrics["method"] == "ce"


def test_other_files_a_busy_folder_and_the_data_folder_are_refused(photos, tiny, tmp_path):
    with pytest.raises(FieldmarkError, match="inside the data folder"):
        fieldmark.train(photos, photos / "run", **tiny["cnn"])
    with FileLock(tmp_path / ".lock"), pytest.raises(FieldmarkError, match="Another training"):
        fieldmark.train(photos, tmp_path, **tiny["cnn"])
    (tmp_path / "config.toml").write_text("mine = true")
    with pytest.raises(FieldmarkError, match="not a fieldmark run"):
        fieldmark.train(photos, tmp_path, overwrite=True, **tiny["cnn"])
    with pytest.raises(FieldmarkError, match="is a file"):
        fieldmark.train(photos, tmp_path / "config.toml", **tiny["cnn"])
    assert (tmp_path / "config.toml").read_text() == "mine = true"


def test_an_unreadable_photo_is_refused_or_listed(tiny, tmp_path):
    data, out = write_set(tmp_path / "data"), tmp_path / "run"
    for path in ("train/red/2.png", "test/blue/0.png"):
        (data / path).write_bytes((data / path).read_bytes()[:200])
    with pytest.raises(FieldmarkError, match=r"(?s)2 photos.*red.2\.png.*--skip-unreadable"):
        fieldmark.train(data, out, **tiny["cnn"])
    assert not out.exists()
    run = fieldmark.train(data, out, skip_unreadable=True, **tiny["cnn"])
    skipped = json.loads((out / "split.json").read_text())["skipped"]
    assert [photo["path"] for photo in skipped] == ["train/red/2.png", "test/blue/0.png"]
    assert sum(run.metrics["counts"].values()) == 28
    with pytest.raises(FieldmarkError, match=r"(?s)blue.0\.png.*--skip-unreadable"):
        fieldmark.evaluate(run, data)
    assert fieldmark.evaluate(run, data, skip_unreadable=True)["count"] == 8


WITH_EVERY_STAGE = {
    "method": "protoreg-lp",
    "probe_solver": "epochs",
    "probe_epochs": 2,
    "blocks": 2,
    "cached_views": 2,
}


def test_a_failure_at_any_write_resumes_to_the_same_model(photos, tiny, tmp_path, monkeypatch):
    settings, fsync, writes = tiny["vit"] | WITH_EVERY_STAGE, files.os.fsync, []

    def failing(descriptor):
        writes.append(descriptor)
        if len(writes) == fail_at:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    monkeypatch.setattr(files.os, "fsync", failing)
    fail_at = 0
    expected = fieldmark.train(photos, tmp_path / "whole", **settings).model_path.read_bytes()
    assert len(writes) == 11
    for fail_at in range(1, 12):
        writes.clear()
        with pytest.raises(FieldmarkError, match="No space left"):
            fieldmark.train(photos, tmp_path / str(fail_at), **settings)
        run = fieldmark.train(photos, tmp_path / str(fail_at), **settings)
        assert run.model_path.read_bytes() == expected


def test_a_killed_process_resumes_to_the_same_model(photos, tiny, tmp_path, monkeypatch):
    settings = tiny["vit"] | WITH_EVERY_STAGE | {"epochs": 30, "select": "last"}
    out = tmp_path / "killed"
    flags = [f"--set={key}={value}" for key, value in settings.items()]
    command = [sys.executable, "-m", "fieldmark", "train", photos, "--out", out, *flags]
    with subprocess.Popen(command) as process:
        while not (out / "checkpoint-tuning.pt").exists():
            assert process.poll() is None
            time.sleep(0.005)
        process.kill()
    done = torch.load(out / "checkpoint-tuning.pt")["outcome"]["epochs"]
    whole = fieldmark.train(photos, tmp_path / "whole", **settings)

    steps, step = [], TrainStep.step
    monkeypatch.setattr(TrainStep, "step", lambda *given: steps.append(1) or step(*given))
    resumed = fieldmark.train(photos, out, **settings)
    assert len(steps) == 3 * (30 - done) > 0
    assert resumed.model_path.read_bytes() == whole.model_path.read_bytes()
