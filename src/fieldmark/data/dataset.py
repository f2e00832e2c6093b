"""The one table of samples that every layout is read into."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fieldmark.data.boxes import Box, PhotoRef, with_box

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
CHOSEN, RANDOM = "chosen", "random"  # the values of a table's column `sampling`


@dataclass(frozen=True, slots=True)
class Sample:
    """A labelled photo, or a labelled box in one."""

    path: str  # relative to Dataset.root with forward slashes, or absolute
    label: str
    split: Split = "train"
    group: str | None = None  # photos of one individual or lesion stay in one split
    box: Box | None = None
    sampling: str = ""  # how it came to be labelled: CHOSEN, RANDOM, or "" if that is unknown

    @property
    def key(self) -> str:
        """What tells it from the data set's other samples: its path, and its box if it has one."""
        return with_box(self.path, self.box)

    def source(self, root: Path) -> PhotoRef:
        """What `decode` and an `Encoder` take."""
        return PhotoRef(root / self.path, self.box)


@dataclass(frozen=True)
class Dataset:
    """What a layout's reader found."""

    layout: str
    root: Path
    samples: tuple[Sample, ...]
    notes: tuple[str, ...] = ()  # what the reader left out or interpreted, for the user's eyes
    empty: tuple[str, ...] = ()  # classes without photos: each one's folder, or else its name
    missing: tuple[str, ...] = ()  # photos that a list names but that are absent
    partial: tuple[str, ...] = ()  # a note, if some of a benchmark's photos are absent
    before_grouping: tuple[Sample, ...] = ()  # the duplicates, with the groups that they had


@dataclass(frozen=True)
class Splits:
    """The photos that a run, or one of its folds, trains, validates and tests on."""

    classes: tuple[str, ...]
    train: tuple[Sample, ...]
    val: tuple[Sample, ...]
    test: tuple[Sample, ...]
    notes: tuple[str, ...] = ()

    def by_name(self) -> dict[str, tuple[Sample, ...]]:
        return {"train": self.train, "val": self.val, "test": self.test}
