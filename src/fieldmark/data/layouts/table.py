"""A table with a row for each photo."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from fieldmark.data.dataset import Dataset, Sample
from fieldmark.data.files import listing
from fieldmark.data.layouts.columns import column_notes, find_columns, header_score
from fieldmark.data.layouts.paths import PathResolver, rebase
from fieldmark.data.layouts.text import NumberedRow, check_text, read_csv
from fieldmark.data.layouts.workbook import ErrorCell, read_workbook
from fieldmark.data.names import left_out_note, normalise_label, split_named
from fieldmark.errors import FieldmarkError, truncate_list

_MAX_HEADER_ROW = 50


class Fault(NamedTuple):
    """One way in which a row can be unusable."""

    cause: str
    remedy: str
    kind: str = "bad-row"  # the kind of finding under which `check` reports it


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


class _Annotation(NamedTuple):
    """What one row says, before its path and split are looked up."""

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
    header, columns, rows, notes = _open(file, chosen)
    faults: _Faults = defaultdict(list)
    annotations = list(_annotations(rows, columns, len(header), faults))
    notes += [
        f"The {role} column is empty. If it holds formulas, save the file in a spreadsheet program."
        for role in ("split", "group")
        if role in columns and not any(getattr(row, role) for row in annotations)
    ]
    notes += column_notes(header, columns)
    samples = _samples(file.parent, annotations, faults, notes)
    dataset = Dataset("table", file.parent, samples, tuple(notes))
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
) -> tuple[list[str], dict[str, int], Iterable[NumberedRow], list[str]]:
    """Return the header, each role's column, the rows below the header, and notes.

    Of a workbook's sheets, or of a text file's possible delimiters, the best header decides.
    """
    sheets = {}
    if file.suffix.lower() in (".xlsx", ".xlsm"):
        sheets = read_workbook(file)
        heads = {name: first_rows(sheet.rows.items()) for name, sheet in sheets.items()}
    elif file.suffix.lower() in (".csv", ".tsv", ".txt", ".tab"):
        check_text(file)
        heads = {delimiter: first_rows(read_csv(file, delimiter)) for delimiter in ",;\t"}
    else:
        raise FieldmarkError(
            f"{file} is not a CSV, TSV or xlsx table. Save a table in one of those formats, "
            "unpack an archive, or give the folder that holds the class folders."
        )
    candidates = [(key, *row) for key, head in heads.items() for row in head]
    if not candidates:
        raise FieldmarkError(
            f"{file} has no readable rows. It needs a header (image,label) and a row for each "
            "photo, with quotes that match."
        )
    key, line, header = max(candidates, key=lambda candidate: header_score(candidate[2], chosen))
    columns = find_columns(file, (line, header), chosen)
    if sheets:
        sheets[key].fill_merged(file, line, columns.values())
    rows = sheets[key].rows.items() if sheets else read_csv(file, key)
    unread = [f"'{name}'" for name in sheets if name != key and sheets[name].rows]
    notes = [f"Read the sheet '{key}', not {truncate_list(unread)}."] if unread else []
    return header, columns, (row for row in rows if row[0] > line), notes


def first_rows(rows: Iterable[NumberedRow]) -> Iterator[NumberedRow]:
    # A wrong delimiter can break the quoting. Under the right one, the full read reports that.
    with suppress(FieldmarkError):
        yield from islice(rows, _MAX_HEADER_ROW)


def _annotations(
    rows: Iterable[NumberedRow], columns: dict[str, int], width: int, faults: _Faults
) -> Iterator[_Annotation]:
    """Yield the rows whose cells are complete, and add the others to `faults`."""
    # A role without a column reads the last cell of the padding, which is empty.
    pick = itemgetter(*(columns.get(role, -1) for role in ("image", "label", "split", "group")))
    padding = [""] * width
    normalise = cache(normalise_label)
    for line, cells in rows:
        image, label, split, group = pick(cells + padding)
        if any(cells[width:]):
            faults[_WIDE].append((f"line {line}", ""))
        elif not image:
            faults[_NO_IMAGE].append((f"line {line}", ""))
        elif not normalise(label):
            faults[_NO_LABEL].append((f"line {line} ({image})", image))
        elif isinstance(split, ErrorCell) or isinstance(group, ErrorCell):
            faults[_ERROR].append((f"line {line} ({image})", image))
        else:
            path = image.replace("\\", "/")
            yield _Annotation(line, path, normalise(label), normalise(split), normalise(group))


def _samples(
    root: Path, annotations: list[_Annotation], faults: _Faults, notes: list[str]
) -> tuple[Sample, ...]:
    """Match the rows with files, one sample for each file. Adds to `faults` and `notes`."""
    resolver = PathResolver(root)
    paths = rebase(resolver, [row.image for row in annotations], notes)
    splits = {name: split_named(name) for name in {row.split for row in annotations}}
    if "" in splits and "train" not in splits.values():  # only the held-out rows are marked
        splits[""] = "train"
        if len(splits) > 1:
            notes.append("Rows with an empty split are training photos.")

    kept: dict[str, tuple[int, Sample]] = {}  # by real path: the file's first line and sample
    repeats = []
    for row, path in zip(annotations, paths, strict=True):
        found, split = resolver.find(path), splits[row.split]
        if split is None:
            faults[_SPLIT].append((f"line {row.line} ('{row.split}')", path))
        if len(found) != 1:
            where = f"line {row.line} ({' or '.join(found) or path})"
            faults[_SEVERAL if found else _MISSING].append((where, path))
        elif split is not None:
            sample = Sample(found[0], row.label, split, row.group or None)
            line, first = kept.setdefault(resolver.real_path(sample.path), (row.line, sample))
            if line != row.line:
                repeats.append(f"line {row.line}")
                _add_conflicts(first, sample, f"lines {line} and {row.line}", faults)
    notes += left_out_note(repeats, "repeated row", limit=5)
    notes += left_out_note(resolver.unlisted(kept), "photo", "that the table does not list")
    return tuple(sample for _, sample in kept.values())


def _add_conflicts(first: Sample, again: Sample, lines: str, faults: _Faults) -> None:
    for field, fault in _CONFLICT.items():
        one, other = getattr(first, field) or "", getattr(again, field) or ""
        if one != other:
            faults[fault].append((f"{lines} ({first.path}: '{one}', '{other}')", first.path))
