"""Opens a CSV, TSV, xlsx, Parquet or JSON Lines file as a table of photos."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import Self

from fieldmark.data.dataset import CHOSEN, RANDOM, Split
from fieldmark.data.files import unpacked_folder
from fieldmark.data.layouts.annotations import (
    ERROR,
    MULTI_LABEL,
    NO_IMAGE,
    WIDE,
    Annotation,
    bad_box,
)
from fieldmark.data.layouts.column_values import (
    TRUE,
    count_true,
    count_values,
    may_hold_out,
    splits_of_values,
)
from fieldmark.data.layouts.columns import (
    RELATIVE_TO,
    SAMPLING,
    ambiguous_column,
    column_flag,
    column_key,
    column_notes,
    find_columns,
    header_score,
    missing_column,
    photo_columns,
)
from fieldmark.data.layouts.formulas import unescape_formula
from fieldmark.data.layouts.records import Unpacker, as_cells, read_json_lines, read_parquet
from fieldmark.data.layouts.stated_boxes import BadBox, BoxColumns, find_box_columns
from fieldmark.data.layouts.text import NumberedRow, check_text, read_csv
from fieldmark.data.layouts.workbook import ErrorCell, Worksheet, read_workbook
from fieldmark.data.names import normalise_label
from fieldmark.errors import FieldmarkError, truncate_list

_MAX_HEADER_ROW = 50
# How the further columns of `predict --csv` begin.
_PREDICTED = (
    *("confidence", "unknown", "candidates", "error"),
    *("runner_up", "captured", "accepted", "fallback"),
)
# The columns that mark fieldmark's own CSV files, whose cells are escaped.
_OWN_TABLES = ({"candidates"}, {RELATIVE_TO}, {"predicted", "confidence", "right"})
_OWN_LABELS = {"image", "label", SAMPLING}  # the same, if that last one holds `_SAMPLINGS`
_SAMPLINGS = {CHOSEN, RANDOM, ""}
_TEXT = (".csv", ".tsv", ".txt", ".tab")
_WORKBOOKS = (".xlsx", ".xlsm")
_RECORDS = {".parquet": read_parquet, ".jsonl": read_json_lines}
SUFFIXES = (*_TEXT, *_WORKBOOKS, *_RECORDS)


@dataclass
class TableFile:
    """A label file that is understood, before its rows are matched with files."""

    file: Path
    header: list[str]
    columns: dict[str, int]  # by role
    rows: Callable[[], Iterator[NumberedRow]]  # those below the header
    with_photos: list[int]  # the columns whose cells look like photos' names
    one_hot: list[int] = field(default_factory=list)  # in place of a label column
    split_values: dict[str, Split] = field(default_factory=dict)  # of a column found by its values
    split: Split | None = None  # of all its rows, where each split has a table of its own
    notes: list[str] = field(default_factory=list)
    box_columns: BoxColumns | None = None
    has_boxes: bool = False
    root: Path | None = None  # where its paths start, if that is not beside the file
    entries: list[Annotation] | None = None  # in place of `rows`, for a file that is no table
    layout: str = "table"
    unit: str = "line"  # what a row's number counts

    @classmethod
    def of(
        cls,
        file: Path,
        layout: str,
        entries: list[Annotation],
        notes: Sequence[str] = (),
        has_boxes: bool = False,
        unit: str = "entry",
    ) -> Self:
        """For a file in another format, whose reader has made the annotations itself."""
        table = cls(file, ["file name"], {"image": 0}, lambda: iter(()), [], notes=[*notes])
        table.layout, table.unit = layout, unit
        table.has_boxes = has_boxes or any(each.box or each.fault for each in entries)
        table.entries = [
            each._replace(
                image=each.image.replace("\\", "/"),
                label=each.label and normalise_label(each.label),
            )
            for each in entries
        ]
        return table

    def without_boxes(self) -> Self:
        """For a file that is no table. Only a box's fault leaves an entry its label."""
        entries = [
            each._replace(box=None, fault=each.fault if each.label is None else None)
            for each in self.entries or ()
        ]
        return replace(self, entries=entries, has_boxes=False)

    @property
    def is_predictions(self) -> bool:
        """Whether `predict --csv` wrote it."""
        return "candidates" in map(column_key, self.header)

    @property
    def is_labelling(self) -> bool:
        """Whether `label` wrote it, so that the files beside it hold no labels."""
        return SAMPLING in self.columns and set(self.header) >= _OWN_LABELS

    def annotations(self, use_relative_to: bool = True) -> Iterator[Annotation]:
        """Yield what each row says. One that is faulty comes without its label."""
        if self.entries is not None:
            yield from (each._replace(label=None) if each.fault else each for each in self.entries)
            return
        # A role without a column reads the last cell of the padding, which is empty.
        roles = ("image", "label", "split", "group", RELATIVE_TO, SAMPLING)
        pick = itemgetter(*(self.columns.get(role, -1) for role in roles))
        width = len(self.header)
        padding = [""] * width
        normalise, folder = cache(normalise_label), cache(self.file.parent.joinpath)
        for line, cells in self.rows():
            image, label, split, group, start, sampling = pick(padded := cells + padding)
            fault = box = None
            if self.one_hot:
                marked = [self.header[i] for i in self.one_hot if padded[i].lower() in TRUE]
                label, fault = "".join(marked), MULTI_LABEL if len(marked) > 1 else None
            if self.box_columns:
                try:
                    box = self.box_columns.read(cells)
                except BadBox as error:
                    fault = bad_box(error)
            if ErrorCell in (type(label), type(split), type(group)):
                fault = ERROR
            if any(cells[width:]):
                fault = WIDE
            elif not image:
                fault = NO_IMAGE
            path = image.replace("\\", "/")
            is_elsewhere = use_relative_to and start and folder(start) != self.root
            if is_elsewhere and os.path.isfile(folder(start) / path):  # noqa: PTH113
                path = (folder(start) / path).absolute().as_posix()
            label = None if fault else normalise(label)
            split, group, sampling = normalise(split), normalise(group), normalise(sampling).lower()
            yield Annotation(line, path, label, split, group, box, fault, sampling)


def open_table(
    file: Path, chosen: dict[str, str | None], needs_labels: bool = True, use_boxes: bool = True
) -> TableFile:
    """Of a workbook's sheets, or of a text file's possible delimiters, the best header decides."""
    sheets, suffix = {}, file.suffix.lower()
    unpacker = Unpacker(unpacked_folder(), file.stem)
    heads: dict[str, Iterable[NumberedRow]]
    if suffix in _WORKBOOKS:
        sheets = read_workbook(file)
        heads = {name: first_rows(sheet.rows.items()) for name, sheet in sheets.items()}
    elif suffix in _TEXT:
        check_text(file)
        heads = {delimiter: first_rows(read_csv(file, delimiter)) for delimiter in ",;\t"}
    elif suffix in _RECORDS:
        header, cells = as_cells(_RECORDS[suffix](file), unpacker)
        sheets = {"": Worksheet({n: row for n, row in enumerate(cells, 1) if any(row)}, [])}
        heads = {"": [(0, header)] if header else []}
    else:
        raise FieldmarkError(
            f"{file} is not a CSV, TSV or xlsx table, nor a Parquet, JSON or YAML file of labels. "
            "Save a table in one of those formats, unpack an archive, or give the folder that "
            "holds the class folders."
        )
    candidates = [(key, *row) for key, head in heads.items() for row in head]
    if not candidates:
        raise FieldmarkError(
            f"{file} has no readable rows. It needs a header (image,label) and a row for each "
            "photo, with quotes that match."
        )
    key, line, header = max(candidates, key=lambda candidate: header_score(candidate[2], chosen))
    below = [cells for each, number, cells in candidates if each == key and number > line]
    is_escaped = not sheets and _is_own(header, below)

    def rows() -> Iterator[NumberedRow]:
        every = sheets[key].rows.items() if sheets else read_csv(file, key)
        if is_escaped:
            every = ((n, list(map(unescape_formula, cells))) for n, cells in every)
        return (row for row in every if row[0] > line)

    header = list(map(unescape_formula, header)) if is_escaped else header
    with_photos = photo_columns(header, [cells for _, cells in first_rows(rows())])
    columns = find_columns(file, (line, header), chosen, with_photos, needs_labels)
    table = TableFile(file, header, columns, rows, with_photos)
    table.unit = "row" if suffix == ".parquet" else "line"
    table.root = unpacker.folder if unpacker.counts else None
    if unread := [f"'{name}'" for name in sheets if name != key and sheets[name].rows]:
        table.notes.append(f"Read the sheet '{key}', not {truncate_list(unread)}.")
    is_id = not chosen["image"] and column_key(header[columns["image"]]) == "id"
    if is_id and with_photos and columns["image"] not in with_photos:
        table.notes.append(
            f"Took the ids for the photos' names, though '{header[with_photos[0]]}' holds such "
            f"names. If the ids only count the rows, give {column_flag('image')}."
        )
    if RELATIVE_TO in header:
        _find_root(table)
    if use_boxes:
        _find_boxes(table)

    if needs_labels:
        used = {*columns.values(), *(table.box_columns.columns if table.box_columns else ())}
        if table.is_predictions:
            used.update(i for i, name in enumerate(header) if name.startswith(_PREDICTED))
        unused = [i for i, name in enumerate(header) if name and i not in used]
        unused += [columns["group"]] if "group" in columns else []  # it may hold train and test
        values = count_values(rows(), unused + ([columns["label"]] if chosen["label"] else []))
        if found := [i for i in unused if i in values and column_key(header[i]) == SAMPLING]:
            _find_sampling(table, found[0], values[found[0]])
        if "split" not in columns:
            _find_split(table, line, {i: values[i] for i in unused if i in values})
        if columns.get("group") == columns.get("split"):
            columns.pop("group", None)
        _find_one_hot(table, line, values)
        named = {role: i for role, i in table.columns.items() if role != RELATIVE_TO}
        table.notes += column_notes(header, named, table.one_hot, used)
    if sheets:
        sheets[key].fill_merged(file, line, [*columns.values(), *table.one_hot])
    return table


def _is_own(header: list[str], rows: list[list[str]]) -> bool:
    if set(header) >= _OWN_LABELS:
        column = header.index(SAMPLING)
        if {cells[column] for cells in rows if column < len(cells)} <= _SAMPLINGS:
            return True
    return any(names <= set(header) for names in _OWN_TABLES)


def _find_root(table: TableFile) -> None:
    """Take the folder that the first rows' paths start in, if their photos are still there."""
    table.columns[RELATIVE_TO] = column = table.header.index(RELATIVE_TO)
    image = table.columns["image"]
    for _, cells in first_rows(table.rows()):
        if max(column, image) < len(cells) and cells[column]:
            folder = table.file.parent / cells[column]
            # A DataFrame may hold names or ids, which are then looked for in the working folder.
            if os.path.exists(folder / cells[image] if table.is_predictions else folder):  # noqa: PTH110
                table.root = folder
                return


def _find_boxes(table: TableFile) -> None:
    table.box_columns = found = find_box_columns(table.header, (c for _, c in table.rows()))
    table.has_boxes = found is not None
    if found and found.is_relative:
        table.notes.append("Read the boxes as fractions of each photo's width and height.")
    if not found and {"xmin", "bbox", "bboxx"} & set(map(column_key, table.header)):
        table.notes.append(
            "The table seems to have boxes, but each photo is used whole. Boxes are read from the "
            "four columns xmin, ymin, xmax and ymax, unless --boxes is off."
        )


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


def _find_sampling(table: TableFile, column: int, cells: Iterable[str]) -> None:
    """Take the column if it holds only our values. Other tables use its name for other things."""
    values = {normalise_label(cell).lower() for cell in cells}
    if not (others := values - _SAMPLINGS):
        table.columns[SAMPLING] = column
    elif CHOSEN in values:
        table.notes.append(
            f"The column '{table.header[column]}' also holds {truncate_list(sorted(others))}, so "
            f"chosen photos will count as a random sample. Write {CHOSEN}, {RANDOM} or nothing."
        )


def _find_one_hot(table: TableFile, line: int, values: dict[int, Counter[str]]) -> None:
    """Without a label column, take the other columns as the classes if all say yes or no."""
    header, label = table.header, table.columns.get("label")
    used = {*table.columns.values(), *(table.box_columns.columns if table.box_columns else ())}
    free = [i for i, name in enumerate(header) if name and (i == label or i not in used)]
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
