"""What the benchmarks' readers share: finding a data set, parsing its lists, naming its gaps."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fieldmark.data.dataset import Dataset, Sample
from fieldmark.data.files import walk
from fieldmark.data.layouts.text import NumberedRow, check_text, read_csv, read_lines
from fieldmark.data.names import left_out_note
from fieldmark.errors import FieldmarkError, truncate_list


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """A public data set: how to recognise and read its official layout, and its full size."""

    name: str
    title: str
    source: str  # where to get it
    classes: int
    photos: int = 0  # 0: as many as its lists name
    roots: tuple[str, ...]  # the folders that its archives unpack to
    recognise: Callable[[Path], bool]
    read: Callable[["Benchmark", Path], Dataset]

    @property
    def remedy(self) -> str:
        return f"Get {self.title} from {self.source}, and unpack it again."

    def find(self, folder: Path) -> Path | None:
        """The set's root, if `folder` is that or the place where it was unpacked."""
        roots = (folder / root for root in (".", *self.roots))
        return next((root for root in roots if root.is_dir() and self.recognise(root)), None)

    def error(self, cause: str) -> FieldmarkError:
        return FieldmarkError(f"{cause}. {self.remedy}")

    def require_files(self, root: Path, *names: str) -> None:
        if absent := [name for name in names if not (root / name).exists()]:
            raise self.error(f"{root} looks like {self.title} but lacks {truncate_list(absent, 8)}")

    @contextmanager
    def parsing(self, file: Path) -> Iterator[None]:
        """Report any error in the block as damage to a binary file: parsers raise all types."""
        try:
            yield
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise self.error(f"{file} is not a valid file of {self.title} ({cause})") from error

    def read_mapping(self, file: Path) -> dict[str, str]:
        """Read a file of `id value` lines. A value may hold spaces."""
        mapping: dict[str, str] = {}
        for number, line in enumerate(read_lines(file, self.remedy), start=1):
            if fields := line.strip().split(maxsplit=1):
                if len(fields) < 2 or fields[0] in mapping:
                    raise self.error(f"{file}, line {number}: expected a new id and a value")
                mapping[fields[0]] = fields[1]
        return mapping

    def read_columns(self, file: Path, *columns: str) -> Iterator[NumberedRow]:
        """Yield each row of a CSV file with its cells in these columns, which must be filled."""
        check_text(file)
        rows = read_csv(file)
        _, header = next(rows, (1, list[str]()))
        if absent := [column for column in columns if column not in header]:
            raise self.error(f"{file} lacks the column {truncate_list(absent, 8)}")
        indices = [header.index(column) for column in columns]
        for line, cells in rows:
            if len(cells) != len(header) or not all(cells[i] for i in indices):
                raise self.error(f"{file}, line {line}: cells are missing or surplus")
            yield line, [cells[i] for i in indices]

    def dataset(
        self, root: Path, listed: Sequence[Sample], folders: Iterable[str], *notes: str
    ) -> Dataset:
        """The listed photos that `folders` hold, with notes on the rest."""
        paths = Counter(sample.path for sample in listed)
        if repeated := [path for path, count in paths.items() if count > 1]:
            raise self.error(f"The lists in {root} name {repeated[0]} twice")
        present = [folder for folder in folders if (root / folder).is_dir()]
        on_disk = {f"{folder}/{name}" for folder in present for name in walk(root / folder)}
        samples = tuple(sample for sample in listed if sample.path in on_disk)
        if not samples:
            such_as = f", such as {listed[0].path}" if listed else ""
            raise self.error(f"{root} holds none of the listed photos{such_as}")
        missing = tuple(sorted(paths.keys() - on_disk))
        empty = tuple(sorted({s.label for s in listed} - {s.label for s in samples}))
        partial = self.partial_note(samples, len(listed))
        notes = (
            *partial,
            *left_out_note(missing, "photo", "listed but absent"),
            *left_out_note(sorted(on_disk - paths.keys()), "photo", "in no list"),
            *left_out_note(empty, "class", "with no photos"),
            *notes,
        )
        return Dataset(
            self.name, root, samples, notes, empty=empty, missing=missing, partial=partial
        )

    def partial_note(self, samples: Sequence[Sample], listed: int = 0) -> tuple[str, ...]:
        """A note, if these are not the whole set."""
        classes, photos = len({sample.label for sample in samples}), max(self.photos, listed)
        if classes >= self.classes and len(samples) >= photos:
            return ()
        return (
            f"This is part of {self.title}: {classes} of {self.classes} classes and "
            f"{len(samples):,} of {photos:,} photos. Scores do not compare with published ones. "
            f"The whole set is at {self.source}.",
        )
