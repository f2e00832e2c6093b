"""`fieldmark train` with no options but its budget. Run it on an idle Linux machine; it resumes.

    python -m benchmarks.budgets RUNS DATA... [--budgets 2m 10m 30m] [--shots 5 --seeds 0 1 2]

In place of a budget, `names` makes a model from DATA's class names alone.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

import fieldmark
from benchmarks.results import empty_store, save
from fieldmark.data.layouts import read_dataset
from fieldmark.inference.model_file import read_model


def measure(data: Path, run: Path, flags: list[str]) -> dict[str, Any]:
    command = [sys.executable, "-m", "fieldmark", "train", data, "--out", run]
    _, status, usage = os.wait4(subprocess.Popen([*command, *flags]).pid, 0)
    if status:
        sys.exit(f"{run} failed")
    metrics, plan = fieldmark.Run(run).metrics, json.loads((run / "plan.json").read_text())
    kept = (
        "backbone",
        "training_seconds",
        "counts",
        "val",
        "test",
        "photos_per_second",
        "model_bytes",
    )
    return {
        **{key: metrics[key] for key in kept},
        **{key: plan[key] for key in ("race", "stages", "selected", "final_epochs", "weights")},
        "peak_mb": usage.ru_maxrss / 1024,
        "rates": rates(run),
    }


def rates(run: Path) -> dict[str, float]:
    """What the prediction sets and the unknown flag come to on the run's test photos."""
    bundle, stored = read_model(run), load_file(run / "outputs.safetensors")
    logits, labels, calibration = stored["test.logits"], stored["test.labels"], bundle.calibration
    ranked, order = calibration.probabilities(logits).sort(descending=True)
    sizes, places = calibration.candidate_counts(ranked), (order == labels[:, None]).int().argmax(1)
    flagged = calibration.is_unknown(bundle.ood_score(stored["test.features"], logits))
    shares = {"coverage": places < sizes, "mean_candidates": sizes, "flagged": flagged}
    means = {name: each.double().mean().item() for name, each in shares.items()}
    return {"held_out_photos": calibration.photos, **means}


def from_names(data: Path, run: Path) -> dict[str, Any]:
    names = sorted({sample.label for sample in read_dataset(data).samples})
    metrics = fieldmark.train(out=run, classes=names).metrics
    kept = {key: metrics[key] for key in ("backbone", "training_seconds")}
    return kept | {"test": fieldmark.evaluate(run, data)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--budgets", nargs="+", default=["10m"])
    parser.add_argument("--shots", type=int)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    arguments = parser.parse_args()
    shots = ["--shots", str(arguments.shots)] if arguments.shots else []
    photos = f"{arguments.shots}-shots" if shots else "all"
    for seed, budget, data in product(arguments.seeds, arguments.budgets, arguments.data):
        case = "names" if budget == "names" else f"{photos}-{budget}-seed-{seed}"
        run = arguments.runs / f"{data.name.lower()}-{case}"
        if not (run / "measured.json").exists():
            if (run / "run.json").exists():
                shutil.rmtree(run)  # a resumed run would not show the whole time
            flags = ["--budget", budget, "--seed", str(seed), *shots]
            with empty_store():
                figures = from_names(data, run) if budget == "names" else measure(data, run, flags)
            (run / "measured.json").write_text(json.dumps(figures))
        save(f"budget-{run.name}", json.loads((run / "measured.json").read_text()))


if __name__ == "__main__":
    main()
