"""What the readers of the benchmarks share: finding a set, and saying what it lacks."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fieldmark.data.dataset import Dataset, Sample
from fieldmark.data.files import walk
from fieldmark.data.layouts.sheets import read_text
from fieldmark.data.names import pluralise
from fieldmark.errors import FieldmarkError, truncate_list

PARTIAL = "This is part of"  # how the note on an incomplete copy begins


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    name: str
    title: str
    source: str  # where to get it
    classes: int
    photos: int = 0  # 0: as many as its lists name
    homes: tuple[str, ...]  # where its archives unpack to
    recognise: Callable[[Path], bool]
    read: Callable[[Path], Dataset]

    @property
    def remedy(self) -> str:
        return f"Get {self.title} from {self.source}, and unpack it again."

    def find(self, folder: Path) -> Path | None:
        """The set's root, if `folder` is that or the place where it was unpacked."""
        roots = (folder / home for home in (".", *self.homes))
        return next((root for root in roots if root.is_dir() and self.recognise(root)), None)

    def need(self, root: Path, *names: str) -> None:
        if absent := [name for name in names if not (root / name).exists()]:
            raise FieldmarkError(
                f"{root} looks like {self.title} but lacks {truncate_list(absent, 8)}. "
                f"{self.remedy}"
            )

    def pairs(self, file: Path) -> dict[str, str]:
        """The lines of a file of `id value`. A value may hold spaces."""
        pairs: dict[str, str] = {}
        for number, line in enumerate(read_text(file, self.remedy).splitlines(), start=1):
            fields = line.strip().split(maxsplit=1)
            if not fields:
                continue
            if len(fields) < 2 or fields[0] in pairs:
                raise FieldmarkError(
                    f"{file}, line {number}: expected a new id and a value. {self.remedy}"
                )
            pairs[fields[0]] = fields[1]
        return pairs

    def gather(
        self, root: Path, listed: Sequence[Sample], folders: Iterable[str], *notes: str
    ) -> Dataset:
        """The listed photos that `folders` hold, with notes on the rest."""
        paths: set[str] = set()
        for sample in listed:
            if sample.path in paths:
                raise FieldmarkError(f"The lists in {root} name {sample.path} twice. {self.remedy}")
            paths.add(sample.path)
        on_disk = {
            f"{folder}/{name}"
            for folder in folders
            if (root / folder).is_dir()
            for name in walk(root / folder)
        }
        samples = tuple(sample for sample in listed if sample.path in on_disk)
        if not samples:
            such_as = f", such as {listed[0].path}" if listed else ""
            raise FieldmarkError(f"{root} holds none of the listed photos{such_as}. {self.remedy}")
        emptied = {sample.label for sample in listed} - {sample.label for sample in samples}
        left_out = [
            f"Left out {pluralise(len(items), noun)} {why}: {truncate_list(sorted(items), 3)}."
            for items, noun, why in (
                (paths - on_disk, "photo", "listed but absent"),
                (on_disk - paths, "photo", "in no list"),
                (emptied, "class", "with no photos"),
            )
            if items
        ]
        return Dataset(
            self.name,
            root,
            samples,
            (*self.shortfall(samples, len(listed)), *left_out, *notes),
            empty=tuple(sorted(emptied)),
            missing=tuple(sorted(paths - on_disk)),
        )

    def shortfall(self, samples: Sequence[Sample], listed: int = 0) -> list[str]:
        """A note, if these are not the whole set."""
        classes, photos = len({sample.label for sample in samples}), max(self.photos, listed)
        if classes >= self.classes and len(samples) >= photos:
            return []
        return [
            f"{PARTIAL} {self.title}: {classes} of {self.classes} classes and {len(samples):,} of "
            f"{photos:,} photos. Scores do not compare with published ones. The whole set is at "
            f"{self.source}."
        ]
