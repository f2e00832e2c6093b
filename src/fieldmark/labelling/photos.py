"""Each photo's lasting id, by its content and box, and how it is found again after a move."""

import json
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from threading import RLock
from typing import NamedTuple

from fieldmark.archive.database import Database
from fieldmark.data.boxes import Box, PhotoRef
from fieldmark.data.files import walk
from fieldmark.data.names import pluralise
from fieldmark.errors import truncate_list
from fieldmark.labelling.appearances import Appearances
from fieldmark.labelling.files import FileFacts, Place, digest_of, places_of
from fieldmark.progress import logger


class Record(NamedTuple):
    """What is stored of a photo or box."""

    digest: str
    box: Box | None
    path: str  # where it was last seen
    size: int
    split: str | None = None  # as a table gave it
    group: str | None = None  # likewise


class KnownPhotos:
    """Every photo that the labelling has met. Callers hold the lock."""

    def __init__(self, database: Database, lock: RLock, folders: Sequence[Path]) -> None:
        """`folders` are those of the tables that list the photos, which a move leaves outdated."""
        self._database, self._folders = database, folders
        self.digests = FileFacts(database, lock, "digest", digest_of)
        self.appearances = Appearances(database, lock)
        self.records = {
            number: Record(digest, box and Box(*json.loads(box)), os.fsdecode(path), *rest)
            for number, digest, box, path, *rest in database.read("SELECT * FROM photos")
        }
        self._ids = {(each.digest, each.box): number for number, each in self.records.items()}

    def id_of(self, place: Place) -> int | None:
        return self._ids.get((self.digests.get(place) or "", place.photo.box))

    def ids_by_path(self, numbers: Iterable[int]) -> dict[tuple[str, Box | None], int | None]:
        """These photos by their last path and box; None where that was the path of several."""
        ids: dict[tuple[str, Box | None], int | None] = {}
        for number in numbers:
            key = self.records[number].path, self.records[number].box
            ids[key] = None if key in ids else number
        return ids

    def register(self, places: Iterable[Place]) -> None:
        """Give an id to each of these that is new, if its digest is known."""
        new: dict[tuple[str, Box | None], Record] = {}
        for place in places:
            if (digest := self.digests.get(place)) and (digest, place.photo.box) not in self._ids:
                record = Record(digest, place.photo.box, place.path, place.size)
                new.setdefault((digest, record.box), record)
        self.update(dict(enumerate(new.values(), start=len(self.records) + 1)))

    def update(self, records: Mapping[int, Record]) -> None:
        changed = {n: each for n, each in records.items() if each != self.records.get(n)}
        if not changed:
            return
        rows = (
            (number, digest, box and json.dumps(box), os.fsencode(path), *rest)
            for number, (digest, box, path, *rest) in changed.items()
        )
        self._database.write("REPLACE INTO photos VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
        for number, record in changed.items():
            if old := self.records.get(number):
                del self._ids[old.digest, old.box]
            self._ids[record.digest, record.box], self.records[number] = number, record

    def find(self, wanted: Collection[int], listed: Sequence[Place]) -> dict[int, Place]:
        """Where these photos are now: among those listed, at their last paths, or beside a table.

        A file whose content has changed counts if the old content is nowhere else, and if it still
        shows the same picture.
        """
        found = self._among(wanted, listed)
        if not (lost := [number for number in wanted if number not in found]):
            return found
        sizes = {self.records[number].size for number in lost}
        last = places_of(PhotoRef(Path(self.records[number].path)) for number in lost)
        candidates = [*(place for place in listed if place.size in sizes), *last]
        self.digests.read(candidates, "Looking for moved photos")
        found |= self._among(lost, candidates)
        for folder in self._folders:
            paths = (self.records[number].path for number in lost if number not in found)
            if any(Path(path).is_relative_to(folder) for path in paths):
                below = (PhotoRef(folder / name) for name in walk(folder, on_error=lambda _: None))
                candidates = [place for place in places_of(below) if place.size in sizes]
                self.digests.read(candidates, "Looking for moved photos")
                found = self._among(lost, candidates) | found
        edited = {
            number: (digest, place)
            for number, place in zip(lost, last, strict=True)
            if number not in found and (digest := self.digests.get(place))
        }
        return found | self._follow_edits(edited)

    def _among(self, wanted: Iterable[int], places: Sequence[Place]) -> dict[int, Place]:
        by_digest = {self.digests.get(place): place for place in reversed(places)}
        digests = ((number, self.records[number].digest) for number in wanted)
        return {number: by_digest[digest] for number, digest in digests if digest in by_digest}

    def _follow_edits(self, edited: Mapping[int, tuple[str, Place]]) -> dict[int, Place]:
        if new := {d: place for d, place in edited.values() if d not in self.appearances.known}:
            self.appearances.add(new)
        kept: dict[tuple[str, Box | None], int] = {}
        for number, (digest, _) in edited.items():
            record = self.records[number]
            is_new = (digest, record.box) not in self._ids
            if is_new and self.appearances.is_same_picture(record.digest, digest):
                kept.setdefault((digest, record.box), number)
        places = {number: edited[number][1] for number in kept.values()}
        self.update(
            {
                number: self.records[number]._replace(digest=digest, size=places[number].size)
                for (digest, _), number in kept.items()
            }
        )
        if paths := [place.path for place in places.values()]:
            logger.warning(
                f"Note: kept the labels of {pluralise(len(paths), 'edited photo')}: "
                f"{truncate_list(paths, 3)}."
            )
        return places
