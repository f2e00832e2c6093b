"""VegFru in its official layout (Hou, Feng and Wang, 2017)."""

from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from fieldmark.data.dataset import SPLITS, Dataset, Sample, Split
from fieldmark.data.layouts.benchmark import Benchmark
from fieldmark.data.layouts.lists import read_entries
from fieldmark.data.names import normalise_label


class _Part(NamedTuple):
    """One set of lists: the vegetables, the fruits or both."""

    lists: str  # a list's path, up to the split's name
    prefix: str  # to put before each listed path
    folders: tuple[str, ...]
    classes: int


_VEGETABLES = _Part("veg200_lists/veg_", "veg200_images/", ("veg200_images",), 200)
_FRUITS = _Part("fru92_lists/fru_", "fru92_images/", ("fru92_images",), 92)
_FOLDERS = (*_VEGETABLES.folders, *_FRUITS.folders)
_JOINT = [_Part(lists, "", _FOLDERS, 292) for lists in ("vegfru_", "vegfru_list/vegfru_")]
_PARTS = (*_JOINT, _VEGETABLES, _FRUITS)


def read_list(benchmark: Benchmark, file: Path) -> Dataset | None:
    """Read by a training list, whose name selects the vegetables, the fruits or both."""
    for part in reversed(_PARTS):
        if file.match(f"{part.lists}train.txt"):
            return _read_parts(benchmark, file.parents[part.lists.count("/")], [part])
    return None


def _present(root: Path) -> list[_Part]:
    return [p for p in _PARTS if any((root / f"{p.lists}{s}.txt").is_file() for s in SPLITS)]


def recognise(root: Path) -> bool:
    return bool(_present(root)) or any((root / folder).is_dir() for folder in _FOLDERS)


def read(benchmark: Benchmark, root: Path) -> Dataset:
    parts = _present(root) or [_VEGETABLES]
    return _read_parts(benchmark, root, parts[:1] if parts[0] in _JOINT else parts)


def _read_parts(benchmark: Benchmark, root: Path, parts: list[_Part]) -> Dataset:
    rows: list[tuple[str, str, Split]] = []
    folders_of: dict[str, Counter[str]] = defaultdict(Counter)
    for part in parts:
        benchmark.require_files(root, f"{part.lists}train.txt", f"{part.lists}test.txt")
        for split in SPLITS:
            if (file := root / f"{part.lists}{split}.txt").is_file():
                for _, path, number in read_entries(file, benchmark.remedy):
                    key = part.prefix[:3] + number  # the fruits' numbers start again at 0
                    rows.append((part.prefix + path, key, split))
                    folders_of[key][normalise_label(PurePosixPath(path).parent.name)] += 1

    # The numbers in the lists define the classes. Each is named after its commonest folder.
    names = {key: folders.most_common(1)[0][0] for key, folders in folders_of.items()}
    uses = Counter(names.values())
    labels = {key: name if uses[name] == 1 else f"{name} {key}" for key, name in names.items()}
    listed = [Sample(path, labels[key], split) for path, key, split in rows]
    whole = replace(benchmark, classes=sum(part.classes for part in parts))
    note = f"Read {' and '.join(f'{part.lists}*.txt' for part in parts)}."
    return whole.dataset(root, listed, [name for part in parts for name in part.folders], note)
