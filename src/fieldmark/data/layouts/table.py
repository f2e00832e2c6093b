"""A table with a row for each photo, or such a table for each split."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from fieldmark.data.dataset import Dataset, Sample, Split
from fieldmark.data.files import listing
from fieldmark.data.layouts.column_values import TRUE
from fieldmark.data.layouts.columns import column_flag
from fieldmark.data.layouts.notes import held_out_notes, multi_label_notes
from fieldmark.data.layouts.paths import PathResolver
from fieldmark.data.layouts.search import WEB_ADDRESS, locate
from fieldmark.data.layouts.table_file import Annotation, TableFile
from fieldmark.data.layouts.workbook import ErrorCell
from fieldmark.data.names import left_out_note, normalise_label, split_in_name, split_named
from fieldmark.errors import FieldmarkError, truncate_list


class Fault(NamedTuple):
    """One way in which a row can be unusable."""

    cause: str
    remedy: str
    kind: str = "bad-row"  # the kind of finding under which `check` reports it


_WIDE = Fault(
    "More cells than the header has", "Put quotes around a cell that holds the separator."
)
_NO_IMAGE = Fault("No image", "Fill it in, or delete the row.")
_MULTI_LABEL = Fault(
    "Several one-hot columns are marked", "A photo can have one label only. Mark one column."
)
_ERROR = Fault(
    "An error such as #N/A for the label, split or group", "Mend the formula, or type a value."
)
_SPLIT = Fault("Unknown split", "Write train, val or test, or remove the column.")
_MISSING = Fault(
    "No such file",
    "Paths are relative to the table, or to --images DIR. Correct them, or delete the rows.",
    "missing-file",
)
_SEVERAL = Fault("Several files match", "Write the file's exact name, with its extension.")
_CONFLICT = {
    field: Fault(f"A photo with two {field}s", "Keep one row for each photo.", kind)
    for field, kind in (("label", "conflict"), ("split", "leak"), ("group", "bad-row"))
}
_Faults = dict[Fault, list[tuple[str, str]]]  # where in the table, and the photo's path if any


class FaultyRows(FieldmarkError):
    """Some rows cannot be used. `dataset` holds the others, for a caller that only reports."""

    dataset: Dataset
    faults: _Faults


def find(folder: Path) -> Path | None:
    """The table whose name makes it the folder's labels, whatever else the folder holds."""
    files = [name for name, is_folder in listing(folder) if not is_folder]
    wanted = ("labels.csv", "labels.tsv", "labels.xlsx")
    return next((folder / name for each in wanted for name in files if name.lower() == each), None)


def read(
    tables: Sequence[TableFile], folder: Path, images: Path | None, notes: Sequence[str]
) -> Dataset:
    """Read the tables in or below `folder`. Their photos lie there too, or else in `images`."""
    matcher = _Matcher(images or folder, [*notes])
    for table in tables:
        name = table.file.relative_to(folder).as_posix()
        matcher.add(
            table, name if len(tables) > 1 else "", "" if images else posixpath.dirname(name)
        )
    dataset = matcher.finish(any(table.split or "split" in table.columns for table in tables))
    source = tables[0].file if len(tables) == 1 else folder
    if matcher.faults:
        found = [
            f"{fault.cause}: {truncate_list([where for where, _ in places])}. {fault.remedy}"
            for fault, places in matcher.faults.items()
        ]
        error = FaultyRows(f"{source}: " + "\n".join([*found, *matcher.hints]))
        error.dataset, error.faults = dataset, matcher.faults
        raise error
    if not dataset.samples and (matcher.unlabelled or matcher.unreadable):
        raise FieldmarkError(
            f"{source} has no labelled photo to use. Label at least two classes, and keep their "
            f"photos readable. {' '.join(dataset.notes)}"
        )
    if not dataset.samples:
        raise FieldmarkError(f"{source} has no rows below its header. Add a row for each photo.")
    return dataset


class _Matcher:
    """Matches rows with files, one sample for each file, and keeps what is to be said of them."""

    def __init__(self, root: Path, notes: list[str]) -> None:
        self.resolver, self.notes = PathResolver(root), notes
        self.faults: _Faults = defaultdict(list)
        self.hints: list[str] = []  # what may explain the faults
        self.unlabelled: dict[str, str] = {}  # the rows, by real path if the file is there
        self.unreadable: list[str] = []
        self._kept: dict[str, tuple[str, int, Sample]] = {}  # by real path: table, line and sample
        self._listed: set[str] = set()  # the real paths of the rows that gave no sample
        self._repeats: list[str] = []

    def add(self, table: TableFile, name: str, subfolder: str) -> None:
        """Add a table's rows. `name` tells it from the others, if there are others."""
        rows = list(self._annotations(table, name))
        notes = [
            f"The {role} column is empty. If it holds formulas, save the file in a spreadsheet "
            "program."
            for role in ("split", "group")
            if role in table.columns and not any(getattr(row, role) for row in rows)
        ]
        notes += table.notes
        if subfolder and any(self.resolver.find(posixpath.join(subfolder, r.image)) for r in rows):
            rows = [row._replace(image=posixpath.join(subfolder, row.image)) for row in rows]
        splits = _splits(table, {row.split for row in rows if row.label}, notes)
        is_stated = table.split or len(set(splits.values())) > 1
        paths = locate(self.resolver, table.file, rows, splits if is_stated else {}, notes)
        if paths and not any(map(self.resolver.find, paths)):
            self._explain_absence(table, paths[0])
        self.notes += notes
        rows.reverse()
        paths.reverse()
        while rows:  # popped, so that the rows' memory serves the samples
            row = rows.pop()
            self._add_row(name, row, paths.pop(), splits.get(row.split))

    def finish(self, has_splits: bool) -> Dataset:
        samples = tuple(sample for _, _, sample in self._kept.values())
        unlabelled = [row for path, row in self.unlabelled.items() if path not in self._kept]
        self._listed.update(self._kept)
        self._kept.clear()
        notes = [
            *self.notes,
            *left_out_note(unlabelled, "unlabelled photo"),
            *left_out_note(self.unreadable, "photo", "in folders that cannot be read"),
            *left_out_note(self._repeats, "repeated row", limit=5),
            *left_out_note(
                self.resolver.unlisted(self._listed), "photo", "that the table does not list"
            ),
            *multi_label_notes({sample.label for sample in samples}),
            *([] if has_splits else held_out_notes(samples, "add a column 'split'")),
            *self.hints,
        ]
        return Dataset("table", self.resolver.root, samples, tuple(dict.fromkeys(notes)))

    def _annotations(self, table: TableFile, name: str) -> Iterator[Annotation]:
        """Yield the rows that name a photo. One that is faulty comes without its label."""
        # A role without a column reads the last cell of the padding, which is empty.
        roles = ("image", "label", "split", "group")
        pick = itemgetter(*(table.columns.get(role, -1) for role in roles))
        width = len(table.header)
        padding = [""] * width
        normalise = cache(normalise_label)
        for line, cells in table.rows():
            image, label, split, group = pick(padded := cells + padding)
            fault = None
            if table.one_hot:
                marked = [table.header[i] for i in table.one_hot if padded[i].lower() in TRUE]
                label, fault = "".join(marked), _MULTI_LABEL if len(marked) > 1 else None
            if ErrorCell in (type(label), type(split), type(group)):
                fault = _ERROR
            if any(cells[width:]):
                self.faults[_WIDE].append((_line(name, line), ""))
                fault = _WIDE
            elif not image:
                self.faults[_NO_IMAGE].append((_line(name, line), ""))
            elif fault:
                self.faults[fault].append((f"{_line(name, line)} ({image})", image))
            if image:
                path = image.replace("\\", "/")
                label = None if fault else normalise(label)
                yield Annotation(line, path, label, normalise(split), normalise(group))

    def _add_row(self, name: str, row: Annotation, path: str, split: Split | None) -> None:
        found = self.resolver.find(path)
        real = self.resolver.real_path(found[0]) if found else path
        if row.label and split and len(found) == 1:
            sample = Sample(found[0], row.label, split, row.group or None)
            first_name, line, first = self._kept.setdefault(real, (name, row.line, sample))
            if first is not sample:
                self._repeats.append(again := _line(name, row.line))
                lines = f"{_line(first_name, line)} and {again}"
                self._add_conflicts(
                    first, sample, lines if name else f"lines {line} and {row.line}"
                )
            return
        self._listed.update(map(self.resolver.real_path, found))
        where = _line(name, row.line)
        if row.label == "":
            self.unlabelled[real] = f"{where} ({path})"
        if not row.label:
            return
        if split is None:
            self.faults[_SPLIT].append((f"{where} ('{row.split}')", path))
        if not found and self.resolver.is_unreadable(path):
            self.unreadable.append(path)
        elif len(found) != 1:
            fault = _SEVERAL if found else _MISSING
            self.faults[fault].append((f"{where} ({' or '.join(found) or path})", path))

    def _add_conflicts(self, first: Sample, again: Sample, lines: str) -> None:
        for field, fault in _CONFLICT.items():
            one, other = getattr(first, field) or "", getattr(again, field) or ""
            if one != other:
                where = f"{lines} ({first.path}: '{one}', '{other}')"
                self.faults[fault].append((where, first.path))

    def _explain_absence(self, table: TableFile, example: str) -> None:
        """No row has a file, so the cause lies with the whole table."""
        column, flag = table.columns["image"], column_flag("image")
        if WEB_ADDRESS.match(example):
            raise FieldmarkError(
                f"{table.file}: the column '{table.header[column]}' holds web addresses, such as "
                f"{example}. Download the photos, and give their folder with --images DIR. If "
                f"they are named after another column, name that with {flag}."
            )
        hint = (
            f"No photo of {table.file.name} is in or below {self.resolver.root}. Give their "
            "folder with --images DIR."
        )
        if others := [repr(table.header[i]) for i in table.with_photos if i != column]:
            hint += f" If the column {' or '.join(others)} names them, give {flag}."
        self.hints.append(hint)


def _splits(table: TableFile, cells: set[str], notes: list[str]) -> dict[str, Split | None]:
    """The split that each cell of the split column stands for; None if it names none."""
    known = {normalise_label(cell): split for cell, split in table.split_values.items()}
    splits = {cell: known.get(cell) or split_in_name(cell) for cell in sorted(cells)}
    if renamed := [f"'{c}' as {split}" for c, split in splits.items() if split != split_named(c)]:
        notes.append(f"Read the split {truncate_list(renamed)}.")
    if "" in splits and splits[""] is None:
        if table.split:
            splits[""] = table.split
        elif "train" not in splits.values():  # only the held-out rows are marked
            splits[""] = "train"
            if len(splits) > 1:
                notes.append("Rows with an empty split are training photos.")
    return splits


def _line(table: str, number: int) -> str:
    return f"{table} line {number}".lstrip()
