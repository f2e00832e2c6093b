"""The feature store: arrays by key, in one SQLite file in the user's cache folder."""

import hashlib
import io
import os
import shutil
import sqlite3
import threading
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cache as memoise
from pathlib import Path
from typing import Any

import numpy as np
import PIL
from numpy.typing import NDArray
from PIL import ImageFile

from fieldmark.data.files import UNPACKED, cache_folder, unpacked_folder
from fieldmark.data.threads import batched
from fieldmark.errors import FieldmarkError
from fieldmark.options import option, parse_options
from fieldmark.progress import logger

FORMAT = 1  # part of the file's name, so that releases with different formats can share a folder
_FILE = f"features-{FORMAT}.sqlite"
_LOCK_TIMEOUT = 5  # seconds
_KEYS_AT_ONCE = 512  # in one query, which takes and drops the file's lock
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
# A view's tokens take a hundred times the room of a photo's features and save no more work, so
# entries above this size count as a month older, and are evicted first.
_LARGE_BYTES, _MONTH = 2**15, 30 * 24 * 3600
# Not write-ahead logging, which fails on network file systems. Without syncing, a killed process
# is still rolled back, and the checksums catch what a power cut damages.
_PRAGMAS = """
PRAGMA synchronous = OFF;
PRAGMA secure_delete = OFF;
"""
_TABLES = """
PRAGMA auto_vacuum = FULL;
CREATE TABLE IF NOT EXISTS arrays (key BLOB PRIMARY KEY, checksum INTEGER, content BLOB);
-- A table of its own, since changing a row of `arrays` would write its content again.
CREATE TABLE IF NOT EXISTS uses (key BLOB PRIMARY KEY, time REAL) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS uses_by_time ON uses (time);
PRAGMA user_version = 1;
"""


@dataclass(frozen=True, kw_only=True)
class _Environment:
    """The environment variable that bounds the store."""

    FIELDMARK_CACHE_MB: int = option(5120, "its largest size; 0 turns it off", at_least=0)


class FeatureStore:
    """A bounded cache that threads and processes may share.

    The least recently used entries are evicted first. No failure reaches the caller: an entry that
    cannot be read counts as absent, and one that cannot be written is not kept.
    """

    def __init__(self) -> None:
        given = {name: os.environ[name] for name in vars(_Environment()) if os.environ.get(name)}
        self.max_bytes = parse_options(_Environment, given).FIELDMARK_CACHE_MB * 2**20
        self._connection: sqlite3.Connection | None = None
        self._lock = threading.Lock()
        self._used: dict[bytes, float] = {}  # the entries read since the last write, and when
        self._problem: str | None = None
        self._can = {"read": self.max_bytes > 0, "write": self.max_bytes > 0}

    @property
    def path(self) -> Path:
        return cache_folder() / _FILE

    def __contains__(self, key: bytes) -> bool:
        return bool(self._select("SELECT 1 FROM arrays WHERE key = ?", key))

    def __len__(self) -> int:
        return (self._select("SELECT count(*) FROM arrays") or [(0,)])[0][0]

    def get(self, key: bytes) -> NDArray[Any] | None:
        """The array, or None if it is absent or damaged."""
        return self.get_many([key]).get(key)

    def get_many(self, keys: Iterable[bytes]) -> dict[bytes, NDArray[Any]]:
        """The arrays that are there and intact, by key."""
        found = {}
        for batch in batched(keys, _KEYS_AT_ONCE):
            query = "SELECT key, checksum, CAST(content AS BLOB) FROM arrays WHERE key IN ({})"
            rows = self._select(query.format(", ".join("?" * len(batch))), *batch)
            wanted = set(batch)
            for key, checksum, content in rows:
                if key in wanted and checksum == _checksum(key, content or b""):
                    found[key] = content
        with self._lock:
            if self._can["write"]:
                self._used |= {key: _time_of_use(content) for key, content in found.items()}
        return {key: _deserialise(content) for key, content in found.items()}

    def update(self, arrays: Mapping[bytes, NDArray[Any]]) -> None:
        """In one transaction, store these, note which entries were read, and evict."""
        if not (self._can["write"] and (arrays or self._used)):
            return
        contents = {key: _serialise(array) for key, array in arrays.items()}
        with self._guard("write"), self._connect() as database:
            used = self._used | {key: _time_of_use(content) for key, content in contents.items()}
            self._used = {}
            database.executemany("REPLACE INTO uses VALUES (?, ?)", used.items())
            database.executemany(
                "REPLACE INTO arrays VALUES (?, ?, ?)",
                ((key, _checksum(key, content), content) for key, content in contents.items()),
            )
            self._evict(database)

    def close(self) -> None:
        self.update({})
        self._disconnect()
        if self._problem:  # here, since a reading thread does not know if its caller is quiet
            _warn_once(self._problem)

    def clear(self) -> None:
        """Delete the store's own files, and nothing else in its folder."""
        self._disconnect()
        self.path.unlink(missing_ok=True)
        self.path.with_name(f"{_FILE}-journal").unlink(missing_ok=True)

    def _select(self, query: str, *parameters: bytes) -> list[tuple[Any, ...]]:
        if self._can["read"]:
            with self._guard("read"):
                return self._connect().execute(query, parameters).fetchall()
        return []

    def _evict(self, database: sqlite3.Connection) -> None:
        # Half of what the disk could give stays free, or the store could starve a checkpoint.
        room = self.path.stat().st_size + shutil.disk_usage(self.path.parent).free
        size = (
            "SELECT (page_count - freelist_count) * page_size "
            "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        )
        while database.execute(size).fetchone()[0] > min(self.max_bytes, room // 2):
            oldest = database.execute("SELECT key FROM uses ORDER BY time LIMIT 8").fetchall()
            if not oldest:
                return
            database.executemany("DELETE FROM arrays WHERE key = ?", oldest)
            database.executemany("DELETE FROM uses WHERE key = ?", oldest)

    def _connect(self) -> sqlite3.Connection:
        if self._connection is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._connection = sqlite3.connect(self.path, _LOCK_TIMEOUT, check_same_thread=False)
            self._connection.executescript(_PRAGMAS)
            if not self._connection.execute("PRAGMA user_version").fetchone()[0]:
                self._connection.executescript(_TABLES)
        return self._connection

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
        self._connection = None

    @contextmanager
    def _guard(self, action: str) -> Iterator[None]:
        """Hold the lock. After a failure, stop trying that action; start a damaged file anew."""
        with self._lock:
            try:
                yield
            except (sqlite3.Error, UnicodeDecodeError, OSError, ImportError) as error:
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # the primary result code
                if code in _DAMAGED or isinstance(error, UnicodeDecodeError):  # of its schema
                    with suppress(OSError):
                        self.clear()
                        return
                self._can[action] = False
                self._problem = str(error)


def make_key(*parts: object) -> bytes:
    """A key for what these values decide. It also changes with the code that computes entries."""
    # A program may have told Pillow to decode what fieldmark would refuse.
    text = ascii((parts, ImageFile.LOAD_TRUNCATED_IMAGES))
    return hashlib.sha256(_code_digest() + text.encode()).digest()


def cache(*, clear: bool = False) -> dict[str, Any]:
    """Say where stored features lie and how much room they take.

    The environment variable `FIELDMARK_CACHE` moves the store, and `FIELDMARK_CACHE_MB` bounds it.

    Args:
        clear: Delete them first, with the other files that fieldmark keeps there. All are made
            again when they are next needed.

    Returns:
        `folder`, the number of `entries`, their size in `bytes`, and the limit `max_bytes`.

    Example:
        >>> fieldmark.cache(clear=True)["entries"]
        0
    """
    with closing(FeatureStore()) as store:
        if clear:
            try:
                store.clear()
                for journal in (cache_folder() / "jobs").glob("*.sqlite*"):
                    journal.unlink(missing_ok=True)
                _clear_unpacked()
            except OSError as error:
                raise FieldmarkError(f"Cannot delete {store.path}: {error.strerror}.") from error
        return {
            "folder": str(store.path.parent),
            "entries": len(store) if store.path.exists() else 0,
            "bytes": store.path.stat().st_size if store.path.exists() else 0,
            "max_bytes": store.max_bytes,
        }


def _clear_unpacked() -> None:
    folder = unpacked_folder()
    if (folder / UNPACKED).is_dir():
        shutil.rmtree(folder / UNPACKED)
    for table in folder.glob(f"table-{'[0-9a-f]' * 12}.csv"):
        table.unlink(missing_ok=True)


def _serialise(array: NDArray[Any]) -> bytes:
    content = io.BytesIO()
    np.save(content, array, allow_pickle=False)
    return content.getvalue()


def _deserialise(content: bytes) -> NDArray[Any]:
    """As `np.load`, which would spend most of its time parsing one header again and again."""
    start = 10 + int.from_bytes(content[8:10], "little")  # after the magic, version and header
    shape, is_fortran, dtype = _read_header(content[8:start])
    flat = np.frombuffer(content, dtype, offset=start).copy()
    return flat.reshape(shape, order="F" if is_fortran else "C")


@memoise
def _read_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    return np.lib.format.read_array_header_1_0(io.BytesIO(header))


def _time_of_use(content: bytes) -> float:
    return time.time() - (_MONTH if len(content) > _LARGE_BYTES else 0)


def _checksum(key: bytes, content: bytes) -> int:
    return zlib.crc32(content, zlib.crc32(key))  # with the key, so that a misplaced row fails too


@memoise
def _code_digest() -> bytes:
    package, digest = (
        Path(__file__).parents[1],
        hashlib.sha256(f"{PIL.__version__} {np.__version__}".encode()),
    )
    for folder in ("data", "engine", "features", "models", "parts"):
        for file in sorted((package / folder).glob("*.py")):
            digest.update(file.read_bytes())
    return digest.digest()


@memoise
def _warn_once(cause: str) -> None:
    logger.warning(
        f"Note: the feature store cannot be used ({cause}), which costs only time. "
        "FIELDMARK_CACHE moves it to another folder."
    )
