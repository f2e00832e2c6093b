"""Whole commands, with an empty feature store and with a warm one. Run it on an idle machine.

python -m benchmarks.feature_store DATA
"""

import argparse
import csv
import random
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.results import empty_store, save
from fieldmark.data.dataset import Sample
from fieldmark.data.layouts import read_dataset

WRONG_LABELS = 10
COMMAND = [sys.executable, "-m", "fieldmark"]


def write_table(path: Path, root: Path, samples: list[Sample]) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = [(root / sample.path, sample.label, sample.split) for sample in samples]
        csv.writer(file).writerows([("image", "label", "split"), *rows])
    return path


def with_wrong_labels(samples: list[Sample]) -> list[Sample]:
    rng, classes = random.Random(0), {sample.label for sample in samples}
    chosen = rng.sample([sample for sample in samples if sample.split == "train"], WRONG_LABELS)
    wrong = {s: replace(s, label=rng.choice(sorted(classes - {s.label}))) for s in chosen}
    return [wrong.get(sample, sample) for sample in samples]


def seconds(*arguments: object) -> float:
    started = time.perf_counter()
    subprocess.run([*COMMAND, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def seconds_to_first_model(table: Path, run: Path) -> float:
    started = time.perf_counter()
    fixed = ["--backbone", "dinov2-small"]
    with subprocess.Popen([*COMMAND, "train", table, "--out", run, *fixed]) as process:
        while not (run / "model.safetensors").exists():
            if process.poll() is not None:
                sys.exit("auto failed")
            time.sleep(0.02)
        process.kill()
        return time.perf_counter() - started


def measure(data: Path, work: Path) -> dict[str, dict[str, float]]:
    dataset = read_dataset(data)
    samples, root = list(dataset.samples), dataset.root.absolute()
    wrong = write_table(work / "wrong.csv", root, with_wrong_labels(samples))
    right = write_table(work / "right.csv", root, samples)
    probe = ["--method", "probe", "--backbone", "dinov2-small"]
    figures = {}
    with empty_store():
        figures["probe"] = {
            "first": seconds("train", wrong, "--out", work / "first", *probe),
            "again": seconds("train", right, "--out", work / "again", *probe),
        }
    with empty_store():
        figures["auto"] = {
            "first": seconds_to_first_model(wrong, work / "auto-first"),
            "again": seconds_to_first_model(right, work / "auto-again"),
        }
    model = work / "again"
    for name, given in {
        "check": [right],
        "evaluate": [model, right],
        "predict": [model, root],
    }.items():
        with empty_store():
            figures[name] = {turn: seconds(name, *given) for turn in ("first", "again")}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    with TemporaryDirectory() as work:
        save("feature-store", {"seconds": measure(parser.parse_args().data, Path(work))})


if __name__ == "__main__":
    main()
