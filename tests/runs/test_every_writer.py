"""Every command that writes is stopped at several points, and its earlier output stays whole."""

import errno
import os
import shutil
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import fieldmark
from fieldmark import FieldmarkError
from fieldmark.cli.main import app
from fieldmark.runs.folder import METRICS, REPLACEMENT
from tests import benchmark_sets

WRITE_NOTHING = {"methods", "serve", "cache"}  # but for the feature store, which can be rebuilt
TESTED_ELSEWHERE = {"predict", "label"}  # whose databases are written in place, and so are killed
FULL_DISK = OSError(errno.ENOSPC, "No space left on device")
# Each file is first synced and then renamed, so these steps include both.
STOPS = {1: FULL_DISK, 2: KeyboardInterrupt(), 13: FULL_DISK}


# Each writes a first output with `again` false, and another in its place with `again` true.
def train(given, out, again):
    fieldmark.train(given.photos, out, method="ce", seed=int(again), overwrite=again, **given.tiny)


def demo(given, out, again):
    fieldmark.demo(out, method="probe", seed=int(again), overwrite=again, **given.tiny)


def compare(given, out, again):
    fieldmark.compare(given.photos, out, methods="probe", seeds=1 + again, **given.tiny)


def tune(given, out, again):
    fieldmark.tune(given.photos, out, method="ce", trials=1 + again, **given.tiny | {"epochs": 1})


def reproduce(given, out, again):
    settings = given.tiny | {"only": ["cub", "ce", "100%"], "seeds": 1 + again, "epochs": 1}
    fieldmark.reproduce("protoreg-table-1", given.benchmarks, out, **settings)


def report(given, out, again):
    fieldmark.report(given.run, out, saved_only=True, split="val" if again else "test")


def check(given, out, again):
    fieldmark.check(given.new if again else given.photos, doubts=False, page=out / "check.html")


def explain(given, out, again):
    fieldmark.explain(given.run, given.photos / f"test/red/{int(again)}.png", out=out / "why.html")


def evaluate(given, out, again):
    tables = {"csv": out / "photos.csv", "class_csv": out / "classes.csv"}
    fieldmark.evaluate(given.run, given.new if again else given.photos, **tables)


def embed(given, out, again):
    photos = given.photos / "test" / ("red" if again else "blue")
    fieldmark.embed(given.run, photos, out=out / "features.parquet")


def add(given, out, again):
    fieldmark.add(given.run, given.new, out / ("folder" if again else "model.safetensors"))


def export(given, out, again):
    fieldmark.export(given.run, onnx=out / "model.onnx", unknown_rate=0.04 if again else 0.05)


WRITERS = [
    train,
    demo,
    compare,
    tune,
    reproduce,
    report,
    check,
    explain,
    evaluate,
    embed,
    add,
    export,
]


@pytest.fixture(scope="module")
def given(photos, tiny, trained, tmp_path_factory):
    new = shutil.copytree(photos, tmp_path_factory.mktemp("new") / "photos")
    for split in ("train", "test"):
        (new / split / "red").rename(new / split / "rust")
    benchmark_sets.cub(benchmarks := tmp_path_factory.mktemp("benchmarks"))
    return SimpleNamespace(
        photos=photos, new=new, benchmarks=benchmarks, run=trained, tiny=tiny["cnn"]
    )


def visible_files(folder):
    files = (path for path in folder.rglob("[!.]*") if REPLACEMENT not in path.parts)
    return {path: path.read_bytes() for path in files if path.is_file()}


class Disk:
    """Stops a command at a step, and looks before every step at what a kill there would leave."""

    def __init__(self, out, monkeypatch):
        self.out, self.earlier, self.renamed_to = out, visible_files(out), defaultdict(list)
        self.steps, self.stop_at = 0, None
        fsync, replace = os.fsync, Path.replace

        def renaming(source, target):
            self.step()
            self.renamed_to[target].append(source.read_bytes())
            return replace(source, target)

        monkeypatch.setattr(os, "fsync", lambda descriptor: self.step() or fsync(descriptor))
        monkeypatch.setattr(Path, "replace", renaming)

    def step(self):
        self.assert_whole()
        self.steps += 1
        if self.steps == self.stop_at:
            raise STOPS[self.stop_at]

    def assert_whole(self):
        present = visible_files(self.out)
        for path, content in present.items():
            if content != self.earlier.get(path) and content not in self.renamed_to[path]:
                pytest.fail(f"{path} was written in place")  # which no study can catch
        is_new_run_moving_in = any(self.out.rglob(f"{REPLACEMENT}/{METRICS}"))
        if (gone := self.earlier.keys() - present.keys()) and not is_new_run_moving_in:
            pytest.fail(f"{gone} went missing")


def test_every_command_is_accounted_for():
    commands = {command.callback.__name__ for command in app.registered_commands}
    assert commands == {each.__name__ for each in WRITERS} | WRITE_NOTHING | TESTED_ELSEWHERE


@pytest.mark.parametrize("write", WRITERS)
def test_a_stopped_command_leaves_the_earlier_output_whole(write, given, tmp_path, monkeypatch):
    convert, converted = torch.onnx.export, []

    def convert_once(*arguments, **options):  # it takes seconds
        converted[:] = converted or [convert(*arguments, **options)]
        return converted[0]

    monkeypatch.setattr(torch.onnx, "export", convert_once)
    monkeypatch.setattr("fieldmark.training.demo.PICTURES", {"train": 3, "test": 1})
    write(given, tmp_path, again=False)
    disk = Disk(tmp_path, monkeypatch)
    assert disk.earlier
    for stop_at in (*STOPS, None):
        disk.steps, disk.stop_at = 0, stop_at
        with suppress(*(FieldmarkError, KeyboardInterrupt) if stop_at else ()):
            write(given, tmp_path, again=True)
            if not stop_at or disk.steps < stop_at:
                break
        assert disk.steps >= stop_at, "it failed for another reason"
        disk.assert_whole()
        if stop_at <= 2 and write not in (compare, reproduce):  # which add the failed cell
            assert visible_files(tmp_path).items() >= disk.earlier.items()
    disk.assert_whole()
    assert visible_files(tmp_path) != disk.earlier
    assert not list(tmp_path.rglob("*.partial"))
