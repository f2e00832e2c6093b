"""What gets one label: a photo, a box, or a group of either."""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fieldmark.data.boxes import Box, PhotoRef
from fieldmark.inference.groups import group_photos
from fieldmark.labelling.files import FileFacts, Place
from fieldmark.labelling.photos import KnownPhotos
from fieldmark.labelling.sources import is_for_review
from fieldmark.labelling.store import Store

Unit = tuple[str | None, list[Place]]  # a group's name and photos, or None and one photo


@dataclass(slots=True)
class Item:
    """Its id is the lowest of its photos' ids. An answer is stored for each of those."""

    id: int
    group: str | None
    members: dict[int, list[Place]]  # by photo id: its file, and then any exact copies

    @property
    def places(self) -> list[Place]:
        return [places[0] for places in self.members.values()]

    @property
    def photos(self) -> tuple[PhotoRef, ...]:
        return tuple(place.photo for place in self.places)

    @property
    def copies(self) -> tuple[PhotoRef, ...]:
        return tuple(place.photo for places in self.members.values() for place in places[1:])


class Items:
    """One listing of the photos. Those that are not hashed yet wait in a seeded random order.

    Callers hold the lock.
    """

    def __init__(self, store: Store, photos: KnownPhotos, listed: Sequence[Place]) -> None:
        self.by_id: dict[int, Item] = {}
        self.item_of: dict[int, int] = {}  # by photo id
        self.pending: dict[int, Unit] = {}
        self.unreadable: dict[str, str] = {}  # the reason, by path
        self.missing: list[str] = []
        self.to_review: set[int] = set()
        self.at: dict[str, dict[Box | None, Place]] = {}  # by path
        self._store, self._photos, self._listed = store, photos, listed
        self._unit_of: dict[str, list[int]] = defaultdict(list)  # by path, while it is pending
        self._review_keys: set[tuple[str, Box | None]] = set()

    def __len__(self) -> int:
        return len(self.by_id) + len(self.pending)

    @cached_property
    def ids(self) -> NDArray[np.int64]:
        return np.fromiter(self.by_id, np.int64, len(self.by_id))

    def fill(
        self,
        by: str | None,
        times: FileFacts | None,
        seed: int,
        review_keys: set[tuple[str, Box | None]],
    ) -> None:
        """`review_keys` are the path or digest, and the box, of each photo that was set aside."""
        self._review_keys = review_keys
        places = self._with_answered(self._usable(self._listed))
        for place in places:
            self.at.setdefault(place.path, {})[place.photo.box] = place
        units = self._units(places, by, times)
        random.Random(seed).shuffle(units)
        known = []
        for number, unit in enumerate(units):
            if all(map(self._photos.digests.get, unit[1])):
                known.append(unit)
            else:
                self.pending[number] = unit
                for place in unit[1]:
                    self._unit_of[place.path].append(number)
        self._add(known)
        # An answered photo is in labels.csv from the start, whatever its group lacks.
        self.identify(
            number
            for number, (_, places) in self.pending.items()
            if any(self._photos.id_of(place) in self._store.answers for place in places)
        )

    def identify(self, numbers: Iterable[int]) -> list[Item]:
        """Hash these pending units if need be, and return the items that they become."""
        units = {number: self.pending[number] for number in numbers if number in self.pending}
        self._photos.digests.read(place for _, places in units.values() for place in places)
        added = self._add(list(units.values()))
        for number in units:
            del self.pending[number]
        return added

    def look_for(self, photos: Iterable[int]) -> list[Item]:
        """Identify the pending units that may be these photos under new names."""
        sizes = {self._photos.records[n].size for n in photos if n not in self.item_of}
        units = self.pending.items() if sizes else ()
        return self.identify([n for n, (_, each) in units if any(p.size in sizes for p in each)])

    def pending_at(self, path: str) -> list[int]:
        return self._unit_of.get(path, [])

    def drop(self, item: Item, photo: int, reason: str) -> None:
        """Leave out a photo that cannot be decoded, and its item if it has no other."""
        for place in item.members.pop(photo):
            self.unreadable[str(place.photo)] = reason
        if not item.members:
            del self.by_id[item.id]
            vars(self).pop("ids", None)

    def _usable(self, places: Sequence[Place]) -> list[Place]:
        for place in places:
            if place.photo.error or not place.status:
                self.unreadable[str(place.photo)] = place.photo.error or "There is no such file."
        return [place for place in places if place.status and not place.photo.error]

    def _with_answered(self, places: list[Place]) -> list[Place]:
        """Add the answered photos and boxes that this listing lacks, and note any that are gone."""
        records, answers = self._photos.records, self._store.answers
        wanted = [number for number, answer in answers.items() if answer.is_decided]
        found = self._photos.find(wanted, places)
        self.missing = sorted({records[number].path for number in wanted if number not in found})
        self._photos.update({n: records[n]._replace(path=p.path) for n, p in found.items()})
        listed = set(map(self._photos.id_of, places))
        return places + [
            place._replace(photo=PhotoRef(place.photo.path, records[number].box))
            for number, place in found.items()
            if number not in listed
        ]

    def _units(self, places: list[Place], by: str | None, times: FileFacts | None) -> list[Unit]:
        records = self._photos.records
        if any(record.group for record in records.values()):
            for index, place in enumerate(places):
                number = self._photos.id_of(place)
                if number and not place.photo.group and (group := records[number].group):
                    places[index] = place._replace(photo=replace(place.photo, group=group))
        if times:
            return self._bursts(places, times)
        groups: dict[str | int, list[Place]] = defaultdict(list)
        for index, place in enumerate(places):
            groups[index if by == "photo" else place.photo.group or index].append(place)
        # Such a group is a site or a patient, and no set of views of one thing.
        if any(len(members) > 1 and self._labels_differ(members) for members in groups.values()):
            return [(None, [place]) for place in places]
        return [(name if isinstance(name, str) else None, each) for name, each in groups.items()]

    def _labels_differ(self, places: list[Place]) -> bool:
        codes = (self._store.code(self._photos.id_of(place) or 0) for place in places)
        return len({code for code in codes if code > 0}) > 1

    def _bursts(self, places: list[Place], times: FileFacts) -> list[Unit]:
        loose = [place for place in places if not place.photo.group]
        times.read(loose, "Reading capture times")
        stamps = ((place.photo.path, times.get(place)) for place in loose)
        taken = {path: datetime.fromisoformat(stamp) for path, stamp in stamps if stamp}
        groups = group_photos([place.photo for place in places], time_of=taken.get)
        return [
            (name if len(rows) > 1 else places[rows[0]].photo.group, [places[row] for row in rows])
            for name, rows in groups.items()
        ]

    def _add(self, units: list[Unit]) -> list[Item]:
        self._photos.register(place for _, places in units for place in places)
        added = []
        for group, places in units:
            # Photos with different answers are shown apart, so that none gets a label unseen.
            parts: dict[int, dict[int, list[Place]]] = {}
            for place in places:
                if (number := self._photos.id_of(place)) is None:
                    reason = "It cannot be opened, or is being written. Check its permissions."
                    self.unreadable[str(place.photo)] = reason
                elif known := self.by_id.get(self.item_of.get(number, 0)):
                    self._add_copy(known, number, place)
                else:
                    part = parts.setdefault(self._store.code(number), {})
                    part.setdefault(number, []).append(place)
            for members in parts.values():
                item = self.by_id[min(members)] = Item(min(members), group, members)
                added.append(item)
                for number, copies in members.items():
                    self.item_of[number] = item.id
                    if any(map(self._is_for_review, copies)):
                        self.to_review.add(item.id)
        vars(self).pop("ids", None)
        return added

    def _add_copy(self, item: Item, number: int, place: Place) -> None:
        if number in item.members:
            item.members[number].append(place)
        else:
            self.unreadable[str(place.photo)] = "It is a copy of a photo that cannot be read."
        if self._is_for_review(place):
            self.to_review.add(item.id)

    def _is_for_review(self, place: Place) -> bool:
        if is_for_review(place) or not self._review_keys:
            return is_for_review(place)
        names = place.path, self._photos.digests.get(place)
        return any((n, box) in self._review_keys for n in names for box in (place.photo.box, None))
