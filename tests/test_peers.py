"""The accuracy peers get fieldmark's own photos, and no test label. No peer need be installed."""

import argparse
import csv
import json
from functools import partial

import pytest

import fieldmark
from benchmarks import results
from benchmarks.peers import draws, plain, speed, tuned
from benchmarks.peers.scratch import Scratch
from fieldmark.models.loading import load_backbone


@pytest.fixture(autouse=True)
def records(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "FOLDER", tmp_path / "records")
    return results.FOLDER


def first_draw(photos, work, seed):
    arguments = argparse.Namespace(work=work, data=[photos], shots=5, seeds=[seed])
    return next(draws.pending("any", arguments))


def test_a_draw_has_the_photos_of_a_run(photos, tiny, tmp_path):
    fieldmark.train(photos, out=tmp_path / "run", method="probe", shots=5, seed=1, **tiny["vit"])
    used = json.loads((tmp_path / "run/split.json").read_text())
    for split, samples in first_draw(photos, tmp_path, seed=1).splits.by_name().items():
        assert [sample.path for sample in samples] == [row["path"] for row in used[split]]


def test_a_worker_gets_no_test_label(photos, tmp_path):
    tuned.write_photos(first_draw(photos, tmp_path, seed=0), tmp_path / "photos.csv")
    rows = list(csv.DictReader((tmp_path / "photos.csv").read_text().splitlines()))
    assert {row["label"] for row in rows if row["split"] == "test"} == {"-1"}
    assert sorted(row["label"] for row in rows if row["split"] != "test") == sorted("012" * 5)


def test_the_plain_script_runs_only_what_has_no_record(photos, records, tmp_path, monkeypatch):
    monkeypatch.setattr(plain, "SIZE", 32)
    monkeypatch.setattr(plain, "load_backbone", partial(load_backbone, pretrained=False))
    name = f"peer-plain-test_vit-{photos.name}-5-shots-seed-{{}}.json"
    records.mkdir()
    (records / name.format(0)).write_text("kept")

    options = ["--backbones", "test_vit", "--shots", "5", "--seeds", "0", "1"]
    plain.main([str(tmp_path), str(photos), *options])

    assert (records / name.format(0)).read_text() == "kept"
    record = json.loads((records / name.format(1)).read_text())
    assert record["counts"] == {"labelled": 15, "test": 9}
    assert record["test"] == {"top1": 1, "balanced": 1}
    assert record["training_seconds"] is None


@pytest.mark.parametrize("size", [None, (64, 48)])
def test_no_two_timed_photos_are_the_same_file(photos, tmp_path, size):
    count = 3 * speed.DISTINCT
    folder = speed._photos(Scratch(tmp_path, tmp_path, "cpu"), photos, count, size)
    assert len({path.read_bytes() for path in folder.glob("train/*/*.jpg")}) == count
