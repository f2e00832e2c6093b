"""Waterbirds in its official layout (Sagawa, Koh, Hashimoto and Liang, 2020), by species."""

from pathlib import Path

from fieldmark.data.dataset import Dataset, Sample, Split
from fieldmark.data.layouts.benchmark import Benchmark
from fieldmark.data.names import normalise_label

_FOLDER = "waterbird_complete95_forest2water2"
_TABLE = "metadata.csv"
_SPLITS: dict[str, Split] = {"0": "train", "1": "val", "2": "test"}
_BY_SPECIES = "The classes are CUB's species, not land and water birds."


def _recognise(root: Path) -> bool:
    if not (root / _TABLE).is_file():
        return root.name == _FOLDER
    with (root / _TABLE).open("rb") as lines:
        return b"place_filename" in lines.readline() or root.name == _FOLDER


def _read(root: Path) -> Dataset:
    WATERBIRDS.require_files(root, _TABLE)
    file, listed, folders = root / _TABLE, [], set()
    for line, (path, code) in WATERBIRDS.read_columns(file, "img_filename", "split"):
        folder, slash, _ = path.partition("/")
        if code not in _SPLITS or not (folder.strip(".") and slash):
            expected = "SPECIES/FILE and a split of 0, 1 or 2"
            raise WATERBIRDS.error(f"{file}, line {line}: expected {expected}")
        folders.add(folder)
        listed.append(Sample(path, normalise_label(folder), _SPLITS[code]))
    return WATERBIRDS.dataset(root, listed, folders, _BY_SPECIES)


WATERBIRDS = Benchmark(
    name="waterbirds",
    title="Waterbirds",
    source=f"nlp.stanford.edu/data/dro/{_FOLDER}.tar.gz",
    classes=200,
    photos=11_788,
    roots=(_FOLDER,),
    recognise=_recognise,
    read=_read,
)
