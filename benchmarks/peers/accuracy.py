"""Time to accuracy: fastai's ten epochs, then fieldmark with a tenth of that time."""

import csv
import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.peers.scratch import Scratch
from fieldmark.data.layouts import read_dataset

# best: squashed photos, its augmentation, batch 16, channels-last, bf16 where it is native, our
# allocator settings, and next to no photos held out.
# dinov2: the same, on our backbone.
SETUPS = ("defaults", "best", "dinov2")
START_UP = 8  # seconds for imports, which a budget does not cover


def compare(scratch: Scratch, data: Path, setup: str) -> dict[str, Any]:
    name = f"{data.name}-{setup}"
    theirs = scratch.once(f"fastai-{name}", partial(fastai, scratch, data, setup))
    budget = max(1, round(theirs["seconds"] / 10) - START_UP)
    ours = scratch.once(f"fieldmark-{name}", partial(fieldmark, scratch, data, budget))
    return {"fastai": theirs, "fieldmark": ours}


def fastai(scratch: Scratch, data: Path, setup: str) -> dict[str, Any]:
    dataset, table = read_dataset(data), scratch.folder / "photos.csv"
    with table.open("w", newline="") as file:
        rows = [(dataset.root / each.path, each.label, each.split) for each in dataset.samples]
        csv.writer(file).writerows([("path", "label", "split"), *rows])
    scratch.run(
        scratch.python, Path(__file__).with_name("fastai_run.py"), table, setup, scratch.device
    )
    return json.loads(table.with_suffix(".json").read_text())


def fieldmark(scratch: Scratch, data: Path, budget: int) -> dict[str, Any]:
    """Both tools' times hold their imports and leave out the test pass."""
    with tempfile.TemporaryDirectory() as out:
        flags = ("--budget", f"{budget}s", "--set", "report=false")
        seconds, _ = scratch.fieldmark("train", data, "--out", out, *flags)
        metrics, plan = (
            json.loads(Path(out, f"{n}.json").read_text()) for n in ("metrics", "plan")
        )
    return {
        "seconds": seconds - (metrics["seconds"] - metrics["training_seconds"]),
        "top1": metrics["test"]["top1"],
        "steps": plan["steps"],
    }
