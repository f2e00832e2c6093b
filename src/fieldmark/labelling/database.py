"""labels.sqlite: its format, and what makes a commit to it last."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fieldmark.archive.database import Database
from fieldmark.errors import FieldmarkError

FORMAT = 1
FILE = "labels.sqlite"

# Steps, answers and changes of classes are only ever added. The present is what the steps that are
# not undone say. A path is a blob, since a file's name need not be valid text.
_TABLES = """
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE photos (
    id INTEGER PRIMARY KEY, digest TEXT NOT NULL, box TEXT, path BLOB NOT NULL, size INTEGER,
    split TEXT, group_name TEXT
);
CREATE TABLE steps (
    id INTEGER PRIMARY KEY, time TEXT NOT NULL, action TEXT NOT NULL, request TEXT UNIQUE,
    undone_by INTEGER
);
CREATE TABLE class_changes (
    step INTEGER NOT NULL, class INTEGER NOT NULL, name TEXT NOT NULL, merged_into INTEGER
);
CREATE TABLE answers (
    step INTEGER NOT NULL, photo INTEGER NOT NULL, code INTEGER NOT NULL, name TEXT,
    sampling TEXT NOT NULL, is_repeat INTEGER NOT NULL, PRIMARY KEY (photo, step)
) WITHOUT ROWID;
CREATE INDEX answers_by_step ON answers (step);
CREATE INDEX answers_by_code ON answers (code);
CREATE TABLE set_aside (photo INTEGER PRIMARY KEY);
CREATE TABLE appearances (digest TEXT PRIMARY KEY, thumbnail BLOB, captured TEXT);
CREATE TABLE files (fact TEXT, status TEXT, value TEXT, PRIMARY KEY (fact, status)) WITHOUT ROWID;
"""


class LabelDatabase(Database):
    """A commit is on the disk when it returns."""

    # No write-ahead log, so that a copy of this one file has every answer.
    pragmas = "PRAGMA journal_mode = DELETE; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;"
    if_busy = (
        "Another labelling is using {output}. Open its page or close it, or give --out another "
        "folder."
    )
    if_damaged = (
        "{path} is damaged. Keep it, since it holds your labels, and put a backup in its place. "
        "Without one, give --out a new folder and --labels the labels.csv beside this file."
    )

    def __init__(self, out: Path) -> None:
        self.path = out / FILE
        super().__init__(self.path, _TABLES, FORMAT, out)
        self._opened: os.stat_result = self.path.stat()

    def setting(self, name: str, default: Any = None) -> Any:
        rows = self.read("SELECT value FROM settings WHERE name = ?", name)
        return json.loads(rows[0][0]) if rows else default

    def remember(self, name: str, value: Any) -> None:
        if value != self.setting(name):
            self.write("REPLACE INTO settings VALUES (?, ?)", [(name, json.dumps(value))])

    @contextmanager
    def transaction(self) -> Iterator[None]:
        if not self._connection.in_transaction:
            self.check_place()
        with super().transaction():
            yield

    def check_place(self) -> None:
        """SQLite would go on writing to a file that was deleted, as by a move to another drive."""
        try:
            is_there = os.path.samestat(self.path.stat(), self._opened)
        except OSError:
            is_there = False
        if not is_there:
            raise FieldmarkError(
                f"{self.path} was moved or deleted while it was open, so nothing more can be "
                "stored. Open the folder again at its new place: it has every earlier answer."
            )
