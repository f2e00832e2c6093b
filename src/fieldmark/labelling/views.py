"""Reads a session: which items a question may be answered with, and how each is shown."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from numbers import Integral
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fieldmark.data.boxes import PhotoRef, with_box
from fieldmark.errors import FieldmarkError
from fieldmark.labelling.files import Place, places_of
from fieldmark.labelling.learner import NONE, UNLABELLED
from fieldmark.labelling.results import LabellingStatus, State, Suggestion
from fieldmark.labelling.session import Fit, Session
from fieldmark.labelling.store import SKIPPED
from fieldmark.runs.files import user_path

Photo = str | PathLike[str] | PhotoRef | Suggestion | int

_STATES: dict[int, State] = {UNLABELLED: "unlabelled", NONE: "none", SKIPPED: "skipped"}
_POOL_FACTOR, _POOL_SECONDS = 10, 10


class Views:
    """Its methods take the lock themselves, and are called without it."""

    def __init__(self, session: Session, is_relative: bool) -> None:
        """`is_relative`: paths are shown from the working folder, as they were typed."""
        self._session = session
        self._is_relative = is_relative
        self._shown: dict[str, int] = {}  # the id at each path shown, which a move may outdate

    def ids(self, photos: Iterable[Photo]) -> list[int]:
        """Each photo's item, or its own id if it has vanished."""
        session, photos = self._session, list(photos)
        refs = {
            i: _as_ref(p) for i, p in enumerate(photos) if not isinstance(p, Suggestion | Integral)
        }
        places = dict(zip(refs, places_of(refs.values()), strict=True))

        def are_listed() -> bool:
            return all(self._is_listed(place) for place in places.values() if place.status)

        if not are_listed():
            session.relist(unless=are_listed)
        with session.lock:
            session.check_open()
            items = session.items
            pending = (number for p in places.values() for number in items.pending_at(p.path))
            session.encoding.hasten([item.id for item in items.identify(pending)])
            found = []
            for index, photo in enumerate(photos):
                if index in places:
                    number = self._id_at(places[index])
                else:
                    number = photo.id if isinstance(photo, Suggestion) else int(photo)  # type: ignore[arg-type]
                if number not in session.photos.records:
                    raise FieldmarkError(f"There is no photo with the id {number}.")
                found.append(number)
            session.encoding.hasten([item.id for item in items.look_for(found)])
            found = [items.item_of.get(number, number) for number in found]
            session.encoding.hasten(found)
            return found

    def members(self, number: int) -> list[int]:
        """The ids under which an item's answer is stored. The caller holds the lock."""
        item = self._session.items.by_id.get(number)
        return [*dict.fromkeys([number, *(item.members if item else ())])]

    def mask(self, fit: Fit, codes: Sequence[int], exclude: Iterable[int] = ()) -> Tensor:
        """The fit's rows that now have one of these codes, without those of an audit."""
        session = self._session
        with session.lock:
            encoding = session.encoding
            ids = encoding.ids[: fit.count]
            mask = np.isin(session.store.codes(ids), codes) & (ids > 0)
            rows = map(encoding.row_of.get, (*exclude, *session.audits.waiting()))
            mask[[row for row in rows if row is not None and row < fit.count]] = False
            return torch.from_numpy(mask)

    def row(self, fit: Fit | None, number: int) -> int | None:
        row = self._session.encoding.row_of.get(number)
        return row if fit and row is not None and row < fit.count else None

    def ids_of(self, rows: Sequence[int]) -> list[int]:
        with self._session.lock:
            return self._session.encoding.ids[list(rows)].tolist()

    def wait_for_pool(self, count: int) -> None:
        """Wait a while for enough to choose from, and in any case for something."""
        session = self._session

        def has_some() -> bool:
            ids = session.encoding.ids
            is_open = session.store.codes(ids[ids > 0]) == UNLABELLED
            return int(is_open.sum()) >= count + len(session.audits.waiting())

        enough = _POOL_FACTOR * (len(session.store.answers) + count)
        session.wait(lambda: session.encoding.count >= enough, _POOL_SECONDS)
        session.wait(has_some)

    def ask(self, choose: Callable[[Fit], Iterable[int]], wait: bool) -> list[Suggestion]:
        """Show the items that `choose` gives. With `wait`, it chooses again if some have moved."""
        session = self._session
        session.check_open()
        fit = session.fit(wait)
        ids = list(choose(fit)) if fit else []
        if wait and self.follow_moves(ids) and (fit := session.fit(wait)):
            ids = list(choose(fit))
        return self.show(ids, fit)

    def follow_moves(self, ids: Sequence[int]) -> bool:
        def places() -> list[Place]:
            with self._session.lock:
                items = filter(None, map(self._session.items.by_id.get, ids))
                return [place for item in items for place in item.places]

        return self._session.follow_moves(places)

    def show(self, ids: Iterable[int], fit: Fit | None) -> list[Suggestion]:
        """Those of the items that are still there. Without a fit they have no guess."""
        session, shown = self._session, []
        with session.lock:
            names, hidden = session.store.classes, session.audits.waiting()
            if fit:
                guesses, confidences = fit.learner.guesses.numpy(), fit.learner.confidences.numpy()
            for item in filter(None, map(session.items.by_id.get, ids)):
                row, label, code = self.row(fit, item.id), None, session.store.code(item.id)
                if fit and row is not None and item.id not in hidden and guesses[row] >= 0:
                    label = names.get(session.class_now(fit.classes[guesses[row]]))
                photos = item.photos
                suggestion = Suggestion(
                    id=item.id,
                    path=self.typed(photos[0].path),
                    label=label,
                    confidence=None if label is None else float(confidences[row]),
                    answer=names.get(code),
                    state=_STATES.get(code, "labelled"),
                    box=photos[0].box,
                    group=item.group,
                    photos=photos,
                )
                shown.append(suggestion)
                self._shown[with_box(item.places[0].path, suggestion.box)] = item.id
        return shown

    def doubted(self, fit: Fit, count: int) -> list[Suggestion]:
        """With the guess of a head that was fitted without the photo."""
        session = self._session
        doubts = fit.learner.doubted(fit.count, torch.ones(fit.count, dtype=torch.bool))
        found: list[Suggestion] = []
        with session.lock:
            for row, index, probability in doubts:
                if len(found) == count:
                    break
                number = int(session.encoding.ids[row])
                answer = session.store.answers.get(number)
                name = session.store.classes.get(session.class_now(fit.classes[index]))
                if answer and answer.code > 0 and answer.step <= fit.step and not answer.is_repeat:
                    shown = (each for each in self.show([number], None) if each.answer != name)
                    found += (replace(each, label=name, confidence=probability) for each in shown)
        return found

    def typed(self, path: Path) -> str:
        return str(path).removeprefix(f"{Path.cwd()}{os.sep}" if self._is_relative else "")

    def review_ids(self) -> list[int]:
        """The unlabelled items that were set aside, but for an audit's."""
        session = self._session
        with session.lock:
            items = session.items
            of_sort = session.store.to_review & items.by_id.keys()
            wanted = ((items.to_review & items.by_id.keys()) | of_sort) - set(
                session.audits.waiting()
            )
            ids = np.fromiter(wanted, np.int64, len(wanted))
            return ids[session.store.codes(ids) == UNLABELLED].tolist()

    def status(self) -> LabellingStatus:
        session = self._session
        session.check_open()
        session.poll()
        rest = session.rest(wait=False)
        with session.lock:
            store, items, fit = session.store, session.items, session.last_fit
            tally = np.bincount(
                store.codes(items.ids) - SKIPPED, minlength=store.history.last_id + 4
            )
            counts = {name: int(tally[number - SKIPPED]) for number, name in store.classes.items()}
            has_guesses = (rest.guesses > 0).any()
            return LabellingStatus(
                total=len(items),
                encoded=len(session.encoding.row_of),
                labelled=sum(counts.values()),
                none=int(tally[NONE - SKIPPED]),
                skipped=int(tally[0]),
                to_review=len(self.review_ids()),
                counts=counts,
                unreadable=dict(items.unreadable),
                missing=tuple(items.missing),
                expected_error=1 - float(rest.confidences.mean()) if has_guesses else None,
                audit=session.audits.result(),
                is_encoding=not (session.encoding.is_done or session.encoding.error),
                is_fitting=fit.step != store.step if fit else session.encoding.count > 0,
                error=str(session.error) or repr(session.error) if session.error else None,
                step=store.step,
            )

    def _is_listed(self, place: Place) -> bool:
        return any(each.status == place.status for each in self._boxes_at(place))

    def _boxes_at(self, place: Place) -> list[Place]:
        at = self._session.items.at
        return [*(at.get(place.path) or at.get(os.path.realpath(place.path), {})).values()]

    def _id_at(self, place: Place) -> int:
        session, box = self._session, place.photo.box
        boxes = self._boxes_at(place)
        if not boxes and (shown := self._shown.get(with_box(place.path, box))):
            return shown
        matches = [each for each in boxes if each.photo.box == box] or ([] if box else boxes)
        if not matches:
            raise FieldmarkError(
                f"{place.photo} is not among the photos of this labelling. Give its path "
                "in full or from the working folder, as `suggest` does."
            )
        numbers = {session.photos.id_of(each) or 0 for each in matches}
        if 0 in numbers:
            raise FieldmarkError(f"Cannot read {place.photo}. Check its path and permissions.")
        if len({session.items.item_of.get(number, number) for number in numbers}) > 1:
            raise FieldmarkError(
                f"{place.photo} has {len(matches)} boxes. Give the Suggestion in place of its "
                "path, or a PhotoRef with the box."
            )
        return min(numbers)


def _as_ref(photo: Photo) -> PhotoRef:
    return photo if isinstance(photo, PhotoRef) else PhotoRef(user_path(photo))  # type: ignore[arg-type]
