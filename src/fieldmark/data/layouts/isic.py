"""ISIC 2018 task 3, whose training set is HAM10000 (Tschandl, Rosendahl and Kittler, 2018)."""

from pathlib import Path

from fieldmark.data.dataset import Dataset, Sample, Split
from fieldmark.data.layouts.benchmark import Benchmark
from fieldmark.errors import truncate_list

_STEM = "ISIC2018_Task3_"
_PARTS: dict[Split, str] = {"train": "Training", "val": "Validation", "test": "Test"}
_DIAGNOSES = ("MEL", "NV", "BCC", "AKIEC", "BKL", "DF", "VASC")
_LESIONS = f"{_STEM}Training_LesionGroupings.csv"


def _read(root: Path) -> Dataset:
    listed: list[Sample] = []
    notes = ["Most photos show one class, NV: go by the balanced score."]
    folders = []
    for split, part in _PARTS.items():
        folder, truth = f"{_STEM}{part}_Input", f"{_STEM}{part}_GroundTruth"
        table = f"{truth}/{truth}.csv" if (root / truth).is_dir() else f"{truth}.csv"
        if split == "train":
            ISIC.require_files(root, table, folder)
        elif not (root / table).is_file():
            notes.append(f"No {part.lower()} split: {table} is absent. It is at {ISIC.source}.")
            continue
        labels = _diagnoses(root / table)
        lesions = _lesions(root, labels) if split == "train" else {}
        folders.append(folder)
        listed += (
            Sample(f"{folder}/{image}.jpg", label, split, lesions.get(image))
            for image, label in labels.items()
        )
    return ISIC.dataset(root, listed, folders, *notes)


def _diagnoses(file: Path) -> dict[str, str]:
    """Each image's label, from a one-hot table."""
    labels = {}
    for line, (image, *cells) in ISIC.read_columns(file, "image", *_DIAGNOSES):
        one_hot = [cell.removesuffix(".0") for cell in cells]
        if image in labels or sorted(one_hot) != ["0"] * (len(one_hot) - 1) + ["1"]:
            raise ISIC.error(f"{file}, line {line}: expected a new image and exactly one diagnosis")
        labels[image] = _DIAGNOSES[one_hot.index("1")]
    return labels


def _lesions(root: Path, images: dict[str, str]) -> dict[str, str]:
    """Each image's lesion, which is its group: one lesion must not be in both train and val."""
    file, column = root / _LESIONS, "image"
    if not file.is_file() and (metadata := sorted(root.glob("HAM10000_metadata*.csv"))):
        file, column = metadata[0], "image_id"
    ISIC.require_files(root, file.name)
    rows = ISIC.read_columns(file, column, "lesion_id")
    lesions = {image: lesion for _, (image, lesion) in rows}
    if unknown := [image for image in images if image not in lesions]:
        raise ISIC.error(f"{file} names no lesion for {truncate_list(unknown)}")
    return lesions


ISIC = Benchmark(
    name="isic2018",
    title="ISIC 2018 task 3",
    source="challenge.isic-archive.com",
    classes=7,
    photos=10_015,
    roots=("isic2018",),
    recognise=lambda root: any(root.glob(f"{_STEM}*")),
    read=_read,
)
