"""What each part measures. The runner starts it as `parts NAME SCALE PACK WORK`."""

import multiprocessing
import os
import platform
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from xml.etree import ElementTree

import torch

import fieldmark
from benchmarks.gpu import throughput
from benchmarks.gpu.pack import unpack
from benchmarks.gpu.runner import ROOT, read_json, write_json
from benchmarks.results import in_fresh_process
from fieldmark.data.threads import thread_count
from fieldmark.engine.runtime import Runtime, RuntimeConfig

_JOINT = {"patch_batches": "joint"}  # one pass over the patches, in place of the recipe's nine
VIT_ARMS = {
    "dinov2-ce": {"method": "ce"},
    "dinov2-concept-tuning": {"method": "concept-tuning", "predict_from": "backbone"},
}
ARMS = {
    "ce": {},
    "concept-tuning": _JOINT,
    "bi-tuning": {},
    "co-tuning": {},
    "concept-tuning-rare": _JOINT,
    "protoreg": {},
    "protoreg-lp": {"probe_solver": "exact"},  # the recipe's would take as many steps again
    "probe": {"probe_solver": "best"},
    **VIT_ARMS,
}
# The paper's rates are for ResNets, so DINOv2 keeps its own recipe, at the paper's length.
RECIPES = {
    "cnn": {"recipe": "concept-tuning-paper"},
    "vit": {"batch_size": 48, "steps_per_epoch": 500, "val_fraction": 0, "cached_views": 0},
}
SHOTS = 5  # about 15% of CUB's training photos


@dataclass(frozen=True)
class Scale:
    device: str
    tests: tuple[str, ...]  # pytest's selection
    case: throughput.Case
    budgets: tuple[int, ...]  # seconds
    auto: dict[str, Any]
    study: dict[str, Any]
    seeds: int
    jobs: int  # trainings at a time


SCALES = {
    "full": Scale(
        device="cuda",
        tests=("-m", "gpu", "--numprocesses", "6"),
        case=throughput.Case("cuda", "resnet50", 224, batch_size=256, steps=50, photos=4096),
        budgets=(30, 120),
        auto={},
        # The paper's schedule for CUB, shortened to the 10,000 steps of that for Cars.
        study={"epochs": 20},
        seeds=3,
        jobs=len(ARMS),  # at this batch size, one process cannot keep a fast GPU busy
    ),
    "rehearsal": Scale(
        device="cpu",
        tests=("-k", "test_views_cut_on_the_device and cpu"),
        case=throughput.Case("cpu", "resnet18", 32, batch_size=8, steps=2, photos=32),
        budgets=(10,),
        auto={"size": 56},
        study={"epochs": 1, "steps_per_epoch": 2, "batch_size": 8, "size": 64},
        seeds=1,
        jobs=1,
    ),
}


@dataclass(frozen=True)
class Part:
    """One part, in its own process. Figures are stored as they come, since it may be stopped."""

    name: str
    scale: Scale
    pack: Path
    work: Path

    def setup(self) -> None:
        runtime = Runtime(RuntimeConfig(device=self.scale.device))
        unpack(self.pack, self.work)
        self._store(
            device=str(runtime),
            cores=os.cpu_count(),
            python=platform.python_version(),
            **{name: metadata.version(name) for name in ("torch", "timm", "fieldmark")},
        )

    def tests(self) -> None:
        # Other files import packages that such a machine lacks.
        files = [path for path in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in path.read_text()]
        report = self.work / "tests.xml"
        options = [*self.scale.tests, "-v", "--tb=short", f"--junitxml={report}"]
        options += ["--continue-on-collection-errors", "-p", "no:cacheprovider"]
        code = subprocess.call([sys.executable, "-m", "pytest", *options, *sorted(files)])
        cases = list(ElementTree.parse(report).iter("testcase"))
        failed = [case.get("name") for case in cases if {"failure", "error"} & _tags(case)]
        skipped = sum("skipped" in _tags(case) for case in cases)
        passed = len(cases) - len(failed) - skipped
        self._store(passed=passed, skipped=skipped, failed=failed)
        sys.exit(code or not passed)

    def throughput(self) -> None:
        case = self.scale.case
        bare = in_fresh_process(throughput.bare_step, case)
        self._store(case=case._asdict(), threads=thread_count(), bare_step=bare)
        with TemporaryDirectory(dir=self.work) as folder:
            throughput.write_inputs(case, self._sets()[0], Path(folder))
            for name, cache_mb in (("default", RuntimeConfig().cache_mb), ("no_cache", 0)):
                speed = in_fresh_process(throughput.from_jpegs, case, Path(folder), cache_mb)
                self._store(**{name: {"photos_per_second": speed, "of_bare_step": speed / bare}})

    def auto(self) -> None:
        settings = self._settings("vit") | self.scale.auto
        for budget in self.scale.budgets:
            figures = in_fresh_process(_auto, self._sets()[0], budget, settings)
            self._store(**{f"{budget}s": figures})

    def study(self) -> None:
        """Seed by seed and set by set, so that whenever it stops, the arms can be compared."""
        scores, has_failed = read_json(self.work / "study.json"), False
        os.environ["OMP_NUM_THREADS"] = "1"
        os.environ["FIELDMARK_THREADS"] = str(max(1, thread_count() // self.scale.jobs))
        with ProcessPoolExecutor(self.scale.jobs, multiprocessing.get_context("spawn")) as pool:
            futures = {}
            for seed in range(self.scale.seeds):
                for data in self._sets():
                    for arm in ARMS:
                        key = f"{data.name}/{arm}/{seed}"
                        if scores.get(key, {}).get("top1") is None:
                            out = self.work / "study" / data.name / arm
                            kind = "vit" if arm in VIT_ARMS else "cnn"
                            settings = self._settings(kind) | RECIPES[kind] | self.scale.study
                            futures[pool.submit(_cell, data, out, arm, seed, settings)] = key
                # An arm's next seed needs its study's folder, which this one holds.
                for future in as_completed(futures):
                    if error := future.exception():
                        cell = {"top1": None, "error": repr(error)}
                    else:
                        cell = future.result()
                    self._store(**{futures.pop(future): cell})
                    has_failed |= cell["top1"] is None
        sys.exit("Some cells failed; their errors are in the results." if has_failed else 0)

    def _sets(self) -> list[Path]:
        return [self.work / "photos" / name for name in read_json(self.pack / "pack.json")["sets"]]

    def _settings(self, kind: str) -> dict[str, Any]:
        return {
            "backbone": str(self.work / f"{kind}.safetensors"),
            "architecture": read_json(self.pack / "pack.json")["architectures"][kind],
            "device": self.scale.device,
        }

    def _store(self, **figures: Any) -> None:
        path = self.work / f"{self.name}.json"
        write_json(path, read_json(path) | figures)


def _tags(case: ElementTree.Element) -> set[str]:
    return {child.tag for child in case}


def _auto(data: Path, budget: int, settings: dict[str, Any]) -> dict[str, Any]:
    with TemporaryDirectory() as out:
        started = time.perf_counter()
        run = fieldmark.train(data, out, budget=f"{budget}s", **settings)
        return {
            "of_budget": run.metrics["training_seconds"] / budget,
            "seconds_in_all": time.perf_counter() - started,
            "top1": run.metrics["test"]["top1"],
            "peak_gpu_bytes": torch.cuda.max_memory_allocated(),
            "plan": read_json(run.folder / "plan.json"),
        }


def _cell(data: Path, out: Path, arm: str, seed: int, settings: dict[str, Any]) -> dict[str, Any]:
    """Each arm is a study of its own, so that several train at once. Seeds give the same splits."""
    methods = {arm: {"method": arm, **ARMS[arm]}}
    found = fieldmark.compare(data, out, methods=methods, seeds=seed + 1, shots=SHOTS, **settings)
    (cell,) = (each for each in found["cells"] if each["seed"] == seed)
    top1 = cell["test"] and cell["test"]["top1"]
    return {"top1": top1, "seconds": cell["seconds"], "error": cell["error"]}


if __name__ == "__main__":
    name, scale, pack, work = sys.argv[1:]
    getattr(Part(name, SCALES[scale], Path(pack), Path(work)), name)()
