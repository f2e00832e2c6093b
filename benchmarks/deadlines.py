"""Whether `train` keeps its budget when that is hard. Run it on an idle machine.

    python -m benchmarks.deadlines WORK DATA [--budget 2m]

It draws two large sets of small pictures into WORK. DATA is for the third case, in which a busy
process starts on every core once half of the budget has passed.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import fieldmark
from benchmarks.results import in_fresh_process, save
from fieldmark.config.auto import AutoOptions

SETS = {"20,000 photos of 20 classes": (20, 1000), "3,000 photos of 1,000 classes": (1000, 3)}


class FirstModel(fieldmark.Callback):
    """Notes when a model is first on disk."""

    def __init__(self) -> None:
        self.started, self.seconds = time.perf_counter(), 0.0

    def on_model_saved(self, path: Path) -> None:
        self.seconds = self.seconds or time.perf_counter() - self.started


def draw(folder: Path, classes: int, each: int) -> Path:
    """A class is a pattern of 8 x 8 colours, and a picture is that with as much noise."""
    rng = np.random.default_rng(0)
    for label in range(classes):
        (folder / f"class_{label}").mkdir(parents=True, exist_ok=True)
        pattern = rng.integers(0, 128, (8, 8, 3))
        for number in range(each):
            pixels = (pattern + rng.integers(0, 128, pattern.shape)).astype(np.uint8)
            Image.fromarray(pixels).resize((96, 96)).save(folder / f"class_{label}/{number}.jpg")
    return folder


def measure(data: Path, out: Path, budget: str) -> dict[str, Any]:
    first = FirstModel()
    settings: dict[str, Any] = {"overwrite": True, "score_test": False, "report": False}
    run = fieldmark.train(data, out, budget=budget, callback=first, **settings)
    assert run.plan is not None
    return {
        **{key: run.metrics[key] for key in ("backbone", "seconds", "counts", "val")},
        "first_model_seconds": first.seconds,
        "stages": run.plan.to_json()["stages"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--budget", default="2m")
    arguments = parser.parse_args()
    work, budget, cases = arguments.work, arguments.budget, {}
    for title, (classes, each) in SETS.items():
        data = draw(work / f"{classes}-classes", classes, each)
        cases[title] = in_fresh_process(measure, data, work / f"run-{classes}", budget)
    seconds = AutoOptions(budget=budget).seconds
    spin = f"import time\ntime.sleep({seconds / 2})\nwhile True: pass"
    busy = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(os.cpu_count() or 1)]
    try:
        title = f"{arguments.data.name.capitalize()}, on a machine that turns busy"
        cases[title] = in_fresh_process(measure, arguments.data, work / "run-busy", budget)
    finally:
        for process in busy:
            process.kill()
    save(f"deadlines-{budget}", {"budget_seconds": seconds, "cases": cases})


if __name__ == "__main__":
    main()
