"""The public benchmarks: a row of `BENCHMARKS` for each, and the readers of their layouts."""

import re
from bisect import bisect
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from fieldmark.data.dataset import SPLITS, Dataset, Sample, Split
from fieldmark.data.files import subfolders, walk
from fieldmark.data.layouts import cifar, vegfru
from fieldmark.data.layouts.benchmark import Benchmark
from fieldmark.data.names import normalise_label
from fieldmark.errors import FieldmarkError, require, truncate_list

_CUB_LISTS = ("images.txt", "image_class_labels.txt", "train_test_split.txt", "classes.txt")
_CARS_NAMES = "devkit/cars_meta.mat"
_CARS_TRAIN = "devkit/cars_train_annos.mat"
_CARS_TEST = "cars_test_annos_withlabels.mat"  # the devkit's own test list has no classes
_CARS_FILES = (_CARS_NAMES, _CARS_TRAIN, _CARS_TEST, "cars_train/00001.jpg")
_AIRCRAFT_LIST = re.compile(r"images_(variant|family|manufacturer)_(train|trainval)\.txt")
_CALTECH = "101_ObjectCategories"
_CLUTTER = "BACKGROUND_Google"
_ISIC = "ISIC2018_Task3_"
_DIAGNOSES = ("MEL", "NV", "BCC", "AKIEC", "BKL", "DF", "VASC")
_WATERBIRDS = "waterbird_complete95_forest2water2"


def read_folder(folder: Path) -> Dataset | None:
    """Read the benchmark that lies in a folder, if one does."""
    found = [(each, root) for each in BENCHMARKS.values() if (root := each.find(folder))]
    if len(found) > 1:
        places = [f"{each.title} in {root}" for each, root in found]
        raise FieldmarkError(
            f"{folder} holds several benchmarks: {truncate_list(places)}. Give one of them."
        )
    if not found:
        return None
    benchmark, root = found[0]
    return benchmark.read(benchmark, root)


def read_list(file: Path) -> Dataset | None:
    """Read a benchmark by one of its training lists, whose name selects the labels and photos."""
    if match := _AIRCRAFT_LIST.fullmatch(file.name):
        return _read_aircraft(BENCHMARKS["aircraft"], file.parent, *match.groups())
    return vegfru.read_list(BENCHMARKS["vegfru"], file)


def _count_files(root: Path, *names: str) -> int:
    return sum((root / name).is_file() for name in names)


def _has_cub_lists(root: Path) -> bool:
    present = [name for name in _CUB_LISTS if (root / name).is_file()]
    # Other data sets have an images.txt or a classes.txt, too.
    return "image_class_labels.txt" in present or (len(present) > 1 and (root / "images").is_dir())


def _is_nabirds(root: Path) -> bool:
    return (root / "hierarchy.txt").is_file() or root.name.lower() == "nabirds"


def _read_cub(benchmark: Benchmark, root: Path) -> Dataset:
    """CUB-200-2011 (Wah and others, 2011) and NABirds (Van Horn and others, 2015)."""
    benchmark.require_files(root, *_CUB_LISTS, "images")
    paths, class_ids, is_train, names = (benchmark.read_mapping(root / name) for name in _CUB_LISTS)
    splits: dict[str, Split] = {"1": "train", "0": "test"}
    checks = ((_CUB_LISTS[1], class_ids, names), (_CUB_LISTS[2], is_train, splits))
    for file, values, valid in checks:
        if unknown := truncate_list([key for key in paths if values.get(key) not in valid]):
            raise benchmark.error(f"{root / file} has no valid entry for photo id {unknown}")
    if benchmark.name == "nabirds":  # the id keeps apart two classes that have one name
        names = {key: f"{key:0>4}.{name}" for key, name in names.items()}
    labels = {key: normalise_label(name) for key, name in names.items()}
    listed = [
        Sample(f"images/{path}", labels[class_ids[key]], splits[is_train[key]])
        for key, path in paths.items()
    ]
    return benchmark.dataset(root, listed, ["images"])


def _read_cars(benchmark: Benchmark, root: Path) -> Dataset:
    """Stanford Cars (Krause, Stark, Deng and Fei-Fei, 2013)."""
    test = f"devkit/{_CARS_TEST}" if (root / "devkit" / _CARS_TEST).is_file() else _CARS_TEST
    benchmark.require_files(root, _CARS_NAMES, _CARS_TRAIN, test, "cars_train")
    require("research", f"Reading {benchmark.title}", "scipy")
    from scipy.io import loadmat

    with benchmark.parsing(root / _CARS_NAMES):
        names = dict(enumerate(loadmat(root / _CARS_NAMES)["class_names"].ravel(), start=1))
        labels = {number: normalise_label(name.item()) for number, name in names.items()}
    lists: dict[Split, str] = {"train": _CARS_TRAIN, "test": test}
    listed: list[Sample] = []
    for split, file in lists.items():
        with benchmark.parsing(root / file):
            listed += (
                Sample(f"cars_{split}/{row['fname'].item()}", labels[row["class"].item()], split)
                for row in loadmat(root / file)["annotations"].ravel()
            )
    return benchmark.dataset(root, listed, ["cars_train", "cars_test"])


def _read_aircraft(
    benchmark: Benchmark, root: Path, level: str = "variant", training: str = "train"
) -> Dataset:
    """FGVC-Aircraft (Maji, Rahtu, Kannala, Blaschko and Vedaldi, 2013)."""
    parts: dict[Split, str] = {"train": training, "val": "val", "test": "test"}
    if training == "trainval":
        del parts["val"]
    lists = {split: f"images_{level}_{part}.txt" for split, part in parts.items()}
    benchmark.require_files(root, *lists.values(), "images")
    listed = [
        Sample(f"images/{key}.jpg", normalise_label(name), split)
        for split, file in lists.items()
        for key, name in benchmark.read_mapping(root / file).items()
    ]
    named = len({sample.label for sample in listed})
    whole = benchmark if level == "variant" else replace(benchmark, classes=named)
    note = "The photos are used whole, with the 20 px copyright banner at their foot."
    return whole.dataset(root, listed, ["images"], note)


def _read_caltech(benchmark: Benchmark, root: Path) -> Dataset:
    """Caltech101 (Fei-Fei, Fergus and Perona, 2004)."""
    folders = subfolders(root)
    order = []  # by each photo's relative rank within its class, so that the split is stratified
    for folder in set(folders) - {_CLUTTER}:
        paths = sorted((f"{folder}/{name}" for name in walk(root / folder)), key=_hash)
        order += [(i / len(paths), _hash(path), path, folder) for i, path in enumerate(paths)]
    if not order:
        raise benchmark.error(f"{root} holds no class folders with photos")
    half, quarter = len(order) // 2, len(order) // 4
    samples = tuple(
        Sample(path, normalise_label(folder), SPLITS[bisect([half, half + quarter], i)])
        for i, (_, _, path, folder) in enumerate(sorted(order))
    )
    notes = ["Caltech101 has no official split: this is a fixed one of 50%, 25% and 25%."]
    if _CLUTTER in folders:
        notes.append(f"Left out {_CLUTTER}, which is clutter and not a class.")
    partial = benchmark.partial_note(samples)
    return Dataset(benchmark.name, root, samples, (*partial, *notes), partial=partial)


def _hash(path: str) -> bytes:
    return sha256(path.encode(errors="surrogatepass")).digest()


def _read_isic(isic: Benchmark, root: Path) -> Dataset:
    """ISIC 2018 task 3, whose training set is HAM10000 (Tschandl, Rosendahl and Kittler, 2018)."""
    listed: list[Sample] = []
    notes = ["Most photos show one class, NV: go by the balanced score."]
    folders = []
    for split, part in zip(SPLITS, ("Training", "Validation", "Test"), strict=True):
        folder, truth = f"{_ISIC}{part}_Input", f"{_ISIC}{part}_GroundTruth"
        table = f"{truth}/{truth}.csv" if (root / truth).is_dir() else f"{truth}.csv"
        if split == "train":
            isic.require_files(root, table, folder)
        elif not (root / table).is_file():
            notes.append(f"No {part.lower()} split: {table} is absent. It is at {isic.source}.")
            continue
        labels = _diagnoses(isic, root / table)
        lesions = _lesions(isic, root, labels) if split == "train" else {}
        folders.append(folder)
        listed += (
            Sample(f"{folder}/{image}.jpg", label, split, lesions.get(image))
            for image, label in labels.items()
        )
    return isic.dataset(root, listed, folders, *notes)


def _diagnoses(isic: Benchmark, file: Path) -> dict[str, str]:
    """Each image's label, from a one-hot table."""
    labels = {}
    for line, (image, *cells) in isic.read_columns(file, "image", *_DIAGNOSES):
        one_hot = [cell.removesuffix(".0") for cell in cells]
        if image in labels or sorted(one_hot) != ["0"] * (len(one_hot) - 1) + ["1"]:
            raise isic.error(f"{file}, line {line}: expected a new image and exactly one diagnosis")
        labels[image] = _DIAGNOSES[one_hot.index("1")]
    return labels


def _lesions(isic: Benchmark, root: Path, images: dict[str, str]) -> dict[str, str]:
    """Each image's lesion, which is its group: one lesion must not be in both train and val."""
    file, column = root / f"{_ISIC}Training_LesionGroupings.csv", "image"
    if not file.is_file() and (metadata := sorted(root.glob("HAM10000_metadata*.csv"))):
        file, column = metadata[0], "image_id"
    isic.require_files(root, file.name)
    rows = isic.read_columns(file, column, "lesion_id")
    lesions = {image: lesion for _, (image, lesion) in rows}
    if unknown := [image for image in images if image not in lesions]:
        raise isic.error(f"{file} names no lesion for {truncate_list(unknown)}")
    return lesions


def _is_waterbirds(root: Path) -> bool:
    if (root / "metadata.csv").is_file():
        with (root / "metadata.csv").open("rb") as lines:
            if b"place_filename" in lines.readline():
                return True
    return root.name == _WATERBIRDS


def _read_waterbirds(benchmark: Benchmark, root: Path) -> Dataset:
    """Waterbirds (Sagawa, Koh, Hashimoto and Liang, 2020), by species."""
    file, listed, folders = root / "metadata.csv", [], set()
    benchmark.require_files(root, file.name)
    for line, (path, code) in benchmark.read_columns(file, "img_filename", "split"):
        folder, slash, _ = path.partition("/")
        if code not in ("0", "1", "2") or not (folder.strip(".") and slash):
            expected = "SPECIES/FILE and a split of 0, 1 or 2"
            raise benchmark.error(f"{file}, line {line}: expected {expected}")
        folders.add(folder)
        listed.append(Sample(path, normalise_label(folder), SPLITS[int(code)]))
    note = "The classes are CUB's species, not land and water birds."
    return benchmark.dataset(root, listed, folders, note)


_ROWS = (
    Benchmark(
        name="cub",
        title="CUB-200-2011",
        source="data.caltech.edu/records/65de6-vp158",
        classes=200,
        photos=11_788,
        roots=("CUB_200_2011",),
        recognise=lambda root: _has_cub_lists(root) and not _is_nabirds(root),
        read=_read_cub,
    ),
    Benchmark(
        name="cars",
        title="Stanford Cars",
        source="one of the copies named at github.com/pytorch/vision/issues/7545",
        classes=196,
        photos=16_185,
        roots=("stanford_cars",),
        recognise=lambda root: _count_files(root, *_CARS_FILES) > 0,
        read=_read_cars,
    ),
    Benchmark(
        name="aircraft",
        title="FGVC-Aircraft",
        source="robots.ox.ac.uk/~vgg/data/fgvc-aircraft",
        classes=100,
        photos=10_000,
        roots=("data", "fgvc-aircraft-2013b/data"),
        recognise=lambda root: any(root.glob("images_variant_*.txt")),
        read=_read_aircraft,
    ),
    Benchmark(
        name="nabirds",
        title="NABirds",
        source="dl.allaboutbirds.org/nabirds",
        classes=555,
        photos=48_562,
        roots=("nabirds",),
        recognise=lambda root: _has_cub_lists(root) and _is_nabirds(root),
        read=_read_cub,
    ),
    Benchmark(
        name="caltech101",
        title="Caltech101",
        source="data.caltech.edu/records/mzrjq-6wc02",
        classes=101,
        photos=8_677,
        roots=(_CALTECH, f"caltech-101/{_CALTECH}", f"caltech101/{_CALTECH}"),
        recognise=lambda root: root.name == _CALTECH or (root / _CLUTTER).is_dir(),
        read=_read_caltech,
    ),
    Benchmark(
        name="cifar10",
        title="CIFAR-10",
        source="cs.toronto.edu/~kriz/cifar.html",
        classes=10,
        photos=60_000,
        roots=("cifar-10-batches-py",),
        recognise=lambda root: _count_files(root, "batches.meta", "data_batch_1") > 0,
        read=cifar.read,
    ),
    Benchmark(
        name="cifar100",
        title="CIFAR-100",
        source="cs.toronto.edu/~kriz/cifar.html",
        classes=100,
        photos=60_000,
        roots=("cifar-100-python",),
        recognise=lambda root: _count_files(root, "train", "test", "meta") > 1,
        read=cifar.read,
    ),
    Benchmark(
        name="vegfru",
        title="VegFru",
        source="github.com/ustc-vim/vegfru",
        classes=292,
        roots=("vegfru",),
        recognise=vegfru.recognise,
        read=vegfru.read,
    ),
    Benchmark(
        name="isic2018",
        title="ISIC 2018 task 3",
        source="challenge.isic-archive.com",
        classes=7,
        photos=10_015,
        roots=("isic2018",),
        recognise=lambda root: any(root.glob(f"{_ISIC}*")),
        read=_read_isic,
    ),
    Benchmark(
        name="waterbirds",
        title="Waterbirds",
        source=f"nlp.stanford.edu/data/dro/{_WATERBIRDS}.tar.gz",
        classes=200,
        photos=11_788,
        roots=(_WATERBIRDS,),
        recognise=_is_waterbirds,
        read=_read_waterbirds,
    ),
)
BENCHMARKS = {benchmark.name: benchmark for benchmark in _ROWS}
