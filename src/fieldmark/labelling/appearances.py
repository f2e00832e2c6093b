"""Tells a labelled photo that was edited from another photo that took its name."""

import time
from collections.abc import Mapping
from pathlib import Path
from threading import RLock

import numpy as np

from fieldmark import progress
from fieldmark.archive.database import Database
from fieldmark.data.thumbnails import stack_thumbnails
from fieldmark.features.survey import survey
from fieldmark.labelling.files import Place, captured_at
from fieldmark.labelling.worker import Worker

# The root mean square difference of two thumbnails, in levels of 255.
_RETOUCHED, _SAVED_AGAIN = 12, 1
_BATCH = 32
_PAUSE = 4  # times as long as a batch took, since this is the least urgent work


class Appearances:
    """A thumbnail and the capture time of each labelled photo, by digest."""

    def __init__(self, database: Database, lock: RLock) -> None:
        self._database, self._lock = database, lock
        self.known = {digest for (digest,) in database.read("SELECT digest FROM appearances")}
        self.worker = Worker(self._work)
        self.queue: dict[str, Place] = {}  # by digest; the last is looked at first

    def finish(self, seconds: float) -> None:
        """Look at as many of the queue as this time allows. The rest wait for the next start."""
        deadline = time.monotonic() + seconds
        while self.queue and time.monotonic() < deadline:
            self._add_next()

    def add(self, places: Mapping[str, Place]) -> None:
        """Look at these photos, given by digest. `train` finds the same thumbnails stored."""
        with progress.quiet_logging():
            seen = survey(Path(), [place.path for place in places.values()])
        rows = [
            (digest, seen.hashes.get(place.path), captured_at(place.photo.path))
            for digest, place in places.items()
            if seen.digests[place.path] == digest
        ]
        with self._lock:
            self._database.write("REPLACE INTO appearances VALUES (?, ?, ?)", rows)
            self.known.update(row[0] for row in rows)

    def is_same_picture(self, old: str, new: str) -> bool:
        """Whether two digests are of one picture. True if either could not be looked at."""
        query = "SELECT thumbnail, captured FROM appearances WHERE digest IN (?, ?)"
        rows = self._database.read(f"{query} AND thumbnail IS NOT NULL", old, new)
        if len(rows) < 2:
            return True
        thumbnails, times = zip(*rows, strict=True)
        if all(times) and times[0] == times[1]:
            return True
        # A fixed camera's photos are all alike, so another time leaves room for nothing else.
        limit = _SAVED_AGAIN if all(times) else _RETOUCHED
        pairs = [pair.astype(np.float32) for pair in stack_thumbnails(thumbnails)]
        return any(
            all(np.square(np.rot90(one, turns) - other).mean() <= limit**2 for one, other in pairs)
            for turns in range(4)
        )

    def _work(self) -> None:
        seconds = 0.0
        while self.worker.pause(_PAUSE * seconds) and self.queue:
            started = time.monotonic()
            self._add_next()
            seconds = time.monotonic() - started

    def _add_next(self) -> None:
        with self._lock:
            places = dict(self.queue.popitem() for _ in range(min(_BATCH, len(self.queue))))
        self.add(places)
