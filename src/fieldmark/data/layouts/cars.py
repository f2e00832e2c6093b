"""Stanford Cars in its official layout (Krause, Stark, Deng and Fei-Fei, 2013)."""

from pathlib import Path

from fieldmark.data.dataset import Dataset, Sample, Split
from fieldmark.data.layouts.benchmark import Benchmark
from fieldmark.data.names import normalise_label
from fieldmark.errors import require

_NAMES = "devkit/cars_meta.mat"
_TRAIN = "devkit/cars_train_annos.mat"
_TEST = "cars_test_annos_withlabels.mat"  # the devkit's own test list has no classes
_SIGNS = (_NAMES, _TRAIN, _TEST, "cars_train/00001.jpg")


def _read(root: Path) -> Dataset:
    test = f"devkit/{_TEST}" if (root / "devkit" / _TEST).is_file() else _TEST
    CARS.require_files(root, _NAMES, _TRAIN, test, "cars_train")
    require("research", f"Reading {CARS.title}", "scipy")
    from scipy.io import loadmat

    with CARS.parsing(root / _NAMES):
        names = dict(enumerate(loadmat(root / _NAMES)["class_names"].ravel(), start=1))
        labels = {number: normalise_label(name.item()) for number, name in names.items()}
    lists: dict[Split, str] = {"train": _TRAIN, "test": test}
    listed: list[Sample] = []
    for split, file in lists.items():
        with CARS.parsing(root / file):
            listed += (
                Sample(f"cars_{split}/{row['fname'].item()}", labels[row["class"].item()], split)
                for row in loadmat(root / file)["annotations"].ravel()
            )
    return CARS.dataset(root, listed, ["cars_train", "cars_test"])


CARS = Benchmark(
    name="cars",
    title="Stanford Cars",
    source="one of the copies named at github.com/pytorch/vision/issues/7545",
    classes=196,
    photos=16_185,
    roots=("stanford_cars",),
    recognise=lambda root: any((root / name).is_file() for name in _SIGNS),
    read=_read,
)
