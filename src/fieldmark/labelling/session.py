"""An open labelling: keeps the listing, the features, the head and labels.csv in step."""

import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from threading import Condition, RLock
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fieldmark import progress
from fieldmark.data.boxes import Box, PhotoRef
from fieldmark.data.dataset import RANDOM
from fieldmark.data.files import real_prefix
from fieldmark.data.names import pluralise
from fieldmark.errors import FieldmarkError, truncate_list
from fieldmark.labelling.audit import Audits
from fieldmark.labelling.encoding import Encoding
from fieldmark.labelling.files import FileFacts, Place, captured_at, digest_of
from fieldmark.labelling.importing import take_edits
from fieldmark.labelling.items import Items
from fieldmark.labelling.learner import NONE, UNLABELLED, Learner
from fieldmark.labelling.photos import KnownPhotos
from fieldmark.labelling.pretrained import Pretrained
from fieldmark.labelling.sources import list_photos, read_rows
from fieldmark.labelling.store import SKIPPED, Store
from fieldmark.labelling.table import LabelRow, LabelTable
from fieldmark.labelling.worker import Worker, is_exiting, yielding
from fieldmark.progress import logger
from fieldmark.runs.files import check_outside

_CHECK_SECONDS = 30  # between looks for labelled photos that have moved, while a page is open
_REFIT_GROWTH = 1.1  # of the encoded pool, at which the background refits without a new answer
# Seconds before the background writes labels.csv, so that the next page and the refit go first.
_WRITE_DELAY, _DELAY_PER_LABEL, _MAX_DELAY = 0.3, 1e-4, 3
_CLOSING_SECONDS = 2  # for work that can also wait for the next start


@dataclass(frozen=True)
class Fit:
    """A learner, with what its rows and labels stand for."""

    learner: Learner
    count: int  # of rows
    classes: list[int]  # the id of each label
    step: int
    version: int  # of the listing


class Rest(NamedTuple):
    """The encoded items that have no label, with the model's guesses."""

    ids: NDArray[np.int64]
    guesses: NDArray[np.int64]  # class ids, or UNLABELLED
    confidences: NDArray[np.float32]


@dataclass(frozen=True)
class Listing:
    """What lists the photos again."""

    sources: list[Path | PhotoRef]
    boxes: str | None
    by: str | None
    review_keys: set[tuple[str, Box | None]]


class Session:
    """`lock` guards the store and the items. Nothing slow happens under it, but a new listing."""

    def __init__(
        self,
        lock: RLock,
        store: Store,
        photos: KnownPhotos,
        pretrained: Pretrained,
        listing: Listing,
        seed: int,
        device: str,
    ) -> None:
        self.lock, self.store, self.photos = lock, store, photos
        self.seed, self.device = seed, device
        self.out = store.database.path.parent
        self.table = LabelTable(store.database, lock)
        self.audits = Audits(store, lambda: self.items.ids, seed)
        self.is_closed = False
        self.last_fit: Fit | None = None
        self._pretrained, self._listing, self._progressed = pretrained, listing, Condition(lock)
        self.encoding = Encoding(pretrained, photos, self._progressed, self.relist, self._on_change)
        is_timed = listing.by == "group"
        self._times = FileFacts(store.database, lock, "captured", captured_at) if is_timed else None
        self._written = store.step  # the step that labels.csv reflects
        self._first_ids = photos.ids_by_path(n for n, a in store.answers.items() if a.code > 0)
        self._checked = time.monotonic()
        self._rows: dict[int, list[LabelRow]] = {}  # as last written, by photo
        self._told: set[str] = set()
        # Each is taken before `lock`, and the table's before the listing's.
        self._fit_lock, self._table_lock, self._list_lock = RLock(), RLock(), RLock()
        self._fitter, self._lister = Worker(self._refit), Worker(self.relist, retries=True)
        self._writer = Worker(self._write_soon, retries=True)
        self._looker = photos.appearances.worker
        self._workers = self.encoding.worker, self._lister, self._writer, self._fitter, self._looker

    def start(self, listed: list[Place]) -> None:
        self._use(listed)
        self.after_change((), wait=True)
        for worker in self._workers:
            worker.start()

    def close(self) -> None:
        with self.lock:
            if self.is_closed:
                return
            self.is_closed = True
            self._progressed.notify_all()
        try:
            for worker in self._workers:
                worker.stop()
            self.write_table()
            self.photos.appearances.finish(_CLOSING_SECONDS)
        except FieldmarkError as error:
            logger.warning(f"Warning: {error}")
        except RuntimeError as error:
            if not is_exiting(error):
                raise
        finally:
            with self.lock:
                self.store.database.close()

    def check_open(self) -> None:
        if self.is_closed:
            raise FieldmarkError(f"The labelling of {self.out} is closed. Open it again.")

    def check_apart(self, folder: Path, flag: str) -> None:
        """Refuse a folder to write to that lies among the photos, or has some of them in it."""
        for source in self._listing.sources:
            if isinstance(source, Path):
                check_outside(folder, source, flag)
        with self.lock:
            folders = {os.path.dirname(path) for path in self.items.at}  # noqa: PTH120 - quicker
        inside = real_prefix(folder)
        if found := [each for each in folders if real_prefix(each).startswith(inside)]:
            raise FieldmarkError(
                f"The photos in {min(found)} lie in {folder}. Give {flag} a folder apart from them."
            )

    @property
    def error(self) -> Exception | None:
        return next(filter(None, (worker.error for worker in self._workers)), None)

    def after_change(self, photos: Iterable[int], wait: bool) -> None:
        """Have the features, the head and labels.csv follow a step. Called without the lock."""
        with self.lock:
            self._attend_to(photos)
        if self.encoding.is_done:
            self._looker.wake()
        if not wait:
            self._fitter.wake()
        if not wait or self._writer.error:  # a locked file takes seconds to refuse
            self._writer.wake()
            return
        try:
            self.write_table()
        except FieldmarkError as error:  # the step is stored, so this is no failure of it
            self._writer.fail(error)
            self._writer.wake()

    def poll(self) -> None:
        """Start whatever has fallen behind."""
        is_due = time.monotonic() > self._checked + _CHECK_SECONDS
        if (is_due or self.table.is_touched()) and not self._writer.error:
            self._checked = time.monotonic()
            self._writer.wake()
        if self.encoding.is_done:
            self._looker.wake()
        self.fit(wait=False)

    def wait(self, until: Callable[[], object] = bool, timeout: float | None = None) -> None:
        """Return when all is encoded, or sooner once `until` is true. It runs under the lock."""
        encoding = self.encoding
        with self._progressed:
            self._progressed.wait_for(
                lambda: encoding.is_done or encoding.error or self.is_closed or until(), timeout
            )
            self.check_open()
            if encoding.error:
                raise encoding.error

    def fit(self, wait: bool) -> Fit | None:
        """With `wait`, a fit to every answer so far. Without, the last one. Needs the lock free."""
        if wait:
            self.wait(lambda: not self.encoding.awaited)
            return self._refit()
        fit, encoding = self.last_fit, self.encoding
        if not self._is_fitted(fit, 1 if encoding.is_done else _REFIT_GROWTH):
            self._fitter.wake()
        return fit

    def rest(self, wait: bool = True) -> Rest:
        fit = self.fit(wait)
        with self.lock:
            if fit is None:
                return Rest(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.float32))
            ids = self.encoding.ids[: fit.count]
            codes = self.store.codes(ids)
            is_open = (ids > 0) & ((codes == UNLABELLED) | (codes == SKIPPED))
            # No guess, which is -1, takes the last entry.
            classes = np.array([*map(self.class_now, fit.classes), UNLABELLED])
            guesses = classes[fit.learner.guesses.numpy()[is_open]]
            return Rest(ids[is_open], guesses, fit.learner.confidences.numpy()[is_open])

    def class_now(self, number: int) -> int:
        """What has become of a class since a fit; UNLABELLED if it was undone."""
        number = self.store.follow(number)
        return number if number in self.store.classes else UNLABELLED

    def relist(self, unless: Callable[[], bool] = bool) -> None:
        """List the photos again, after some have moved, unless another thread just has."""
        with self._list_lock:
            if not unless():
                with progress.quiet_logging():
                    listed = list_photos(self._listing.sources, self._listing.boxes)
                self._use(listed)
                self._lister.error = None
                self._writer.wake()

    def follow_moves(self, places: Callable[[], Iterable[Place]]) -> bool:
        """List the photos again if one of these files has changed, and say whether it had to.

        While the whole archive is away, the last listing stays, and the error is kept.
        """

        def are_current() -> bool:
            return all(place.is_current() for place in places())

        if are_current():
            return False
        try:
            self.relist(unless=are_current)
        except FieldmarkError as error:
            self._lister.fail(error)
            self._lister.wake()
        return True

    def entries(self) -> tuple[int, list[LabelRow]]:
        """The step, and the labelled photos that are there at that step."""
        step, entries = self._entries()
        if self.follow_moves(lambda: (entry.place for entry in entries)):
            step, entries = self._entries()
        return step, entries

    def write_table(self) -> None:
        with self._table_lock:
            self.store.database.check_place()
            if self.table.is_edited():
                self._take_edits()
            step, entries = self.entries()
            self.table.write(entries)
            self._written, self._writer.error = step, None

    def _write_soon(self) -> None:
        delay = _WRITE_DELAY + _DELAY_PER_LABEL * len(self.store.answers)
        if self._writer.pause(min(delay, _MAX_DELAY)):
            self.write_table()

    def _take_edits(self) -> None:
        path, digest = self.table.path, digest_of(self.table.path)
        with self.lock:
            is_taken = digest == self.store.database.setting("edited table")
        if not is_taken:  # it was, if another program then kept it from being renamed
            try:
                rows = read_rows(path)
            except FieldmarkError as error:
                logger.warning(f"Note: no label was taken from the edited table. {error}")
                rows = []
            with self.lock:
                ids = self._first_ids
                if self.table.rows is not None:
                    places = (row.place for row in self.table.rows)
                    ids = {(p.path, p.photo.box): self.photos.id_of(p) for p in places}
                take_edits(self.store, self.photos, rows, self._written, ids, path)
                self.store.database.remember("edited table", digest)
            if rows:
                self.relist()
        self.table.set_aside()
        with self.lock:
            self.store.database.remember("edited table", None)

    def _entries(self) -> tuple[int, list[LabelRow]]:
        with self.lock:
            step, answers, classes = self.store.step, dict(self.store.answers), self.store.history
            items, drawn = self.items, set(self.audits.random())
        records, entries = self.photos.records, []
        for number, answer in yielding(answers.items()):
            item = items.by_id.get(items.item_of.get(number, 0))
            if answer.code > 0 and item:
                label, split = classes.names[classes.follow(answer.code)], records[number].split
                sampling = RANDOM if item.id in drawn else answer.sampling
                group = item.group or records[number].group
                rows = [
                    LabelRow(place, label, place.photo.group or group, split, sampling)
                    for place in item.members.get(number, ())
                ]
                # New rows at every write would soon cause a full garbage collection, of 0.5 s.
                if rows != self._rows.get(number):
                    self._rows[number] = rows
                entries += self._rows[number]
        entries.sort(key=lambda entry: entry.place.path)
        return step, entries

    def _use(self, listed: list[Place]) -> None:
        listing = self._listing
        with self.lock:
            items = Items(self.store, self.photos, listed)
            items.fill(listing.by, self._times, self.seed, listing.review_keys)
            self.items = items
            self.encoding.use(items)
            self._attend_to(self.store.answers)
            records = self.photos.records.items()
            self._test = np.array([n for n, each in records if each.split == "test"], np.int64)
            self._tell_problems()

    def _tell_problems(self) -> None:
        """Name the photos that are left out, each once."""
        with self.lock:
            missing = [path for path in self.items.missing if path not in self._told]
            unreadable = {p: why for p, why in self.items.unreadable.items() if p not in self._told}
            self._told.update(missing, unreadable)
        if missing:
            logger.warning(
                f"Note: cannot find {pluralise(len(missing), 'labelled photo')}: "
                f"{truncate_list(missing, 3)}. Each label is kept, and returns to "
                f"{self.table.path.name} with its photo."
            )
        if reasons := [why if p in why else f"{p}: {why}" for p, why in unreadable.items()]:
            listed = truncate_list(reasons, 10, "\n  ")
            logger.warning(f"Note: cannot read {pluralise(len(reasons), 'photo')}:\n  {listed}")

    def _on_change(self) -> None:
        self._tell_problems()
        self._writer.wake()

    def _is_fitted(self, fit: Fit | None, growth: float = 1) -> bool:
        if fit is None:
            return not self.encoding.count
        is_same = (fit.step, fit.version) == (self.store.step, self.encoding.version)
        return is_same and self.encoding.count <= growth * fit.count

    def _refit(self) -> Fit | None:
        with self._fit_lock:
            with self.lock:
                if self._is_fitted(self.last_fit):
                    return self.last_fit
                step, version, classes = self.store.step, self.encoding.version, self.store.history
                ids = self.encoding.ids
                features, codes = self.encoding.features[: len(ids)], self.store.codes(ids)
                codes[np.isin(ids, self._test)] = UNLABELLED  # test photos influence no choice
            numbers = np.zeros(classes.last_id + 1, np.int64)
            numbers[list(classes.names)] = np.arange(len(classes.names))
            others = np.where(codes == NONE, NONE, UNLABELLED)
            labels = torch.from_numpy(np.where(codes > 0, numbers[codes.clip(0)], others))
            prior = self._pretrained.prior(classes)
            learner = Learner(features, labels, len(classes.names), prior, self.seed)
            self.last_fit = Fit(learner, len(ids), list(classes.names), step, version)
            self._fitter.error = None
            return self.last_fit

    def _attend_to(self, photos: Iterable[int]) -> None:
        """Encode these answered photos next, and note their appearance when there is time."""
        items, appearances, ids = self.items, self.photos.appearances, []
        for number in photos:
            if item := items.by_id.get(items.item_of.get(number, 0)):
                ids.append(item.id)
                digest = self.photos.records[number].digest
                if number in item.members and digest not in appearances.known:
                    appearances.queue[digest] = item.members[number][0]
        self.encoding.hasten(ids)
