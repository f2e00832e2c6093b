"""A study's photos: read and fingerprinted once, with a test split made where there is none."""

import csv
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from operator import attrgetter
from pathlib import Path

from fieldmark.config.settings import DataConfig
from fieldmark.data.dataset import Dataset, Sample, Splits
from fieldmark.data.digests import digest_of_splits
from fieldmark.data.splits import make_splits
from fieldmark.errors import FieldmarkError
from fieldmark.progress import logger
from fieldmark.runs.files import atomic
from fieldmark.training import photos

TEST_SHARE = 0.2


class Source:
    def __init__(self, settings: DataConfig, out: Path, needs_test: bool) -> None:
        whole = replace(settings, shots=None, rate=None, score_test=needs_test)
        found, splits = photos.read_splits(whole, 0, out)
        self.root, self.digests = found.root, found.digests
        self.samples = sorted((*splits.train, *splits.val, *splits.test), key=attrgetter("path"))
        self.note: str | None = None  # says how its test split was made, if we made it
        if needs_test and not splits.test:
            self._set_test_aside(settings.data)
        self._splits: dict[object, Splits] = {}

    def splits(self, settings: DataConfig) -> Splits:
        """As a run's, but for the seed: their sizes are what matters here."""
        key = settings.shots, settings.rate, settings.val_fraction
        if key not in self._splits:
            self._splits[key] = make_splits(
                Dataset("", self.root, tuple(self.samples)),
                seed=0,
                shots=settings.shots,
                rate=settings.rate,
                val_fraction=settings.val_fraction,
            )
        return self._splits[key]

    @cached_property
    def classes(self) -> set[str]:
        return {sample.label for sample in self.samples if sample.split == "train"}

    @cached_property
    def training_digest(self) -> str:
        # The table that we write holds full paths, and a photo's path decides its split.
        place = str(self.root) if self.note else ""
        return place + digest(self.digests, (s for s in self.samples if s.split != "test"))

    @cached_property
    def test_digest(self) -> str:
        return digest(self.digests, (s for s in self.samples if s.split == "test"))

    def _set_test_aside(self, data: str) -> None:
        held = {sample for sample in self.samples if sample.split == "val"}
        which = "its validation split serves as one"
        if not held:
            everything = Dataset("", self.root, tuple(self.samples))
            held = set(make_splits(everything, seed=0, val_fraction=TEST_SHARE).val)
            which = f"{TEST_SHARE:.0%} of each class is set aside as one, the same for every seed"
        if not held:
            raise FieldmarkError(
                f"{data} has no test split, and no class has a photo to spare for one. Add photos."
            )
        self.samples = [replace(s, split="test" if s in held else "train") for s in self.samples]
        self.note = f"{Path(data).name} has no test split, so {which} ({len(held):,} photos)."
        logger.warning(f"Note: {self.note}")


def digest(digests: Mapping[str, str], samples: Iterable[Sample]) -> str:
    return digest_of_splits([samples, (), ()], digests)


def write_table(path: Path, root: Path, samples: Iterable[Sample]) -> None:
    with (
        atomic(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        writer.writerow(("image", "label", "split", "group"))
        writer.writerows((root / s.path, s.label, s.split, s.group or "") for s in samples)
