"""CUB-200-2011 in its official layout (Wah, Branson, Welinder, Perona and Belongie, 2011)."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from fieldmark.data.dataset import Dataset, Sample, Split
from fieldmark.data.layouts.benchmark import Benchmark
from fieldmark.data.names import normalise_label
from fieldmark.errors import FieldmarkError, truncate_list

T = TypeVar("T")

_LISTS = ("images.txt", "image_class_labels.txt", "train_test_split.txt", "classes.txt")
_SPLITS: dict[str, Split] = {"1": "train", "0": "test"}


def has_lists(root: Path) -> bool:
    present = [name for name in _LISTS if (root / name).is_file()]
    # Other data sets have an images.txt or a classes.txt, too.
    return "image_class_labels.txt" in present or (len(present) > 1 and (root / "images").is_dir())


def is_nabirds(root: Path) -> bool:
    """NABirds has the same four lists."""
    return (root / "hierarchy.txt").is_file() or root.name.lower() == "nabirds"


def read_lists(benchmark: Benchmark, root: Path, label: Callable[[str, str], str]) -> Dataset:
    """Join the four lists on their ids. `label` makes a class's label of its id and name."""
    benchmark.need(root, *_LISTS, "images")
    paths, class_ids, flags, names = (benchmark.pairs(root / name) for name in _LISTS)

    def join(name: str, codes: Mapping[str, str], meanings: Mapping[str, T]) -> dict[str, T]:
        if unknown := [key for key in paths if codes.get(key) not in meanings]:
            raise FieldmarkError(
                f"{root / name} has no valid entry for photo id {truncate_list(unknown)}. "
                f"{benchmark.remedy}"
            )
        return {key: meanings[codes[key]] for key in paths}

    classes = {key: normalise_label(label(key, name)) for key, name in names.items()}
    labels = join("image_class_labels.txt", class_ids, classes)
    splits = join("train_test_split.txt", flags, _SPLITS)
    listed = [Sample(f"images/{path}", labels[key], splits[key]) for key, path in paths.items()]
    return benchmark.gather(root, listed, ["images"])


def _read(root: Path) -> Dataset:
    return read_lists(CUB, root, lambda _, name: name)


CUB = Benchmark(
    name="cub",
    title="CUB-200-2011",
    source="data.caltech.edu/records/65de6-vp158",
    classes=200,
    photos=11_788,
    homes=("CUB_200_2011",),
    recognise=lambda root: has_lists(root) and not is_nabirds(root),
    read=_read,
)
