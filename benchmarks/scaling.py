"""An epoch's time and the peak memory, at one and ten times the photos. Run it on idle Linux.

    python -m benchmarks.scaling DATA

The cache's bound is set low, so that the larger run spills to disk.
"""

import argparse
import resource
import tempfile
from pathlib import Path

from PIL import Image

import fieldmark
from benchmarks.results import in_fresh_process, save
from fieldmark.data.layouts import read_dataset

PHOTOS, CACHE_MB = 128, 16
SETTINGS = {"method": "ce", "backbone": "resnet18.a1_in1k", "size": 64, "epochs": 2}


def measure(folder: Path) -> dict[str, float]:
    rows: list[dict[str, float]] = []
    with tempfile.TemporaryDirectory() as out:
        given = {"cache_mb": CACHE_MB, "val_fraction": 0, "report": False, **SETTINGS}
        fieldmark.train(folder, out, quiet=True, on_epoch=rows.append, **given)
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"epoch_seconds": rows[-1]["seconds"], "peak_mb": peak_mb}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    dataset, figures = read_dataset(parser.parse_args().data), {}
    for count in (PHOTOS, 10 * PHOTOS):
        with tempfile.TemporaryDirectory() as folder:
            for number, sample in enumerate(dataset.samples[:count]):
                target = Path(folder, str(number % 8), f"{number}.jpg")
                target.parent.mkdir(exist_ok=True)
                Image.open(dataset.root / sample.path).convert("RGB").save(target)
            figures[f"{number + 1} photos"] = in_fresh_process(measure, Path(folder))
    save("scaling", {"cache_mb": CACHE_MB, **SETTINGS, **figures})


if __name__ == "__main__":
    main()
