"""How many planted copies and swapped labels `check` finds. DATA itself is only read.

    python -m benchmarks.planted_faults DATA [--no-doubts]

Copies are scaled to 40-90% and saved at JPEG quality 40-85. As many again are also mirrored, and as
many cropped by up to a tenth at each edge. A swap gives a photo a random other class. All are drawn
from all splits. A pair that was not planted counts as false, though it may be a true copy that came
with the data, so each is listed.
"""

import argparse
import csv
import random
import tempfile
import time
from itertools import combinations
from pathlib import Path

from PIL import Image, ImageOps

import fieldmark
from benchmarks.results import empty_store, save
from fieldmark.data.layouts import read_dataset
from fieldmark.data.photos import decode

PLANTED = 30


def plant(data: Path, folder: Path, seed: int) -> tuple[dict[frozenset[str], str], set[str]]:
    """Write labels.csv and the copies into `folder`; return each pair's kind, and the swaps."""
    dataset, rng = read_dataset(data), random.Random(seed)
    rows = [[str(dataset.root / each.path), each.label, each.split] for each in dataset.samples]
    classes = sorted({label for _, label, _ in rows})
    chosen = rng.sample(rows, 2 * PLANTED)
    others = [row for row in rows if row not in chosen]
    pairs: dict[frozenset[str], str] = {}

    def add_copy(kind: str, path: str, label: str, split: str) -> None:
        photo, scale = decode(path), rng.uniform(0.4, 0.9)
        if kind == "mirrored":
            photo = ImageOps.mirror(photo)
        elif kind == "cropped":
            photo = ImageOps.crop(photo, tuple(rng.randint(0, n // 10) for n in 2 * photo.size))
        size = round(photo.width * scale), round(photo.height * scale)
        resampling = Image.Resampling[rng.choice(["BILINEAR", "BICUBIC", "LANCZOS"])]
        copy = folder / f"copy-{len(pairs)}.jpg"
        photo.resize(size, resampling).save(copy, quality=rng.randint(40, 85))
        rows.append([str(copy), label, split])
        pairs[frozenset((path, str(copy)))] = kind

    for row in chosen[:PLANTED]:
        add_copy("copies", *row)
    for row in chosen[PLANTED:]:
        row[1] = rng.choice([name for name in classes if name != row[1]])
    for number, row in enumerate(rng.sample(others, 2 * PLANTED)):
        add_copy("mirrored" if number < PLANTED else "cropped", *row)
    with (folder / "labels.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("image", "label", "split"), *rows])
    return pairs, {row[0] for row in chosen[PLANTED:]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-doubts", action="store_true", help="the copies alone")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, empty_store():
        planted, swapped = plant(arguments.data, Path(folder), arguments.seed)
        started = time.perf_counter()
        result = fieldmark.check(folder, doubts=not arguments.no_doubts)
        seconds = time.perf_counter() - started
    pairs = {
        frozenset(pair)
        for finding in result["findings"]
        if finding["kind"] in ("duplicate", "leak", "conflict")
        for pair in combinations(finding["paths"], 2)
    }
    found = [kind for pair, kind in planted.items() if pair in pairs]
    figures = {
        "photos": sum(result["counts"].values()),
        "seconds": seconds,
        "planted": PLANTED,
        **{f"{kind}_found": found.count(kind) for kind in ("copies", "mirrored", "cropped")},
        "false_pairs": sorted(sorted(Path(p).name for p in two) for two in pairs - set(planted)),
    }
    if result["labels_checked"]:
        doubts = [f["paths"][0] for f in result["findings"] if f["kind"] == "suspect-label"]
        figures |= {
            "doubts": len(doubts),
            "swaps_in_first_60": len(swapped.intersection(doubts[:60])),
            "swaps_in_all_doubts": len(swapped.intersection(doubts)),
        }
    save(f"planted-faults-{arguments.data.name.lower()}", figures)


if __name__ == "__main__":
    main()
