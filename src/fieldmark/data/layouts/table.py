"""A table with a row for each photo, or such a table for each split."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from fieldmark.data.boxes import Box, overlaps, padded
from fieldmark.data.dataset import Dataset, Sample, Split
from fieldmark.data.files import listing
from fieldmark.data.layouts.annotations import (
    CONFLICT,
    MISSING,
    NO_IMAGE,
    SEVERAL,
    SPLIT,
    WIDE,
    Annotation,
    Fault,
    bad_box,
)
from fieldmark.data.layouts.columns import column_flag
from fieldmark.data.layouts.notes import held_out_notes, multi_label_notes
from fieldmark.data.layouts.paths import PathResolver
from fieldmark.data.layouts.search import WEB_ADDRESS, locate
from fieldmark.data.layouts.stated_boxes import BadBox, StatedBox
from fieldmark.data.layouts.table_file import TableFile
from fieldmark.data.names import (
    left_out_note,
    normalise_label,
    pluralise,
    split_in_name,
    split_named,
)
from fieldmark.data.photos import Header, header_or_none
from fieldmark.data.threads import prefetch
from fieldmark.errors import FieldmarkError, truncate_list

_Faults = dict[Fault, list[tuple[str, str]]]  # where in the table, and the photo's path if any
_Kept = tuple[str, int, Sample]  # with its table and line
_BOXES_APART = Fault("Boxes of one photo in two splits", "Give them all one split.", "leak")
_OVERHANG = 0.1  # of a box's width or height beyond the photo; more suggests other units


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
    root = images or tables[0].root
    matcher = _Matcher(root or folder, [*notes], tables[0], images is not None)
    for table in tables:
        name = table.file.relative_to(folder).as_posix()
        matcher.add(table, name if len(tables) > 1 else "", "" if root else posixpath.dirname(name))
    dataset = matcher.finish(any(map(_states_splits, tables)))
    source = tables[0].file if len(tables) == 1 else folder
    if matcher.faults:
        found = [
            f"{fault.cause}: {truncate_list([where for where, _ in places])}. {fault.remedy}"
            for fault, places in matcher.faults.items()
        ]
        error = FaultyRows(f"{source}: " + "\n".join([*found, *matcher.hints]))
        error.dataset, error.faults = dataset, matcher.faults
        raise error
    if not dataset.samples and matcher.has_rows:
        raise FieldmarkError(
            f"{source} has no labelled photo to use. Label at least two classes, and keep their "
            f"photos readable. {' '.join(dataset.notes)}"
        )
    if not dataset.samples:
        raise FieldmarkError(f"{source} has no rows below its header. Add a row for each photo.")
    return dataset


class _Matcher:
    """Matches rows with files, one sample for each file, and keeps what is to be said of them."""

    def __init__(self, root: Path, notes: list[str], first: TableFile, is_root_given: bool) -> None:
        self.resolver, self.notes = PathResolver(root), notes
        self._layout, self._unit = first.layout, first.unit
        self._is_root_given = is_root_given
        self._is_labelling = first.is_labelling  # it lists only a few of an archive's photos
        self.faults: _Faults = defaultdict(list)
        self.hints: list[str] = []  # what may explain the faults
        self.unlabelled: dict[str, str] = {}  # the rows, by real path if the file is there
        self.unreadable: list[str] = []
        self.has_rows = False
        self._kept: dict[str, _Kept] = {}  # by real path
        self._boxes: dict[str, dict[StatedBox, _Kept]] = {}  # the same for each photo's boxes
        self._listed: set[str] = set()  # the real paths of the rows that gave no sample
        self._repeats: list[str] = []
        self._unlabelled_boxes: list[str] = []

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
        self.has_rows |= bool(rows)
        rows.reverse()
        paths.reverse()
        while rows:  # popped, so that the rows' memory serves the samples
            row = rows.pop()
            self._add_row(name, row, paths.pop(), splits.get(row.split))

    def finish(self, has_splits: bool) -> Dataset:
        samples = (*(sample for _, _, sample in self._kept.values()), *self._boxed_samples())
        unlabelled = [
            row
            for path, row in self.unlabelled.items()
            if path not in self._kept and path not in self._boxes
        ]
        self._listed.update(self._kept, self._boxes)
        self._kept.clear()
        unlisted = [] if self._is_labelling else self.resolver.unlisted(self._listed)
        notes = [
            *self.notes,
            *left_out_note(unlabelled, "unlabelled photo"),
            *left_out_note(self._unlabelled_boxes, "unlabelled box"),
            *left_out_note(self.unreadable, "photo", "in folders that cannot be read"),
            *left_out_note(self._repeats, "repeated row", limit=5),
            *left_out_note(unlisted, "photo", "that the table does not list"),
            *multi_label_notes({sample.label for sample in samples}),
            *([] if has_splits else held_out_notes(samples, "add a column 'split'")),
            *self.hints,
        ]
        return Dataset(self._layout, self.resolver.root, samples, tuple(dict.fromkeys(notes)))

    def _annotations(self, table: TableFile, name: str) -> Iterator[Annotation]:
        """Yield the rows that name a photo, and record the faults that a row has by itself."""
        for row in table.annotations(not self._is_root_given):
            if row.fault in (WIDE, NO_IMAGE):
                self.faults[row.fault].append((self._line(name, row.line), ""))
            elif row.fault:
                where = f"{self._line(name, row.line)} ({row.image})"
                self.faults[row.fault].append((where, row.image))
            if row.image:
                yield row

    def _add_row(self, name: str, row: Annotation, path: str, split: Split | None) -> None:
        found = self.resolver.find(path)
        real = self.resolver.real_path(found[0]) if found else path
        if row.label and split and len(found) == 1:
            sample = Sample(found[0], row.label, split, row.group or None, sampling=row.sampling)
            kept = name, row.line, sample
            if row.box:
                first_name, line, first = self._boxes.setdefault(real, {}).setdefault(row.box, kept)
            else:
                first_name, line, first = self._kept.setdefault(real, kept)
            if first is not sample:
                self._repeats.append(again := self._line(name, row.line))
                lines = f"{self._line(first_name, line)} and {again}"
                if not name and self._unit == "line":
                    lines = f"lines {line} and {row.line}"
                self._add_conflicts(first, sample, lines)
            return
        self._listed.update(map(self.resolver.real_path, found))
        where = self._line(name, row.line)
        if row.label == "" and row.box:
            self._unlabelled_boxes.append(f"{where} ({path})")
        elif row.label == "":
            self.unlabelled[real] = f"{where} ({path})"
        if not row.label:
            return
        if split is None:
            self.faults[SPLIT].append((f"{where} ('{row.split}')", path))
        if not found and self.resolver.is_unreadable(path):
            self.unreadable.append(path)
        elif len(found) != 1:
            fault = SEVERAL if found else MISSING
            self.faults[fault].append((f"{where} ({' or '.join(found) or path})", path))

    def _boxed_samples(self) -> Iterator[Sample]:
        """Read each photo's header, convert its boxes to pixels, and check that they lie in it."""
        overhanging = []
        headers = prefetch(header_or_none, map(Path, self._boxes), depth=8)
        for (real, boxes), header in zip(self._boxes.items(), headers, strict=True):
            first = (self._kept.get(real) or next(iter(boxes.values())))[2]
            converted = {}
            for stated, (name, line, sample) in boxes.items():
                where = f"{self._line(name, line)} ({sample.path})"
                try:
                    box = _inside(stated, header)
                except BadBox as error:
                    self.faults[bad_box(error)].append((where, sample.path))
                    continue
                if sample.split != first.split:
                    self.faults[_BOXES_APART].append((where, sample.path))
                if header and _overhangs(box, header.size):
                    overhanging.append(where)
                converted[box] = replace(sample, path=first.path, box=box)
            yield from converted.values()
        if overhanging:
            self.notes.append(
                f"Cut {pluralise(len(overhanging), 'box')} at the photo's edge: "
                f"{truncate_list(overhanging, 3)}. Check that the boxes were drawn on the upright "
                "photos, at their present size."
            )

    def _line(self, table: str, number: int) -> str:
        return f"{table} {self._unit} {number}".lstrip()

    def _add_conflicts(self, first: Sample, again: Sample, lines: str) -> None:
        for field, fault in CONFLICT.items():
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


def _states_splits(table: TableFile) -> bool:
    return bool(
        table.split or "split" in table.columns or any(e.split for e in table.entries or ())
    )


def _inside(stated: StatedBox, header: Header | None) -> Box:
    box = stated.in_pixels(header)
    if header and not overlaps(box, header.size):
        raise BadBox("it lies outside the upright photo")
    return box


def _overhangs(box: Box, size: tuple[int, int]) -> bool:
    kept = padded(box, 0, size)
    shares = ((kept[i + 2] - kept[i]) / (box[i + 2] - box[i]) for i in (0, 1))
    return min(shares) < 1 - _OVERHANG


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
