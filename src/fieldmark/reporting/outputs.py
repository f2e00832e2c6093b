"""A run's saved logits, with the photos that they belong to."""

import filecmp
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fieldmark.errors import FieldmarkError
from fieldmark.evaluation.arrays import Array
from fieldmark.runs.files import check_format, user_path
from fieldmark.runs.folder import FORMAT, METRICS, MODEL, OUTPUTS, SPLIT, RunFolder

RunPath = str | PathLike[str]
Scored = Literal["val", "test"]


@dataclass(frozen=True, kw_only=True)
class Outputs:
    folder: Path
    split: Scored
    classes: list[str]
    root: Path
    paths: list[str]  # relative to `root`
    names: list[str]  # of the true classes
    logits: Tensor  # (N, C)
    labels: Tensor  # (N,); C or more for a class that the model lacks
    rows: Tensor  # (N,), places in the saved tensors

    def photo(self, row: int) -> Path:
        return self.root / self.paths[row]

    def take(self, rows: Array | Sequence[int]) -> Self:
        """Only these photos, given by row number or by a mask."""
        chosen = torch.as_tensor(rows)
        chosen = chosen.nonzero()[:, 0] if chosen.dtype == torch.bool else chosen.long()
        numbers = chosen.tolist()
        return replace(
            self,
            paths=[self.paths[row] for row in numbers],
            names=[self.names[row] for row in numbers],
            logits=self.logits[chosen],
            labels=self.labels[chosen],
            rows=self.rows[chosen],
        )


def run_folder(run: RunPath) -> Path:
    """The folder of a finished run, given as that or as its model file."""
    path = user_path(run)
    folder = path.parent if path.name == MODEL else path
    if not (folder / METRICS).is_file():
        raise FieldmarkError(
            f"{folder} is not a finished run: it holds no {METRICS}. Give a folder that "
            "`fieldmark train` has completed."
        )
    return folder


def read_record(folder: Path, name: str) -> dict[str, Any]:
    return RunFolder(folder, {}, overwrite=False).read(name)


def split_photos(folder: Path) -> tuple[Path, dict[str, list[tuple[str, str]]]]:
    """The data's root, and each split's (path, class name) pairs."""
    record = read_record(folder, SPLIT)
    return Path(record["root"]), {
        split: [(photo["path"], photo["label"]) for photo in record[split]]
        for split in ("train", "val", "test")
    }


def photos_by_class(folder: Path, split: str) -> dict[str, list[Path]]:
    root, splits = split_photos(folder)
    photos: dict[str, list[Path]] = {}
    for path, name in splits[split]:
        photos.setdefault(name, []).append(root / path)
    return photos


def saved_tensor(folder: Path, name: str) -> Tensor | None:
    path = folder / OUTPUTS
    try:
        with safe_open(path, "pt") as file:
            check_format(path, int((file.metadata() or {})["format"]), FORMAT)
            return file.get_tensor(name) if name in file.keys() else None  # noqa: SIM118
    except (SafetensorError, OSError, ValueError, KeyError) as error:
        raise FieldmarkError(f"{path} is missing or damaged. Copy the run again.") from error


def read_outputs(run: RunPath, split: Scored | None = None) -> Outputs:
    """A run's outputs on "val" or "test"; by default on its test photos, if it has any."""
    folder = run_folder(run)
    split = split or _shared_split(folder)
    logits, labels = (saved_tensor(folder, f"{split}.{name}") for name in ("logits", "labels"))
    if logits is None or labels is None:
        raise FieldmarkError(
            f"{folder} scored no {split} photos. Train on data that has some, or choose the "
            "other split."
        )
    root, splits = split_photos(folder)
    photos = splits[split]
    if len(photos) != len(labels):
        raise FieldmarkError(f"{folder / OUTPUTS} does not match {SPLIT}. Copy the run again.")
    return Outputs(
        folder=folder,
        split=split,
        classes=read_record(folder, METRICS)["classes"],
        root=root,
        paths=[path for path, _ in photos],
        names=[name for _, name in photos],
        logits=logits,
        labels=labels,
        rows=torch.arange(len(labels)),
    )


def paired_outputs(a: RunPath, b: RunPath, split: Scored | None = None) -> tuple[Outputs, Outputs]:
    """Two runs' outputs on the photos that both scored, in the same order."""
    split = split or _shared_split(run_folder(a), run_folder(b))
    first, second = read_outputs(a, split), read_outputs(b, split)
    by_place = {place: row for row, place in enumerate(_places(second))}
    by_path = {path: row for row, path in enumerate(second.paths)}
    pairs = []
    for row, place in enumerate(_places(first)):
        if place in by_place:
            pairs.append((row, by_place[place]))
        elif (other := by_path.get(first.paths[row])) is not None and _is_copy(
            first.photo(row), second.photo(other)
        ):
            pairs.append((row, other))
    if not pairs:
        raise FieldmarkError(
            f"{first.folder} and {second.folder} have no {split} photo in common. Compare runs "
            "on the same data."
        )
    return first.take([row for row, _ in pairs]), second.take([row for _, row in pairs])


def _shared_split(*folders: Path) -> Scored:
    return "test" if all(read_record(folder, METRICS)["test"] for folder in folders) else "val"


def _places(outputs: Outputs) -> list[str]:
    root = outputs.root.resolve()
    return [os.path.normpath(root / path) for path in outputs.paths]


def _is_copy(one: Path, other: Path) -> bool:
    """Of two photos with one relative path under different roots."""
    try:
        return filecmp.cmp(one, other)
    except OSError:  # the data has moved, or is on another machine: the path is all there is
        return True
