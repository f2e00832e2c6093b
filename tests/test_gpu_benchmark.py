"""The pack and the runner of `benchmarks.gpu`. Short scripts stand in for its parts."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.gpu import pack as packing
from benchmarks.gpu import parts, runner
from fieldmark import FieldmarkError
from fieldmark.config.run_config import resolve

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="no process groups")


@pytest.fixture
def weights(tiny, monkeypatch):
    monkeypatch.setattr(packing, "PACKAGES", ("platformdirs",))
    return {"cnn": packing.Weights(tiny["cnn"]["architecture"], Path(tiny["cnn"]["backbone"]))}


@pytest.fixture
def pack(photos, weights, tmp_path):
    packing.write_pack(tmp_path / "pack", [photos], weights, photos=5, classes=2)
    return tmp_path / "pack"


def test_a_pack_holds_weights_photos_and_packages(pack, weights, tmp_path):
    packing.unpack(pack, work := tmp_path / "work")
    assert [len(list(work.glob(f"photos/*/{s}/*/*.jpg"))) for s in ("train", "test")] == [10, 6]
    original, restored = load_file(weights["cnn"].file), load_file(work / "cnn.safetensors")
    assert original.keys() == restored.keys()
    assert any(not torch.equal(restored[name], tensor) for name, tensor in original.items())
    for name, tensor in original.items():
        torch.testing.assert_close(restored[name], tensor, rtol=0, atol=tensor.abs().max() / 250)

    shutil.unpack_archive(pack / "packages.zip", work)
    code = "import importlib.metadata as m, platformdirs; m.version('fieldmark')"
    subprocess.run([sys.executable, "-S", "-E", "-c", code], cwd=work, check=True)


def test_a_pack_that_is_too_large_leaves_the_earlier_one(pack, photos, weights, monkeypatch):
    before = (pack / "photos.zip").read_bytes()
    monkeypatch.setattr(packing, "MAX_BYTES", 1000)
    with pytest.raises(FieldmarkError, match="Lower --photos"):
        packing.write_pack(pack, [photos], weights, photos=7)
    assert (pack / "photos.zip").read_bytes() == before


def test_parts_run_once_in_order_and_the_study_resumes(pack, tmp_path, monkeypatch):
    started, codes = [], {"setup": 0, "tests": 1, "throughput": 0, "auto": None, "study": None}

    def start(self, name, limit):
        started.append(name)
        figures = self.work / f"{name}.json"
        runner.write_json(figures, runner.read_json(figures) | {str(len(started)): limit})
        return codes[name]

    def call(work, seconds, **more):
        is_well = runner.Runner(pack, tmp_path / work, True, **more).run([], seconds, 10_000)
        return is_well, json.loads((tmp_path / work / "results.json").read_text())["parts"]

    monkeypatch.setattr(runner.Runner, "_start", start)
    assert not call("first", 280)[0]
    assert started == ["setup", "tests", "throughput"]  # auto's limit does not fit
    parts = call("first", 540)[1]
    assert [part["status"] for part in parts.values()] == ["failed", "done", "timed out", "paused"]

    codes["study"] = 0
    parts = call("second", 540, resume=tmp_path / "first/results.json")[1]
    assert started[3:] == ["auto", "study", "setup", "study"]
    assert (parts["study"]["status"], list(parts["study"]["figures"])) == ("done", ["5", "7"])
    with pytest.raises(SystemExit, match="another pack or scale"):
        runner.Runner(pack, tmp_path / "first", rehearse=False)


def test_a_part_is_stopped_when_all_the_time_is_used(pack, tmp_path, monkeypatch, capsys):
    endless = [sys.executable, "-c", "import time; time.sleep(600)"]
    monkeypatch.setattr(runner.Runner, "_command", lambda self, name: endless)
    (tmp_path / "setup.json").write_text("{}")
    assert runner.Runner(pack, tmp_path, True).run([], 540, total_seconds=0.2)
    assert "Raise --total-minutes for tests, throughput, auto, study" in capsys.readouterr().out


def test_a_failed_part_can_be_run_again_when_the_time_is_used(pack, tmp_path, monkeypatch, capsys):
    codes = iter([0, 1, 0])
    monkeypatch.setattr(runner.Runner, "_start", lambda *_: next(codes))
    assert not runner.Runner(pack, tmp_path, True).run(["tests"], 540, total_seconds=0)
    assert "Not passed: tests." in capsys.readouterr().out
    (tmp_path / "setup.json").write_text("{}")
    assert runner.Runner(pack, tmp_path, True).run(["tests", "study"], 540, total_seconds=0)


@pytest.mark.parametrize("arm", parts.ARMS)
def test_each_arm_of_the_study_is_set_for_the_papers_length(arm):
    kind, backbone = ("vit", "dinov2-small") if arm in parts.VIT_ARMS else ("cnn", "resnet18")
    settings = parts.RECIPES[kind] | parts.SCALES["full"].study | parts.ARMS[arm]
    optim = resolve({"data": "photos", "backbone": backbone, "method": arm, **settings}).optim
    assert optim.epochs * optim.steps_per_epoch == 10_000
