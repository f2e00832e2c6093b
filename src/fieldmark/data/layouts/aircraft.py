"""FGVC-Aircraft in its official layout (Maji, Rahtu, Kannala, Blaschko and Vedaldi, 2013)."""

import re
from dataclasses import replace
from pathlib import Path

from fieldmark.data.dataset import Dataset, Sample, Split
from fieldmark.data.layouts.benchmark import Benchmark
from fieldmark.data.names import normalise_label

_TRAINING_LIST = re.compile(r"images_(variant|family|manufacturer)_(train|trainval)\.txt")
_BANNER = "The photos are used whole, with the 20 px copyright banner at their foot."


def read_list(file: Path) -> Dataset | None:
    """Read by a training list, whose name gives the label level and whether val is trained on."""
    match = _TRAINING_LIST.fullmatch(file.name)
    return _read(file.parent, *match.groups()) if match else None


def _read(root: Path, level: str = "variant", training: str = "train") -> Dataset:
    parts: dict[Split, str] = {"train": training, "val": "val", "test": "test"}
    if training == "trainval":
        del parts["val"]
    lists = {split: f"images_{level}_{part}.txt" for split, part in parts.items()}
    AIRCRAFT.require_files(root, *lists.values(), "images")
    listed = [
        Sample(f"images/{key}.jpg", normalise_label(name), split)
        for split, file in lists.items()
        for key, name in AIRCRAFT.read_mapping(root / file).items()
    ]
    named = len({sample.label for sample in listed})
    whole = AIRCRAFT if level == "variant" else replace(AIRCRAFT, classes=named)
    return whole.dataset(root, listed, ["images"], _BANNER)


AIRCRAFT = Benchmark(
    name="aircraft",
    title="FGVC-Aircraft",
    source="robots.ox.ac.uk/~vgg/data/fgvc-aircraft",
    classes=100,
    photos=10_000,
    roots=("data", "fgvc-aircraft-2013b/data"),
    recognise=lambda root: any(root.glob("images_variant_*.txt")),
    read=_read,
)
