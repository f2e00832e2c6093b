"""The SQLite files in which a job keeps what it has done, and a labelling its answers."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fieldmark.errors import FieldmarkError
from fieldmark.runs.files import check_format, unwritable


class Database:
    """A file that belongs to `output`, and keeps other commands out until it is closed.

    Without a path it is a temporary file. Threads may share it if they take turns.
    """

    # A commit to the write-ahead log needs no sync, and neither a kill nor a power cut can damage
    # the file. Under an exclusive lock the log needs no shared memory, which network drives lack.
    pragmas = "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
    if_busy = "Another predict is writing {output}. Wait for it, or give another name."
    if_damaged = "{path}, the record of earlier work, is damaged. Delete it, and run again."

    def __init__(self, path: Path | None, tables: str, version: int, output: Path) -> None:
        self._path, self._output = path or output, output
        with self._explained():
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
            self._connection = sqlite3.connect(path or "", timeout=0.5, check_same_thread=False)
            try:
                self._connection.executescript(
                    f"PRAGMA locking_mode = EXCLUSIVE; {self.pragmas} BEGIN EXCLUSIVE; COMMIT;"
                )
                if found := self.read("PRAGMA user_version")[0][0]:
                    check_format(self._path, found, version)
                elif self.read("SELECT 1 FROM sqlite_master"):
                    raise FieldmarkError(f"{path} is another program's. Choose another place.")
                else:
                    self.create(f"{tables} PRAGMA user_version = {version};")
            except BaseException:
                self.close()
                raise

    def create(self, tables: str) -> None:
        """Run a script of statements, as a transaction of its own."""
        with self._explained(), self._connection:
            self._connection.executescript(f"BEGIN; {tables} COMMIT;")

    def read(self, query: str, *parameters: object) -> list[Any]:
        with self._explained():
            return self._connection.execute(query, parameters).fetchall()

    def write(self, statement: str, rows: Iterable[Sequence[object]] = ((),)) -> None:
        """Run the statement for each row of parameters, in one transaction."""
        with self.transaction():
            self._connection.executemany(statement, rows)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """All the block's writes are committed, or none. An inner block joins the outer one."""
        with self._explained():
            if self._connection.in_transaction:
                yield
                return
            with self._connection:
                self._connection.execute("BEGIN")
                yield

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise unwritable(self._output, error) from error
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # the primary result code
            if code == sqlite3.SQLITE_BUSY:
                raise FieldmarkError(self.if_busy.format(output=self._output)) from error
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise FieldmarkError(self.if_damaged.format(path=self._path)) from error
            raise unwritable(self._output, OSError(str(error))) from error
