"""A run's photos: read, split, fingerprinted and checked before any training."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from fieldmark.data.dataset import Sample, Splits
from fieldmark.data.duplicates import join_duplicates
from fieldmark.data.layouts import read_dataset
from fieldmark.data.photo_cache import PhotoCache, report_unreadable
from fieldmark.data.splits import class_names, make_splits
from fieldmark.data.threads import prefetch
from fieldmark.errors import FieldmarkError, truncate_list
from fieldmark.features.survey import survey
from fieldmark.progress import logger
from fieldmark.training.settings import Settings

_UNEVEN = 5  # the largest class's photos over the smallest's


def read_splits(settings: Settings, out: Path) -> tuple[Path, Splits]:
    """The data's root and its splits. Prints what was recognised."""
    data = Path(settings.data)
    if data.is_dir() and out.resolve().is_relative_to(data.resolve()):
        raise FieldmarkError(
            f"The run folder {out} lies inside the data folder {data}, which fieldmark never "
            "writes to. Give --out a folder outside it."
        )
    dataset = read_dataset(
        data, image_column=settings.image_column, label_column=settings.label_column
    )
    if not settings.score_test:
        kept = tuple(sample for sample in dataset.samples if sample.split != "test")
        dataset = replace(dataset, samples=kept)
    # Too many classes are refused before the photos are opened.
    class_names(dataset, (sample for sample in dataset.samples if sample.split == "train"))
    dataset = join_duplicates(dataset, survey(dataset.root, [s.path for s in dataset.samples]))
    splits = make_splits(
        dataset,
        seed=settings.seed,
        shots=settings.shots,
        rate=settings.rate,
        val_fraction=settings.val_fraction,
    )
    logger.info(
        f"Data: {dataset.layout}, {len(splits.classes):,} classes; {len(splits.train):,} training, "
        f"{len(splits.val):,} validation and {len(splits.test):,} test photos."
    )
    for note in (*dataset.notes, *splits.notes):
        logger.warning(f"Note: {note}")
    if settings.balance == "auto" and is_balanced(settings, splits):
        logger.warning(
            "Note: the classes differ much in size, so each counts alike in training and in "
            "choosing. For the best plain top-1 instead, add --set balance=off."
        )
    return dataset.root, splits


def is_balanced(settings: Settings, splits: Splits) -> bool:
    """Whether every class is to count alike. Adding the validation photos changes nothing."""
    counts = Counter(sample.label for sample in (*splits.train, *splits.val)).values()
    is_uneven = max(counts) >= _UNEVEN * min(counts)
    return is_uneven if settings.balance == "auto" else settings.balance == "on"


def digest_of_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return "unreadable"  # decoding says why


def digest_of_photos(root: Path, splits: Splits) -> str:
    """Changes with any photo, label or split, but not with the folder's place."""
    digest = hashlib.sha256()
    for samples in by_split(splits).values():
        contents = prefetch(digest_of_file, (root / sample.path for sample in samples), depth=8)
        for sample, content in zip(samples, contents, strict=True):
            digest.update(ascii((astuple(sample), content)).encode())
        digest.update(b"\n")
    return digest.hexdigest()


def readable(splits: Splits, store: PhotoCache, skip: bool) -> tuple[Splits, dict[str, str]]:
    """The splits without the photos that cannot be decoded, if `skip` allows that; and those."""
    bad = store.unreadable([sample.path for sample in (*splits.train, *splits.val)], keep=True)
    bad |= store.unreadable([sample.path for sample in splits.test], keep=False)
    report_unreadable([f"{store.root / path}: {reason}" for path, reason in bad.items()], skip)
    kept: dict[str, Any] = {
        name: tuple(sample for sample in samples if sample.path not in bad)
        for name, samples in by_split(splits).items()
    }
    if emptied := sorted(set(splits.classes) - {sample.label for sample in kept["train"]}):
        raise FieldmarkError(
            f"No readable training photo is left for {truncate_list(emptied)}. Replace or remove "
            "those that cannot be read."
        )
    return replace(splits, **kept), bad


def by_split(splits: Splits) -> dict[str, Sequence[Sample]]:
    return {"train": splits.train, "val": splits.val, "test": splits.test}


def split_record(root: Path, splits: Splits, skipped: Mapping[str, str]) -> dict[str, Any]:
    """The content of split.json."""
    return {
        "root": str(root),
        **{
            name: [{"path": sample.path, "label": sample.label} for sample in samples]
            for name, samples in by_split(splits).items()
        },
        "skipped": [{"path": path, "reason": reason} for path, reason in skipped.items()],
    }
