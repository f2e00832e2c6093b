"""Opens a CSV, TSV or xlsx file as a table of photos: its header, its columns and its rows."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fieldmark.data.dataset import Split
from fieldmark.data.layouts.column_values import (
    count_true,
    count_values,
    may_hold_out,
    splits_of_values,
)
from fieldmark.data.layouts.columns import (
    ambiguous_column,
    column_notes,
    find_columns,
    header_score,
    missing_column,
    photo_columns,
)
from fieldmark.data.layouts.text import NumberedRow, check_text, read_csv
from fieldmark.data.layouts.workbook import read_workbook
from fieldmark.errors import FieldmarkError, truncate_list

_MAX_HEADER_ROW = 50


@dataclass
class TableFile:
    """A table whose columns are understood, before its rows are matched with files."""

    file: Path
    header: list[str]
    columns: dict[str, int]  # by role
    rows: Callable[[], Iterator[NumberedRow]]  # those below the header
    with_photos: list[int]  # the columns whose cells look like photos' names
    one_hot: list[int] = field(default_factory=list)  # in place of a label column
    split_values: dict[str, Split] = field(default_factory=dict)  # of a column found by its values
    split: Split | None = None  # of all its rows, where each split has a table of its own
    notes: list[str] = field(default_factory=list)


class Annotation(NamedTuple):
    """What one row says, before its path and split are looked up."""

    line: int
    image: str
    label: str | None  # empty for an unlabelled photo, None in a faulty row
    split: str
    group: str


def open_table(file: Path, chosen: dict[str, str | None]) -> TableFile:
    """Of a workbook's sheets, or of a text file's possible delimiters, the best header decides."""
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

    def rows() -> Iterator[NumberedRow]:
        every = sheets[key].rows.items() if sheets else read_csv(file, key)
        return (row for row in every if row[0] > line)

    with_photos = photo_columns(header, [cells for _, cells in first_rows(rows())])
    columns = find_columns(file, (line, header), chosen, with_photos)
    table = TableFile(file, header, columns, rows, with_photos)
    if unread := [f"'{name}'" for name in sheets if name != key and sheets[name].rows]:
        table.notes.append(f"Read the sheet '{key}', not {truncate_list(unread)}.")

    unused = [i for i, name in enumerate(header) if name and i not in columns.values()]
    values = count_values(rows(), unused + ([columns["label"]] if chosen["label"] else []))
    if "split" not in columns:
        _find_split(table, line, {i: values[i] for i in unused if i in values})
    _find_one_hot(table, line, values)
    if sheets:
        sheets[key].fill_merged(file, line, [*columns.values(), *table.one_hot])
    table.notes += column_notes(header, columns, table.one_hot)
    return table


def first_rows(rows: Iterable[NumberedRow]) -> Iterator[NumberedRow]:
    # A wrong delimiter can break the quoting. Under the right one, the full read reports that.
    with suppress(FieldmarkError):
        yield from islice(rows, _MAX_HEADER_ROW)


def _find_split(table: TableFile, line: int, values: dict[int, Counter[str]]) -> None:
    """Take the column that holds the splits under another name, or say that one may."""
    header = table.header
    found = {i: splits for i in values if (splits := splits_of_values(header[i], values[i]))}
    if len(found) > 1:
        error = ambiguous_column(table.file, (line, header), "split", list(found))
        raise FieldmarkError(f"{error} It must hold train, val or test.")
    if found:
        table.columns["split"], table.split_values = found.popitem()
    elif unclear := [repr(header[i]) for i in values if may_hold_out(header[i], values[i])]:
        table.notes.append(
            f"Column {truncate_list(unclear)} may mark held-out photos, but is not read as the "
            "split. To hold them out, add a column 'split' with train, val or test."
        )


def _find_one_hot(table: TableFile, line: int, values: dict[int, Counter[str]]) -> None:
    """Without a label column, take the other columns as the classes if all say yes or no."""
    header, label = table.header, table.columns.get("label")
    free = [
        i for i, n in enumerate(header) if n and (i == label or i not in table.columns.values())
    ]
    true = {i: count for i in free if i in values and (count := count_true(values[i])) is not None}
    flags = [i for i in true if true[i]]
    names = truncate_list([repr(header[i]) for i in flags])
    if label is not None:
        if label in flags and len(flags) > 1 and sum(true.values()) == values[label].total():
            table.notes.append(
                f"'{header[label]}' is one of the one-hot columns {names}, so its classes are only "
                "yes and no. Name no label column to read each of them as a class."
            )
    elif len(flags) > 1 and len(true) == len(free):
        table.one_hot = flags
    else:
        others = truncate_list([repr(header[i]) for i in free if i not in true])
        hint = f" If this is a one-hot table, write only 1 and 0 in {others}, or delete them."
        is_hinted = flags and others
        raise missing_column(table.file, (line, header), "label", hint=hint if is_hinted else "")
