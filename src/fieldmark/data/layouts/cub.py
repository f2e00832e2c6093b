"""CUB-200-2011 (Wah and others, 2011) and NABirds (Van Horn and others, 2015): one layout."""

from collections.abc import Callable
from pathlib import Path

from fieldmark.data.dataset import Dataset, Sample, Split
from fieldmark.data.layouts.benchmark import Benchmark
from fieldmark.data.names import normalise_label
from fieldmark.errors import truncate_list

_LISTS = ("images.txt", "image_class_labels.txt", "train_test_split.txt", "classes.txt")
_SPLITS: dict[str, Split] = {"1": "train", "0": "test"}


def _has_lists(root: Path) -> bool:
    present = [name for name in _LISTS if (root / name).is_file()]
    # Other data sets have an images.txt or a classes.txt, too.
    return "image_class_labels.txt" in present or (len(present) > 1 and (root / "images").is_dir())


def _is_nabirds(root: Path) -> bool:
    return (root / "hierarchy.txt").is_file() or root.name.lower() == "nabirds"


def _read(benchmark: Benchmark, root: Path, label: Callable[[str, str], str]) -> Dataset:
    """Join the four lists on their ids. `label` makes a class's label from its id and name."""
    benchmark.require_files(root, *_LISTS, "images")
    paths, class_ids, is_train, names = (benchmark.read_mapping(root / name) for name in _LISTS)
    for file, values, valid in ((_LISTS[1], class_ids, names), (_LISTS[2], is_train, _SPLITS)):
        if unknown := truncate_list([key for key in paths if values.get(key) not in valid]):
            raise benchmark.error(f"{root / file} has no valid entry for photo id {unknown}")
    labels = {key: normalise_label(label(key, name)) for key, name in names.items()}
    listed = [
        Sample(f"images/{path}", labels[class_ids[key]], _SPLITS[is_train[key]])
        for key, path in paths.items()
    ]
    return benchmark.dataset(root, listed, ["images"])


CUB: Benchmark = Benchmark(
    name="cub",
    title="CUB-200-2011",
    source="data.caltech.edu/records/65de6-vp158",
    classes=200,
    photos=11_788,
    roots=("CUB_200_2011",),
    recognise=lambda root: _has_lists(root) and not _is_nabirds(root),
    read=lambda root: _read(CUB, root, lambda _, name: name),
)
NABIRDS: Benchmark = Benchmark(
    name="nabirds",
    title="NABirds",
    source="dl.allaboutbirds.org/nabirds",
    classes=555,
    photos=48_562,
    roots=("nabirds",),
    recognise=lambda root: _has_lists(root) and _is_nabirds(root),
    # The id keeps two classes apart even if the taxonomy gives them one name.
    read=lambda root: _read(NABIRDS, root, lambda key, name: f"{key:0>4}.{name}"),
)
