"""labels.csv: people's labels, as DATA."""

import csv
import hashlib
import io
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from threading import RLock
from typing import NamedTuple

from fieldmark.data.boxes import Box
from fieldmark.data.digests import file_status, json_digest
from fieldmark.data.layouts.formulas import escape_formula
from fieldmark.errors import FieldmarkError
from fieldmark.labelling.database import LabelDatabase
from fieldmark.labelling.files import Place
from fieldmark.labelling.worker import yielding
from fieldmark.runs.files import unwritable
from fieldmark.runs.protected import keep_as_old, keep_if_edited, replacing, state_of

FILE, KIND = "labels.csv", "table of labels"
_LINKS = "links"
_SAVING_SECONDS = 0.5
# What a table's reader would change in a path, or UTF-8 cannot hold.
_UNSPELLABLE = re.compile(r"[\\\r\ud800-\udfff]|\s$")


class LabelRow(NamedTuple):
    """One row."""

    place: Place
    label: str
    group: str | None
    split: str | None
    sampling: str


class LabelTable:
    """Writes the file, and knows when someone else has."""

    def __init__(self, database: LabelDatabase, lock: RLock) -> None:
        self.path = database.path.with_name(FILE)
        self.rows: Sequence[LabelRow] | None = None  # of our last write
        self._database, self._lock = database, lock
        self._status: tuple[int, ...] | None = None  # after our last write
        self._content: bytes | None = None

    def is_touched(self) -> bool:
        """A quick look, which may miss an edit in the very moment of a write."""
        return file_status(self.path) != self._status

    def is_edited(self) -> bool:
        if (found := self._read()) == b"":  # a program that saves it empties it first
            time.sleep(_SAVING_SECONDS)
            found = self._read()
        if not found or found == self._content:
            return False
        with self._lock:
            digests = self._database.setting("tables")
        # A database from a backup does not know the table, which has the labels given since.
        is_newer = bool(digests) and _digest(found) not in digests
        return is_newer or state_of(self.path, KIND) != "replaceable"

    def set_aside(self) -> None:
        """Rename an edited file, so that it can be written again."""
        keep_if_edited(self.path, KIND)
        if self._read():
            keep_as_old(self.path)

    def write(self, rows: Sequence[LabelRow]) -> None:
        """Refuses an edited file."""
        content = self._render(rows)
        if content != (found := self._read()):
            with self._lock:  # both, since a kill may come before or after the file is replaced
                self._database.remember("tables", [_digest(found or b""), _digest(content)])
            self._replace(content)
        self.rows, self._content, self._status = rows, content, file_status(self.path)

    def _read(self) -> bytes | None:
        with suppress(OSError):
            return self.path.read_bytes() if self.path.is_file() else None
        return None

    def _replace(self, content: bytes) -> None:
        partial = None
        try:
            with replacing(self.path, KIND) as partial, partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())  # now, so that little time follows the last look for edits
        except FieldmarkError as error:
            if not (partial and partial.exists()):
                raise
            partial.unlink()
            raise FieldmarkError(
                f"Cannot replace {self.path}. If a spreadsheet program has it open, close it "
                "there. Every answer is stored, and the file will catch up."
            ) from error

    def _render(self, rows: Sequence[LabelRow]) -> bytes:
        has_boxes = any(each.place.photo.box for each in rows)
        has_groups = any(each.group for each in rows)
        has_splits = any(each.split for each in rows)
        header = ["image", "label", *(Box._fields if has_boxes else ())]
        header += [*(["group"] if has_groups else ()), *(["split"] if has_splits else ())]
        text, escape = io.StringIO(), cache(escape_formula)
        writer = csv.writer(text)
        writer.writerow([*header, "sampling"])
        for place, label, group, split, sampling in yielding(rows):
            row = [self._image(place.path), escape(label)]
            if has_boxes:
                row += [f"{value:.10g}" for value in place.photo.box or ()] or [""] * 4
            if has_groups:
                row.append(escape(group or ""))
            if has_splits:
                row.append(split or "train")
            writer.writerow([*row, sampling])
        content = text.getvalue()
        # Excel reads UTF-8 only after a byte order mark, which other readers must be told of.
        return content.encode("utf-8" if content.isascii() else "utf-8-sig", "backslashreplace")

    def _image(self, path: str) -> str:
        """The path's cell. If no cell can spell it, that of a link to it."""
        spelt = path.replace(os.sep, "/")
        if not _UNSPELLABLE.search(spelt):
            return escape_formula(spelt)
        name = f"{_LINKS}/{json_digest(path)[:16]}{_UNSPELLABLE.sub('', Path(path).suffix)}"
        if not (link := self.path.parent / name).is_symlink():
            try:
                link.parent.mkdir(exist_ok=True)
                link.symlink_to(path)
            except OSError as error:
                raise unwritable(link, error) from error
        return name


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
