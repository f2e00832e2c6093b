"""A table with a row for each photo."""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from fieldmark.data.dataset import Dataset, Sample, Split
from fieldmark.data.files import listing
from fieldmark.data.layouts.columns import Columns, identify, likeness
from fieldmark.data.layouts.locate import Locator, rebase
from fieldmark.data.layouts.merges import Merge, fill_merged
from fieldmark.data.layouts.sheets import ErrorCell, Row, check_text, text_rows, workbook_rows
from fieldmark.data.names import normalise_label, pluralise, split_named
from fieldmark.errors import FieldmarkError, truncate_list

_HEADER_WITHIN = 50  # rows


class Fault(NamedTuple):
    cause: str
    remedy: str
    kind: str = "bad-row"  # of the finding that `check` makes of it


_WIDE = Fault(
    "More cells than the header has", "Put quotes around a cell that holds the separator."
)
_NO_IMAGE = Fault("No image", "Fill it in, or delete the row.")
_NO_LABEL = Fault("No label", "Fill it in, or delete the row.")
_ERROR = Fault("An error such as #N/A for the split or group", "Mend the formula, or type a value.")
_SPLIT = Fault("Unknown split", "Write train, val or test, or remove the column.")
_MISSING = Fault(
    "No such file",
    "Paths are relative to the table. Correct them, or delete the rows.",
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


class _Entry(NamedTuple):
    line: int
    image: str
    label: str
    split: str
    group: str


def find(folder: Path) -> list[Path]:
    """The folder's label tables, the preferred one first."""
    files = [name for name, is_folder in listing(folder) if not is_folder]
    wanted = ("labels.csv", "labels.tsv", "labels.xlsx")
    return [folder / name for table in wanted for name in files if name.lower() == table]


def read(file: Path, image_column: str | None, label_column: str | None) -> Dataset:
    chosen = {"image": image_column, "label": label_column}
    header, rows, merges, notes = _open(file, chosen)
    columns = identify(file, header, chosen)
    if merges:
        rows = list(rows)
        used = (columns.image, columns.label, columns.split, columns.group)
        fill_merged(file, rows, merges, [column for column in used if column is not None])
    faults: _Faults = {}
    entries = list(_entries(rows, columns, faults))
    notes += [
        f"The {role} column is empty. If it holds formulas, save the file in a spreadsheet program."
        for role in ("split", "group")
        if getattr(columns, role) is not None and not any(getattr(e, role) for e in entries)
    ]
    samples, more_notes = _samples(file.parent, entries, faults)
    dataset = Dataset("table", file.parent, samples, (*notes, *columns.notes(), *more_notes))
    if faults:
        found = [
            f"{fault.cause}: {truncate_list([where for where, _ in places])}. {fault.remedy}"
            for fault, places in faults.items()
        ]
        error = FaultyRows(f"{file}: " + "\n".join(found))
        error.dataset, error.faults = dataset, faults
        raise error
    if not samples:
        raise FieldmarkError(f"{file} has no rows below its header. Add a row for each photo.")
    return dataset


def _open(
    file: Path, chosen: dict[str, str | None]
) -> tuple[Row, Iterable[Row], list[Merge], list[str]]:
    """The header and what is below it, from the sheet or separator that shows a header best."""
    suffix = file.suffix.lower()
    if suffix in (".xlsx", ".xlsm"):
        sheets, merges = workbook_rows(file)
        heads = {name: rows[:_HEADER_WITHIN] for name, rows in sheets.items()}
    elif suffix in (".csv", ".tsv", ".txt", ".tab"):
        check_text(file)
        sheets, merges = {}, {}
        heads = {mark: _head(text_rows(file, mark)) for mark in ",;\t"}
    else:
        raise FieldmarkError(
            f"{file} is not a CSV, TSV or xlsx table. Save a table in one of those formats, "
            "unpack an archive, or give the folder that holds the class folders."
        )

    candidates = [(key, row) for key, rows in heads.items() for row in rows]
    if not candidates:
        raise FieldmarkError(
            f"{file} has no readable rows. It needs a header (image,label) and a row for each "
            "photo, with quotes that match."
        )
    key, header = max(candidates, key=lambda candidate: likeness(candidate[1][1], chosen))
    rows = sheets[key] if sheets else text_rows(file, key)
    unread = [f"'{name}'" for name in sheets if name != key and sheets[name]]
    notes = [f"Read the sheet '{key}', not {truncate_list(unread)}."] if unread else []
    below = [merge for merge in merges.get(key, ()) if merge.top > header[0]]
    return header, (row for row in rows if row[0] > header[0]), below, notes


def _head(rows: Iterator[Row]) -> list[Row]:
    head = []
    try:
        for row in islice(rows, _HEADER_WITHIN):
            head.append(row)
    except FieldmarkError:
        pass  # a wrong separator breaks quoting; under the right one, the full read reports it
    return head


def _entries(rows: Iterable[Row], columns: Columns, faults: _Faults) -> Iterator[_Entry]:
    width = len(columns.header)
    wanted = (columns.image, columns.label, columns.split, columns.group)
    pick = itemgetter(*(-1 if i is None else i for i in wanted))  # the padding, for no column
    padding = [""] * width
    tidied = cache(normalise_label)
    for line, cells in rows:
        image, label, split, group = pick(cells + padding)
        if any(cells[width:]):
            faults.setdefault(_WIDE, []).append((f"line {line}", ""))
        elif not image:
            faults.setdefault(_NO_IMAGE, []).append((f"line {line}", ""))
        elif not tidied(label):
            faults.setdefault(_NO_LABEL, []).append((f"line {line} ({image})", image))
        elif isinstance(split, ErrorCell) or isinstance(group, ErrorCell):
            faults.setdefault(_ERROR, []).append((f"line {line} ({image})", image))
        else:
            path = image.replace("\\", "/")
            yield _Entry(line, path, tidied(label), tidied(split), tidied(group))


def _samples(
    root: Path, entries: list[_Entry], faults: _Faults
) -> tuple[tuple[Sample, ...], list[str]]:
    locator = Locator(root)
    paths, notes = rebase(locator, [entry.image for entry in entries])
    splits: dict[str, Split | None] = {
        name: split_named(name) for name in {e.split for e in entries}
    }
    if "" in splits and "train" not in splits.values():  # only the held-out rows are marked
        splits[""] = "train"
        if len(splits) > 1:
            notes.append("Rows with an empty split are training photos.")

    kept: dict[str, tuple[int, Sample]] = {}
    repeats = []
    for entry, path in zip(entries, paths, strict=True):
        found, split = locator.find(path), splits[entry.split]
        if split is None:
            faults.setdefault(_SPLIT, []).append((f"line {entry.line} ('{entry.split}')", path))
        if len(found) != 1:
            where = f"line {entry.line} ({' or '.join(found) or path})"
            faults.setdefault(_SEVERAL if found else _MISSING, []).append((where, path))
        elif split is not None:
            sample = Sample(found[0], entry.label, split, entry.group or None)
            line, first = kept.setdefault(locator.identity(sample.path), (entry.line, sample))
            if line != entry.line:
                repeats.append(f"line {entry.line}")
                _compare(first, sample, f"lines {line} and {entry.line}", faults)

    if repeats:
        notes.append(
            f"Left out {pluralise(len(repeats), 'repeated row')}: {truncate_list(repeats)}."
        )
    if unlisted := locator.unlisted(kept):
        notes.append(
            f"Left out {pluralise(len(unlisted), 'photo')} that the table does not list: "
            f"{truncate_list(unlisted, 3)}."
        )
    return tuple(sample for _, sample in kept.values()), notes


def _compare(first: Sample, again: Sample, lines: str, faults: _Faults) -> None:
    for field, fault in _CONFLICT.items():
        one, other = getattr(first, field) or "", getattr(again, field) or ""
        if one != other:
            where = f"{lines} ({first.path}: '{one}', '{other}')"
            faults.setdefault(fault, []).append((where, first.path))
