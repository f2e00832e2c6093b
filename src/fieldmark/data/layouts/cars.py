"""Stanford Cars in its official layout (Krause, Stark, Deng and Fei-Fei, 2013)."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fieldmark.data.dataset import Dataset, Sample, Split
from fieldmark.data.layouts.benchmark import Benchmark
from fieldmark.data.names import normalise_label
from fieldmark.errors import FieldmarkError, require

_NAMES = "devkit/cars_meta.mat"
_TRAIN = "devkit/cars_train_annos.mat"
_TEST = "cars_test_annos_withlabels.mat"  # the devkit's own test list has no classes


def _recognise(root: Path) -> bool:
    signs = (_NAMES, _TRAIN, _TEST, "cars_train/00001.jpg")
    return any((root / name).is_file() for name in signs)


def _read(root: Path) -> Dataset:
    test = f"devkit/{_TEST}" if (root / "devkit" / _TEST).is_file() else _TEST
    CARS.need(root, _NAMES, _TRAIN, test, "cars_train")
    require("research", f"Reading {CARS.title}", "scipy")
    with _variable(root / _NAMES, "class_names") as values:
        names = {
            number: normalise_label(name.item()) for number, name in enumerate(values, start=1)
        }
    lists: dict[Split, str] = {"train": _TRAIN, "test": test}
    listed: list[Sample] = []
    for split, file in lists.items():
        with _variable(root / file, "annotations") as rows:
            listed += (
                Sample(f"cars_{split}/{row['fname'].item()}", names[row["class"].item()], split)
                for row in rows
            )
    return CARS.gather(root, listed, ["cars_train", "cars_test"])


@contextmanager
def _variable(file: Path, name: str) -> Iterator[Any]:
    """A MATLAB file's array, flat. Whatever goes wrong with it is the file's fault."""
    from scipy.io import loadmat

    try:
        yield loadmat(file)[name].ravel()
    except Exception as error:  # SciPy passes on whatever its parser and zlib raise
        raise FieldmarkError(
            f"{file} has no valid {name} ({type(error).__name__}: {error}). {CARS.remedy}"
        ) from error


CARS = Benchmark(
    name="cars",
    title="Stanford Cars",
    source="one of the copies named at github.com/pytorch/vision/issues/7545",
    classes=196,
    photos=16_185,
    homes=("stanford_cars",),
    recognise=_recognise,
    read=_read,
)
