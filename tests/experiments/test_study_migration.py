"""Studies of format 1, beyond what tests/release pins."""

import hashlib
import json
from pathlib import Path

import pytest

import fieldmark
from tests.photo_sets import snapshot
from tests.release import common
from tests.study_sets import write_close_set

pytestmark = pytest.mark.xdist_group("migration")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return common.unpack("inputs", tmp_path_factory.mktemp("inputs"))


def test_a_dry_run_writes_nothing(inputs, tmp_path):
    study = common.unpack("compare-stopped", tmp_path) / "study"
    before = snapshot(study)
    assert common.compare(inputs, study, dry_run=True)["finished"] == 6
    assert snapshot(study) == before


@pytest.mark.parametrize(("step", "survived"), [("rename", 1), ("unlink", 2)])
def test_a_migration_that_is_stopped_goes_on(step, survived, inputs, tmp_path, monkeypatch):
    study, calls, original = common.unpack("compare", tmp_path) / "study", [], getattr(Path, step)

    def stopping(path, *arguments, **more):
        if path.parent.name in ("trials", "cells") and not path.name.startswith("."):
            calls.append(path)
            if len(calls) > survived:
                raise KeyboardInterrupt
        return original(path, *arguments, **more)

    monkeypatch.setattr(Path, step, stopping)
    with pytest.raises(KeyboardInterrupt):
        common.compare(inputs, study)
    monkeypatch.setattr(Path, step, original)
    with common.optimiser_steps() as steps:
        cells = common.compare(inputs, study)["cells"]
    assert not steps
    released = common.read_json(tmp_path / "expected.json")["results"]["cells"]
    assert cells == [cell | {"versions": {}, "device": None} for cell in released]
    assert common.read_json(study / "study.json")["format"] == 2


def test_a_cell_whose_run_had_other_defaults_is_not_adopted(inputs, tmp_path):
    study = common.unpack("compare", tmp_path) / "study"
    (path,) = study.glob("runs/ce-*-seed-1-*/run.json")
    record = common.read_json(path)
    record["identity"]["weight_decay"] = 0.5
    path.write_text(json.dumps(record))
    assert common.compare(inputs, study, dry_run=True)["finished"] == 7


def test_a_cell_on_a_test_split_that_the_study_made_is_adopted(tiny, tmp_path, trainings):
    """Its name holds the data's full path, so no archive can pin it: it is spelled out here."""

    def sha256(content):
        return hashlib.sha256(content).hexdigest()

    def digest(*splits):
        photos = sorted(photo for split in splits for photo in run.split.photos[split])
        side = "test" if "test" in splits else "train"
        rows = (
            (
                (Path(path).relative_to(data).as_posix(), label, side, None),
                sha256(Path(path).read_bytes()),
            )
            for path, label in photos
        )
        return sha256("".join(map(ascii, rows)).encode() + b"\n\n\n")

    data, out = write_close_set(tmp_path / "data", [("", 10)]), tmp_path / "out"
    settings = {key: tiny["cnn"][key] for key in ("backbone", "architecture", "size", "precision")}
    first = fieldmark.compare(data, out, methods="probe", seeds=1, device="cpu", **settings)
    run = fieldmark.Run(out / first["cells"][0]["run"])
    identity = settings | {"method": "probe", "seed": 0, "chosen": {}, "tests": {}}
    identity |= {"photos": str(data) + digest("train", "val"), "test": digest("test")}
    identity["backbone"] = sha256(Path(settings["backbone"]).read_bytes())
    name = f"probe-all-seed-0-{sha256(json.dumps(identity, sort_keys=True).encode())[:12]}"
    next(out.glob("cells/*")).rename(out / f"cells/{name}.json")
    (out / "study.json").write_text('{"format": 1}')
    assert fieldmark.compare(data, out, methods="probe", seeds=1, device="cpu", **settings) == first
    assert len(trainings) == 1
