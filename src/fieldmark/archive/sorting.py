"""Copies of photos, or links to them, in a folder for each class."""

import filecmp
import hashlib
import os
import re
import shutil
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

from fieldmark.archive.database import Database
from fieldmark.data.digests import FileDigest
from fieldmark.data.files import SORTED_RECORD, listing
from fieldmark.errors import FieldmarkError
from fieldmark.runs.files import atomic, remove

FORMAT = 1
REVIEW = "_review"
UNDETECTED = f"{REVIEW}/_no_detection"
RECORD = SORTED_RECORD

_TABLES = """
CREATE TABLE copies (
    source BLOB, folder TEXT, name TEXT, folded TEXT, digest TEXT, stamp TEXT, status TEXT,
    PRIMARY KEY (source, folder)
);
CREATE INDEX by_name ON copies (folded);
CREATE INDEX by_digest ON copies (digest);
"""
_PLANNED = "planned"  # a copy's stamp and status until it is made
_THEIRS = "theirs"  # the status of a copy that somebody else made
_MAX_BYTES = 120
_FORBIDDEN = re.compile(r'[<>:"/\\|?*\x00-\x1f\x7f\ud800-\udfff]|^[. ]|[. ]$|^$')
_DEVICE = re.compile(r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\.|$)", re.IGNORECASE)


def safe_name(text: str) -> str:
    """A name that Windows, macOS and Linux all allow for a file, and none of them hides."""
    short = text.encode(errors="replace")[:_MAX_BYTES].decode(errors="ignore")
    name = _FORBIDDEN.sub("_", short)
    return f"_{name}" if _DEVICE.match(name) else name


def class_folders(classes: Sequence[str]) -> dict[str, str]:
    """A folder's name for each class. They differ even where letter case does not count."""
    names = {label: safe_name(label) for label in classes}
    uses = Counter(map(_fold, [REVIEW, *names.values()]))
    return {
        label: name if uses[_fold(name)] == 1 else f"{name}-{_short_digest(label)}"
        for label, name in names.items()
    }


class _Copy(NamedTuple):
    """A photo's copy or link, as the record has it."""

    folder: str
    path: Path
    stamp: str  # the photo's name, size and modification time when it was copied
    status: str  # the copy's own size and time


class SortedFolder:
    """A folder of class folders, with a record of the files that fieldmark put there."""

    def __init__(self, root: Path, link: bool) -> None:
        self.root, self._link = root, link
        self._record = Database(root / RECORD, _TABLES, FORMAT, root)
        if not listing(root):  # one that was emptied starts anew
            self._record.write("DELETE FROM copies")

    def close(self) -> None:
        self._record.close()

    def place(self, photo: Path, folders: Sequence[str]) -> bool:
        """Have the photo in these folders only. False if a person arranged it otherwise."""
        source = photo.resolve()
        found = source.stat()
        stamp = ascii((source.name, found.st_size, found.st_mtime_ns))
        key, digest = (
            os.fsencode(source),
            cache(lambda: f"{FileDigest(source).hex} {source.name!a}"),
        )
        copies = self._copies(key) or self._copies_before_move(key, digest())
        if not all(_is_intact(copy, source) for copy in copies):
            return False
        stale = {
            copy.folder: copy.path
            for copy in copies
            if not (copy.folder in folders and copy.stamp == stamp and self._suits(copy, source))
        }
        if any(map(_has_sidecar, stale.values())):
            return False

        def record(folder: str, name: str, stamp: str, status: str) -> None:
            row = (key, folder, name, _fold(name), digest(), stamp, status)
            self._record.write("REPLACE INTO copies VALUES (?, ?, ?, ?, ?, ?, ?)", [row])

        placed = {copy.folder for copy in copies} - stale.keys()
        for folder in folders:
            if folder in placed:
                continue
            if not (target := stale.pop(folder, None)):
                target = self._free_path(photo, source, folder)
                if os.path.lexists(target):
                    record(folder, target.name, stamp, _THEIRS)
                    return False
                record(folder, target.name, _PLANNED, _PLANNED)  # so it is ours after a kill
            self._write(source, target)
            record(folder, target.name, stamp, _status(target))
        for folder, path in stale.items():  # last, so that a kill leaves the photo with a copy
            remove(path)
            forget = "DELETE FROM copies WHERE source = ? AND folder = ?"
            self._record.write(forget, [(key, folder)])
        return True

    def _copies(self, key: bytes) -> list[_Copy]:
        query = "SELECT folder, name, stamp, status FROM copies WHERE source = ?"
        rows = self._record.read(query, key)
        return [_Copy(folder, self.root / folder / name, *rest) for folder, name, *rest in rows]

    def _copies_before_move(self, key: bytes, digest: str) -> list[_Copy]:
        """The copies of a photo that has been moved, or whose drive is mounted elsewhere."""
        for (old,) in self._record.read("SELECT source FROM copies WHERE digest = ?", digest):
            if not os.path.lexists(old):
                self._record.write("UPDATE copies SET source = ? WHERE source = ?", [(key, old)])
                return self._copies(key)
        return []

    def _suits(self, copy: _Copy, source: Path) -> bool:
        return copy.path.resolve() == source if self._link else not copy.path.is_symlink()

    def _free_path(self, photo: Path, source: Path, folder: str) -> Path:
        """A name that no other photo has in any folder, so that a person can move files freely.

        A file is there only if it is this photo.
        """
        stem, suffix = safe_name(photo.stem), photo.suffix and f".{safe_name(photo.suffix[1:])}"
        longer = f"{stem}-{_short_digest(str(source))}"
        stems = chain([stem, longer], (f"{longer}-{number}" for number in count(2)))
        query = "SELECT 1 FROM copies WHERE folded = ? AND source != ?"

        def is_free(path: Path) -> bool:
            if self._record.read(query, _fold(path.name), os.fsencode(source)):
                return False
            return not os.path.lexists(path) or _is_copy(path, source)

        return next(filter(is_free, (self.root / folder / f"{each}{suffix}" for each in stems)))

    def _write(self, source: Path, target: Path) -> None:
        if not target.parent.resolve().is_relative_to(self.root.resolve()):
            raise FieldmarkError(
                f"{target.parent} is a link, and --sort writes only inside {self.root}. Remove "
                "the link, or sort into another folder."
            )
        if self._link:
            target.parent.mkdir(parents=True, exist_ok=True)
            remove(target)
            try:
                target.symlink_to(source)
            except OSError as error:
                raise FieldmarkError(
                    f"Cannot make a link at {target}: {error.strerror}. Leave out --link to copy."
                ) from error
            return
        with atomic(target) as partial:
            shutil.copyfile(source, partial)
            found = source.stat()
            os.utime(partial, ns=(found.st_atime_ns, found.st_mtime_ns))


def _status(path: Path) -> str:
    found = path.lstat()
    return f"{found.st_size} {found.st_mtime_ns}"


def _is_intact(copy: _Copy, source: Path) -> bool:
    if not os.path.lexists(copy.path):
        return copy.status == _PLANNED
    return copy.status != _THEIRS and (
        _status(copy.path) == copy.status or _is_copy(copy.path, source)
    )


def _is_copy(path: Path, source: Path) -> bool:
    return path.is_file() and filecmp.cmp(path, source, shallow=False)


def _has_sidecar(path: Path) -> bool:
    """Whether a photo editor keeps somebody's work beside this copy."""
    return path.with_suffix(".xmp").exists() or path.with_name(f"{path.name}.xmp").exists()


def _fold(name: str) -> str:
    return unicodedata.normalize("NFD", name).casefold()


def _short_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]
