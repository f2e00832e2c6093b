"""`fieldmark train` with no options: time, memory and scores. Run it on an idle Linux machine.

    python -m benchmarks.default_run DATA RUN

Then the model file is moved and, with the hub off, must give the labels of the test pass.
"""

import argparse
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from safetensors.numpy import load_file

from benchmarks.results import save

COMMAND = [sys.executable, "-m", "fieldmark"]


def agreement(run: Path, classes: list[str]) -> float:
    split = json.loads((run / "split.json").read_text())
    paths = [Path(split["root"], photo["path"]) for photo in split["test"]]
    expected = load_file(run / "outputs.safetensors")["test.logits"].argmax(1)
    with tempfile.TemporaryDirectory() as elsewhere:
        model = shutil.copy(run / "model.safetensors", elsewhere)
        offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": elsewhere}
        # In reverse, so that no photo has the neighbours that it had in the test pass.
        command = [*COMMAND, "predict", model, "--json", *reversed(paths)]
        lines = subprocess.check_output(command, env=offline).splitlines()
    labels = [json.loads(line)["label"] for line in reversed(lines)]
    return statistics.mean(label == classes[k] for label, k in zip(labels, expected, strict=True))


def seconds_of(*arguments: str | Path) -> float:
    started = time.perf_counter()
    subprocess.run([*COMMAND, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path)
    arguments = parser.parse_args()
    if arguments.run.exists():
        parser.error("give a new RUN folder: a resumed run would not show the whole time")
    help_seconds = statistics.median(seconds_of("--help") for _ in range(5))
    seconds = seconds_of("train", arguments.data, "--out", arguments.run)
    peak_mb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    print(f"{seconds:.0f} s, {peak_mb:.0f} MB; timing is over", flush=True)
    metrics = json.loads((arguments.run / "metrics.json").read_text())
    history = json.loads((arguments.run / "history.json").read_text())["epochs"]
    figures = {
        "help_seconds": help_seconds,
        "seconds": seconds,
        "peak_mb": peak_mb,
        **{key: metrics[key] for key in ("method", "counts", "kept_epoch", "val", "test")},
        "val_top1_by_epoch": [epoch["val_top1"] for epoch in history],
        "predict_agreement": agreement(arguments.run, metrics["classes"]),
    }
    save(f"default-run-{arguments.data.name.lower()}", figures)


if __name__ == "__main__":
    main()
