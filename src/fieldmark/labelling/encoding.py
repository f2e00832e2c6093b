"""Encodes a labelling's items in the background, labelled ones first, and holds their features."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from threading import Condition

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fieldmark.data.boxes import PhotoRef, with_box
from fieldmark.data.photos import UnreadablePhoto
from fieldmark.errors import FieldmarkError
from fieldmark.labelling.files import Place
from fieldmark.labelling.items import Item, Items
from fieldmark.labelling.photos import KnownPhotos
from fieldmark.labelling.pretrained import Pretrained
from fieldmark.labelling.worker import Worker

_HASHED_AT_ONCE, _LOOKED_UP_AT_ONCE = 64, 512

_Key = tuple[str, ...]  # the digests of an item's photos, with their boxes
_Task = tuple[Items, Item, dict[int, Place], _Key]  # as they were when it was taken from the queue


class Encoding:
    """Rows are only added, so the first `count` of them never change. Callers hold the lock."""

    def __init__(
        self,
        pretrained: Pretrained,
        photos: KnownPhotos,
        progressed: Condition,
        relist: Callable[[], object],
        on_change: Callable[[], object],
    ) -> None:
        """`relist` is for a file that has changed, `on_change` for a copy or an unreadable one."""
        self.options = pretrained.options
        self.worker = Worker(self._work, retries=True)
        self.count = self.version = 0
        self.is_done = False
        self.error: Exception | None = None
        self.features = torch.empty(0, pretrained.width)
        self.row_of: dict[int, int] = {}  # by item id
        self.awaited: set[int] = set()  # answered items that have no row yet
        self._ids = np.zeros(0, np.int64)  # by row; 0 once the item is gone
        self._keys: list[_Key] = []  # by row
        self._queue: deque[int] = deque()
        self._taken: set[int] = set()
        self._unreadable: dict[str, str] = {}  # by digest and box, for later listings
        self._encoder, self._photos = pretrained.encoder, photos
        self._progressed, self._relist, self._on_change = progressed, relist, on_change

    @property
    def ids(self) -> NDArray[np.int64]:
        return self._ids[: self.count]

    def use(self, items: Items) -> None:
        """Turn to a new listing. An item keeps its row if its photos are the same."""
        self._items, self.row_of = items, {}
        self._ids, rows = np.zeros_like(self._ids), {key: n for n, key in enumerate(self._keys)}
        for item in list(items.by_id.values()) if rows or self._unreadable else ():
            for number, digest in zip([*item.members], self._key(item), strict=True):
                if digest in self._unreadable:
                    items.drop(item, number, self._unreadable[digest])
            if (row := rows.get(self._key(item))) is not None:
                self.row_of[item.id], self._ids[row] = row, item.id
        self._queue = deque(number for number in items.by_id if number not in self.row_of)
        self._taken, self.awaited, self.is_done = set(), set(), False
        self.error = None
        self.version += 1
        self.worker.wake()

    def hasten(self, ids: Iterable[int]) -> None:
        """Encode these items next."""
        if new := [each for each in ids if each in self._items.by_id and each not in self.row_of]:
            self.awaited.update(new)
            self._queue.extendleft(reversed(new))
            self.is_done = False
            self.worker.wake()

    def _work(self) -> None:
        try:
            self._encode()
        except Exception as error:
            self.error = error
            raise
        else:
            self.error = None
        finally:
            with self._progressed:
                self._queue.extendleft(self._taken)  # those that a failure cut short
                self._taken.clear()
                self.is_done = not (self.error or self._queue or self._items.pending)
                self._progressed.notify_all()

    def _encode(self) -> None:
        started: deque[_Task] = deque()
        results: list[Tensor | FieldmarkError] = []
        with closing(self._encoder.stream(self._sources(started))) as stream:
            for _, result in stream:
                if self.worker.is_stopped:
                    return
                results.append(result)
                if len(results) == len(started[0][2]):
                    task = started.popleft()
                    if all(place.is_current() for place in task[2].values()):
                        self._finish([(task, results)])
                    elif task[0] is self._items:  # the features may be another photo's
                        self._relist()
                    results = []

    def _sources(self, started: deque[_Task]) -> Iterator[PhotoRef]:
        """Yield the photos whose features are not stored, and add the others as they come."""
        size = _HASHED_AT_ONCE
        while not self.worker.is_stopped and (tasks := self._next(size)) is not None:
            stored = iter(self._encoder.stored(key for task in tasks for key in task[3]))
            found = [(task, list(islice(stored, len(task[3])))) for task in tasks]
            is_whole = [all(row is not None for row in rows) for _, rows in found]
            self._finish([each for each, whole in zip(found, is_whole, strict=True) if whole])
            # An item that is hastened waits for these, so many are taken only if that is quick.
            size = _LOOKED_UP_AT_ONCE if all(is_whole) else _HASHED_AT_ONCE
            for task, whole in zip(tasks, is_whole, strict=True):
                if not whole:
                    started.append(task)
                    yield from (place.photo for place in task[2].values())

    def _next(self, size: int) -> list[_Task] | None:
        """The next items in the queue. Hashes more photos if it is empty; None if none is left."""
        with self._progressed:
            items = self._items
            units = {} if self._queue else dict(islice(items.pending.items(), _HASHED_AT_ONCE))
        places = [place for _, members in units.values() for place in members]
        self._photos.digests.read(places)
        if any(not (self._photos.digests.get(place) or place.is_current()) for place in places):
            self._relist()
        with self._progressed:
            if items is not self._items:
                return []
            if not (units or self._queue):
                return None
            added = items.identify(units)
            self._queue.extend(item.id for item in added)
            if len(added) < len(units):
                self._on_change()
            tasks: list[_Task] = []
            while self._queue and len(tasks) < size:
                item = items.by_id.get(self._queue.popleft())
                if item and item.id not in self.row_of and item.id not in self._taken:
                    self._taken.add(item.id)
                    members = dict(zip(item.members, item.places, strict=True))
                    tasks.append((items, item, members, self._key(item)))
            return tasks

    def _finish(self, done: Sequence[tuple[_Task, Sequence[object]]]) -> None:
        """Give each item the mean of its photos' rows, and leave out those that have an error."""
        with self._progressed:
            for (items, item, members, key), results in done:
                if items is not self._items:  # it is in the new queue, and stored by now
                    continue
                self.awaited.discard(item.id)
                self._taken.discard(item.id)
                self.error = self.worker.error = None
                rows = []
                for number, digest, result in zip(members, key, results, strict=True):
                    if isinstance(result, Tensor):
                        rows.append(result)
                        continue
                    reason = result.reason if isinstance(result, UnreadablePhoto) else str(result)
                    self._unreadable[digest] = reason
                    items.drop(item, number, reason)
                    self._on_change()
                if rows:
                    self._append(item, rows[0] if len(rows) == 1 else torch.stack(rows).mean(0))
            self._progressed.notify_all()

    def _append(self, item: Item, feature: Tensor) -> None:
        if self.count == len(self._ids):
            size = self.count + len(self._items) - len(self.row_of)
            features = torch.empty(size, len(feature))
            features[: self.count] = self.features
            self.features, self._ids = features, np.pad(self._ids, (0, size - self.count))
        self.features.numpy()[self.count], self._ids[self.count] = feature.numpy(), item.id
        self.row_of[item.id] = self.count
        self._keys.append(self._key(item))
        self.count += 1

    def _key(self, item: Item) -> _Key:
        records = map(self._photos.records.__getitem__, item.members)
        return tuple(with_box(record.digest, record.box) for record in records)
