"""CUB-200-2011 in its official layout (Wah, Branson, Welinder, Perona and Belongie, 2011)."""

from pathlib import Path
from typing import TypeVar

from fieldmark.data.dataset import Dataset, Sample, Split
from fieldmark.data.files import walk
from fieldmark.data.layouts.sheets import read_text
from fieldmark.data.names import counted, tidy
from fieldmark.errors import FieldmarkError, some

T = TypeVar("T")

_LISTS = ("images.txt", "image_class_labels.txt", "train_test_split.txt", "classes.txt")
_SPLITS: dict[str, Split] = {"1": "train", "0": "test"}
_CLASSES, _PHOTOS = 200, 11_788
_REMEDY = "Unpack CUB_200_2011.tgz again."


def read(folder: Path) -> Dataset | None:
    for root in (folder, folder / "CUB_200_2011"):
        present = [name for name in _LISTS if (root / name).is_file()]
        # Other data sets have an images.txt or a classes.txt, too.
        if "image_class_labels.txt" in present or (len(present) > 1 and (root / "images").is_dir()):
            return _read(root)
    return None


def _read(root: Path) -> Dataset:
    if absent := [name for name in (*_LISTS, "images") if not (root / name).exists()]:
        raise FieldmarkError(f"{root} looks like CUB-200-2011 but lacks {some(absent)}. {_REMEDY}")
    paths, class_ids, flags, names = (_pairs(root / name) for name in _LISTS)
    labels = _join(root / "image_class_labels.txt", paths, class_ids, names)
    splits = _join(root / "train_test_split.txt", paths, flags, _SPLITS)

    on_disk = set(walk(root / "images"))
    samples = tuple(
        Sample(f"images/{path}", tidy(labels[key]), splits[key])
        for key, path in paths.items()
        if path in on_disk
    )
    if not samples:
        raise FieldmarkError(f"{root / 'images'} holds none of the listed photos. {_REMEDY}")

    notes = []
    classes = {sample.label for sample in samples}
    if len(classes) < _CLASSES or len(samples) < _PHOTOS:
        notes.append(
            f"This is part of CUB-200-2011: {len(classes)} of {_CLASSES} classes and "
            f"{len(samples):,} of {_PHOTOS:,} photos. Scores do not compare with published ones."
        )
    listed = set(paths.values())
    for items, noun, why in (
        (listed - on_disk, "photo", "listed in images.txt but absent"),
        (on_disk - listed, "photo", "not listed in images.txt"),
        (set(map(tidy, names.values())) - classes, "class", "with no photos"),
    ):
        if items:
            notes.append(f"Left out {counted(len(items), noun)} {why}: {some(sorted(items), 3)}.")
    return Dataset("cub", root, samples, tuple(notes))


def _pairs(file: Path) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for number, line in enumerate(read_text(file, _REMEDY).splitlines(), start=1):
        fields = line.strip().split(maxsplit=1)
        if not fields:
            continue
        if len(fields) < 2 or fields[0] in pairs:
            raise FieldmarkError(f"{file}, line {number}: expected a new id and a value. {_REMEDY}")
        pairs[fields[0]] = fields[1]
    return pairs


def _join(
    file: Path, paths: dict[str, str], codes: dict[str, str], meanings: dict[str, T]
) -> dict[str, T]:
    """What each photo's code means."""
    if unknown := [key for key in paths if codes.get(key) not in meanings]:
        raise FieldmarkError(f"{file} has no valid entry for photo id {some(unknown)}. {_REMEDY}")
    return {key: meanings[codes[key]] for key in paths}
