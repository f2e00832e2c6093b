"""The files of a labelling's photos, and what is remembered so that none is read twice."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from threading import RLock
from typing import NamedTuple

from fieldmark import progress
from fieldmark.archive.database import Database
from fieldmark.data.boxes import PhotoRef
from fieldmark.data.digests import UNREADABLE, FileDigest, file_status
from fieldmark.data.layouts.stated_boxes import StatedBox
from fieldmark.data.photos import capture_time
from fieldmark.data.threads import batched, prefetch

_COMMIT_EVERY = 2048  # files


class Place(NamedTuple):
    """A photo or box at a path, and the file's status when it was listed."""

    photo: PhotoRef
    path: str  # absolute, with the links among its folders resolved
    status: tuple[int, ...] | None  # None if there is no such file
    key: str  # the status and the name, under which facts about the file are remembered

    @property
    def size(self) -> int:
        return self.status[1] if self.status else 0

    def is_current(self) -> bool:
        return file_status(self.photo.path) == self.status


def places_of(photos: Iterable[PhotoRef]) -> list[Place]:
    real_folder, places = cache(os.path.realpath), []
    for photo in photos:
        if photo.box or not photo.path.is_absolute():
            box = photo.box and StatedBox(photo.box).in_pixels(None)  # rounded as a table's are
            photo = replace(photo, path=photo.path.absolute(), box=box)
        folder, name = os.path.split(photo.path)
        status = file_status(photo.path)
        folder = folder if "\0" in folder else real_folder(folder)
        # Not the folder, which may move. The name makes up for drives without inode numbers.
        key = f"{status} {name!a}"
        places.append(Place(photo, os.path.join(folder, name), status, key))  # noqa: PTH118
    return places


def digest_of(path: Path) -> str | None:
    digest = FileDigest(path).hex
    return None if digest == UNREADABLE else digest


def captured_at(path: Path) -> str:
    time = capture_time(path)
    return time.isoformat() if time else ""


class FileFacts:
    """One fact about each file, such as its digest. It holds while the file's status does."""

    def __init__(
        self, database: Database, lock: RLock, fact: str, read: Callable[[Path], str | None]
    ) -> None:
        self._database, self._lock, self._fact, self._read = database, lock, fact, read
        with lock:
            rows = database.read("SELECT status, value FROM files WHERE fact = ?", fact)
        self._known: dict[str, str] = dict(rows)

    def get(self, place: Place) -> str | None:
        """None if it has not been read, or if the file could not be read or changed meanwhile."""
        return self._known.get(place.key)

    def read(self, places: Iterable[Place], description: str | None = None) -> None:
        """Read the files that are new, in threads. With a description it shows a progress bar."""
        new = {p.key: p for p in places if p.status and p.key not in self._known}
        if not new:
            return

        def read(key: str) -> tuple[str, str | None]:
            value = self._read(new[key].photo.path)
            return key, value if new[key].is_current() else None

        with (
            progress.quiet_logging(not description),
            progress.bar(description or "", len(new)) as advance,
        ):
            for batch in batched(prefetch(read, new, depth=8), _COMMIT_EVERY):
                found = {key: value for key, value in batch if value is not None}
                rows = ((self._fact, *entry) for entry in found.items())
                with self._lock:
                    self._database.write("REPLACE INTO files VALUES (?, ?, ?)", rows)
                    self._known.update(found)
                advance(len(batch))
