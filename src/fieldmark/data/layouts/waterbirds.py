"""Waterbirds in its official layout (Sagawa, Koh, Hashimoto and Liang, 2020), by species."""

from pathlib import Path

from fieldmark.data.dataset import Dataset, Sample, Split
from fieldmark.data.layouts.benchmark import Benchmark
from fieldmark.data.layouts.records import records
from fieldmark.data.names import normalise_label
from fieldmark.errors import FieldmarkError

_HOME = "waterbird_complete95_forest2water2"
_TABLE = "metadata.csv"
_SPLITS: dict[str, Split] = {"0": "train", "1": "val", "2": "test"}
_BY_SPECIES = "The classes are CUB's species, not land and water birds."


def _recognise(root: Path) -> bool:
    if not (root / _TABLE).is_file():
        return root.name == _HOME
    with (root / _TABLE).open("rb") as lines:
        return b"place_filename" in lines.readline() or root.name == _HOME


def _read(root: Path) -> Dataset:
    WATERBIRDS.need(root, _TABLE)
    listed, folders = [], set()
    for line, (path, code) in records(root / _TABLE, ("img_filename", "split"), WATERBIRDS.remedy):
        folder, slash, _ = path.partition("/")
        if code not in _SPLITS or not (folder.strip(".") and slash):
            raise FieldmarkError(
                f"{root / _TABLE}, line {line}: expected SPECIES/FILE and a split of 0, 1 or 2. "
                f"{WATERBIRDS.remedy}"
            )
        folders.add(folder)
        listed.append(Sample(path, normalise_label(folder), _SPLITS[code]))
    return WATERBIRDS.gather(root, listed, folders, _BY_SPECIES)


WATERBIRDS = Benchmark(
    name="waterbirds",
    title="Waterbirds",
    source=f"nlp.stanford.edu/data/dro/{_HOME}.tar.gz",
    classes=200,
    photos=11_788,
    homes=(_HOME,),
    recognise=_recognise,
    read=_read,
)
