"""The pages of very large runs: size, time and memory. Run it on an idle Linux machine.

    python -m benchmarks.big_report [--classes 1000] [--photos 50000] [--keep FOLDER]

The outputs are generated. The photos are links to a few noisy pictures, which compress worse than
real ones. Each page is built by a fresh process, whose imports count.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from torch.nn.functional import normalize

from benchmarks.results import in_fresh_process, save
from fieldmark.evaluation.metrics import score
from fieldmark.runs.files import write_json

WIDTH = 2048  # of a ResNet-50's features
EPOCHS = 100
PICTURES = 16
RUN_PAGE = (
    "import sys, pathlib; from fieldmark.reporting.run_page import write_run_page; "
    "write_run_page(pathlib.Path(sys.argv[1]))"
)


def write_photos(root: Path, count: int) -> list[str]:
    root.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for number in range(count):
        path = root / f"{number}.jpg"
        if number < PICTURES:
            noise = Image.fromarray(rng.integers(256, size=(120, 160, 3), dtype=np.uint8))
            noise.resize((4000, 3000)).save(path)
        else:
            path.symlink_to(f"{number % PICTURES}.jpg")
    return [f"{number}.jpg" for number in range(count)]


def write_run(folder: Path, method: str, noise: float, paths: list[str], count: int) -> None:
    folder.mkdir()
    generator = torch.Generator().manual_seed(0)
    classes = [f"Species number {number} of its genus" for number in range(count)]
    labels = torch.arange(len(paths)) % count
    centres = normalize(torch.randn(count, WIDTH, generator=generator), dim=1)
    generator.manual_seed(len(method))
    features = torch.randn(len(paths), WIDTH, generator=generator).mul_(noise).add_(centres[labels])
    logits = features @ centres.T / noise**2
    tensors = {"test.logits": logits, "test.labels": labels, "test.features": features.half()}
    save_file(tensors, folder / "outputs.safetensors", {"format": "1"})

    photos = [{"path": p, "label": classes[k]} for p, k in zip(paths, labels.tolist(), strict=True)]
    root = str(folder.with_name("photos"))
    epochs = [
        {
            "stage": "train",
            "epoch": epoch,
            "loss": {"ce": noise / epoch, "aggr": -epoch, "sep": 1 / epoch},
            "train_top1": 1 - noise / epoch,
            "lr": 0.01 / epoch,
        }
        for epoch in range(1, EPOCHS + 1)
    ]
    metrics = {
        "method": method,
        "backbone": "generated",
        "classes": classes,
        "counts": {"train": len(photos), "val": 0, "test": len(photos)},
        "seconds": 0,
        "val": None,
        "test": score(logits.softmax(1), labels),
    }
    for name, content in {
        "split.json": {"root": root, "train": photos, "val": [], "test": photos, "skipped": []},
        "history.json": {"epochs": epochs},
        "metrics.json": metrics,
    }.items():
        write_json(folder / name, {"format": 1, **content})


def write_runs(folder: Path, classes: int, photos: int) -> None:
    paths = write_photos(folder / "photos", photos)
    write_run(folder / "probe", "probe", 0.28, paths, classes)
    write_run(folder / "tuned", "protoreg", 0.25, paths, classes)


def measure(page: Path, *arguments: str | Path) -> dict[str, float]:
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{page} was not built")
    return {
        "seconds": time.perf_counter() - started,
        "peak_mb": usage.ru_maxrss / 1024,
        "page_mb": page.stat().st_size / 2**20,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--photos", type=int, default=50_000)
    parser.add_argument("--keep", type=Path, help="a new folder to leave the runs and pages in")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (arguments.keep or Path(temporary)).resolve()
        # Elsewhere, since a child's peak memory starts from its parent's.
        in_fresh_process(write_runs, folder, arguments.classes, arguments.photos)
        probe, tuned, one, two = (folder / n for n in ("probe", "tuned", "one.html", "two.html"))
        report = ["-m", "fieldmark", "report", "--saved-only", "--quiet", "--out"]
        figures = {
            "classes": arguments.classes,
            "photos": arguments.photos,
            "run_page": measure(tuned / "report.html", "-c", RUN_PAGE, tuned),
            "report_of_one_run": measure(one, *report, one, tuned),
            "report_of_two_runs": measure(two, *report, two, probe, tuned),
        }
    save("big-report", figures)


if __name__ == "__main__":
    main()
