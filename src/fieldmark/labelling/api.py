"""`Labelling`: what the labelling page does, without the page."""

import atexit
import gc
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch

from fieldmark import progress
from fieldmark.data.boxes import PhotoRef
from fieldmark.data.layouts import Data
from fieldmark.data.names import pluralise
from fieldmark.errors import FieldmarkError
from fieldmark.evaluation.acceptance import check_max_error
from fieldmark.inference.model import Model
from fieldmark.labelling.audit_results import AuditPlan
from fieldmark.labelling.classes import class_name
from fieldmark.labelling.finishing import train_on_labels
from fieldmark.labelling.learner import NONE, UNLABELLED
from fieldmark.labelling.opening import open_session
from fieldmark.labelling.results import ConflictError, LabellingStatus, Suggestion
from fieldmark.labelling.session import Fit, Session
from fieldmark.labelling.sorting import LabellingSummary, sort_labelling
from fieldmark.labelling.store import SKIPPED
from fieldmark.labelling.views import Photo, Views
from fieldmark.progress import Callback
from fieldmark.runs.files import user_path
from fieldmark.runs.run import Run

__all__ = ["Labelling", "LabellingStatus", "Suggestion"]

# By folder. A finalizer could not close a session, since it may run in the session's threads.
_open: dict[Path, tuple["weakref.ref[Labelling]", Session]] = {}


class Labelling:
    """Labels an archive, learns from every answer, and asks about what is most worth asking.

    Photos are encoded in the background, and are only read. Threads may share it. Where a method
    takes a photo, that is a path, a `PhotoRef`, a `Suggestion` or its `id`. With `wait=False` a
    change is still stored before the call returns, but the suggestions and labels.csv follow in
    the background.

    Args:
        photos: A folder, a table, or a list of those or of files. A table's labels are taken in.
        out: The folder for labels.sqlite and labels.csv. An earlier labelling there goes on.
        classes: Class names, or a file of them.
        labels: People's labels so far, in any layout that `train` reads. The output of `predict`
            gives no labels, only its photos to review.
        model: A trained model, which brings its encoder, its classes and its guesses.
        backbone: The encoder. By default the one last used in `out`; at first siglip2-base if
            `classes` is given, and otherwise dinov2-small.
        architecture: The model that a plain weights file is for.
        size: The side of the backbone's input, in pixels.
        boxes: A file of boxes to label in place of whole photos, or "off" to ignore a table's.
        by: "group" gives one label to each group or burst, and "photo" to none. By default a
            table's groups get one, unless labels differ within any.
        device: auto, cpu, mps, cuda or cuda:N.
        seed: Decides the order of encoding, the suggestions and the audit's draw.
        quiet: Log nothing.

    Attributes:
        out: The folder, as an absolute path.
        id: A random name for the labelling in that folder.

    Example:
        >>> with fieldmark.Labelling("archive/", "labels/", classes=["oak", "elm"]) as labelling:
        ...     batch = labelling.suggest(24)
        ...     labelling.assign({each.path: "oak" for each in batch})
    """

    def __init__(
        self,
        photos: str | PathLike[str] | Iterable[str | PathLike[str] | PhotoRef],
        out: str | PathLike[str],
        *,
        classes: str | PathLike[str] | Sequence[str] | None = None,
        labels: Data | None = None,
        model: Model | str | PathLike[str] | None = None,
        backbone: str | PathLike[str] | None = None,
        architecture: str | None = None,
        size: int | None = None,
        boxes: str | PathLike[str] | None = None,
        by: Literal["photo", "group"] | None = None,
        device: str = "auto",
        seed: int = 0,
        quiet: bool = False,
    ) -> None:
        self.out: Path = user_path(out).absolute()
        self._quiet = quiet
        encoder = {"model": model, "backbone": backbone, "architecture": architecture, "size": size}
        options: dict[str, Any] = {"boxes": boxes, "by": by, "device": device, "seed": seed}
        with progress.quiet_logging(quiet):
            _close_abandoned(self.out.resolve())
            self._session = open_session(
                photos, self.out, classes=classes, labels=labels, encoder=encoder, **options
            )
        is_relative = isinstance(photos, str | PathLike) and not user_path(photos).is_absolute()
        self._views = Views(self._session, is_relative)
        self._store = self._session.store
        self.id: str = self._store.id
        _open[self.out.resolve()] = weakref.ref(self), self._session

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the background work, bring labels.csv up to date, and let go of the folder."""
        with progress.quiet_logging(self._quiet):
            self._session.close()
        for folder, (_, session) in list(_open.items()):
            if session is self._session:
                _open.pop(folder, None)

    @property
    def classes(self) -> list[str]:
        """The class names, in the order in which they were added."""
        return list(self._store.classes.values())

    @property
    def labels(self) -> dict[str | PhotoRef, str]:
        """People's labels, as labels.csv has them: by path, or by `PhotoRef` for a box."""
        with self._call():
            _, entries = self._session.entries()
        photos = ((entry.place.photo, entry.label) for entry in entries)
        return {
            PhotoRef(photo.path, photo.box) if photo.box else self._views.typed(photo.path): label
            for photo, label in photos
        }

    @property
    def step(self) -> int:
        """The number of the newest step. Every change is a step, and so is an undo."""
        return self._store.step

    def status(self) -> LabellingStatus:
        """Count what is done and what is left. It never waits."""
        return self._views.status()

    def wait(self) -> None:
        """Return when every photo is encoded.

        Raises:
            FieldmarkError: If the encoding failed.
        """
        self._session.wait()

    def suggest(self, count: int = 24, *, wait: bool = True) -> list[Suggestion]:
        """Return the unlabelled photos that are most worth labelling, of any classes.

        While the encoding runs, it waits up to ten seconds for enough photos to choose from. The
        photos that an audit waits for come only when no others are left, and have no guess.
        """

        def choose(fit: Fit) -> list[int]:
            available = self._views.mask(fit, [UNLABELLED])
            if available.any() or not self._session.encoding.is_done:
                return self._views.ids_of(fit.learner.suggest(count, available))
            with self._session.lock:
                audits = self._session.audits
                waiting = len(audits.waiting())
                return audits.draw(min(count, waiting)) if waiting else []

        return self._ask(choose, count, wait, needs_pool=True)

    def page(
        self,
        count: int = 24,
        *,
        label: str | None = None,
        exclude: Iterable[Suggestion | int] = (),
        skipped: bool = False,
        wait: bool = True,
    ) -> list[Suggestion]:
        """Return unlabelled photos that share one suggested label, or look alike and have none.

        Args:
            count: How many at most.
            label: The class to ask about. By default the one that is most worth it.
            exclude: The photos that are on show already, or their ids.
            skipped: Offer the skipped photos in place of the others.
            wait: As for `suggest`.
        """
        wanted = None if label is None else self._store.class_id(label)
        excluded = [each.id if isinstance(each, Suggestion) else each for each in exclude]
        shared = None

        def choose(fit: Fit) -> list[int]:
            nonlocal shared
            if wanted is not None and wanted not in fit.classes:
                return []
            available = self._views.mask(fit, [SKIPPED if skipped else UNLABELLED], excluded)
            index = None if wanted is None else fit.classes.index(wanted)
            shared, rows = fit.learner.page(count, available, index)
            return self._views.ids_of(rows)

        found = self._ask(choose, count, wait, needs_pool=not skipped)
        if shared is None:  # the photos may be of a new class, so their own guesses would mislead
            return [replace(each, label=None, confidence=None) for each in found]
        return found

    def item(self, photo: Photo) -> Suggestion:
        """Return a photo as it stands now, at its present path."""
        with self._call():
            self._views.follow_moves(ids := self._views.ids([photo]))
            shown = self._views.show(self._views.ids(ids), self._session.last_fit)
        if not shown:
            raise FieldmarkError(f"The photo {photo} has vanished, or cannot be read.")
        return shown[0]

    def similar(self, photo: Photo, count: int = 24, *, wait: bool = True) -> list[Suggestion]:
        """Return the unlabelled photos that look most like this one."""
        number = self._id(photo)

        def choose(fit: Fit) -> list[int]:
            if (row := self._views.row(fit, number)) is None:
                return []
            among = self._views.mask(fit, [UNLABELLED, SKIPPED])
            return self._views.ids_of(fit.learner.nearest(row, count, among))

        return self._ask(choose, count, wait)

    def examples(
        self, label: str | None, count: int = 24, *, near: Photo | None = None, wait: bool = True
    ) -> list[Suggestion]:
        """Return photos that people gave this label: the most typical, or those most like `near`.

        None gives those answered with "none of these".
        """
        code = NONE if label is None else self._store.class_id(label)
        number = None if near is None else self._id(near)

        def choose(fit: Fit) -> list[int]:
            ranked = []
            if code in fit.classes:
                row = None if number is None else self._views.row(fit, number)
                ranked = self._views.ids_of(
                    fit.learner.examples(fit.classes.index(code), count, row)
                )
            with self._session.lock:
                ids = self._session.items.ids
                members = ids[self._store.codes(ids) == code].tolist()
            # The learner does not know the newest answers, nor test photos.
            ranked = [each for each in ranked if self._store.code(each) == code]
            return [each for each in dict.fromkeys([*ranked, *members]) if each != number][:count]

        return self._ask(choose, count, wait)

    def likely(self, photo: Photo, top: int = 5, *, wait: bool = True) -> list[tuple[str, float]]:
        """Return a photo's likeliest classes with their probabilities; none during its audit."""
        _check_count(top)
        number, session = self._id(photo), self._session
        with self._call():
            fit = session.fit(wait)
        with session.lock:
            row = self._views.row(fit, number)
            if fit is None or row is None or number in session.audits.waiting():
                return []
        names, totals = self._store.classes, dict[str, float]()
        for index, probability in fit.learner.likely(row, top):
            if name := names.get(session.class_now(fit.classes[index])):
                totals[name] = totals.get(name, 0) + probability  # two may have been merged since
        return sorted(totals.items(), key=lambda each: -each[1])

    def doubted(self, count: int = 24, *, wait: bool = True) -> list[Suggestion]:
        """Return labelled photos whose `answer` the other labels contradict, the worst first.

        `label` is the likelier class. A photo that is answered again is not doubted again.
        """
        _check_count(count)
        with self._call():
            if (fit := self._session.fit(wait)) is None:
                return []
            return self._views.doubted(fit, count)

    def to_review(self, count: int = 24, *, wait: bool = True) -> list[Suggestion]:
        """Return unlabelled photos that `sort` or `predict --max-error` set aside."""
        encoding = self._session.encoding

        def rows() -> list[int]:
            return [encoding.row_of[n] for n in self._views.review_ids() if n in encoding.row_of]

        def choose(fit: Fit) -> list[int]:
            among = np.zeros(fit.count, bool)
            with self._session.lock:
                among[[row for row in rows() if row < fit.count]] = True
            return self._views.ids_of(fit.learner.suggest(count, torch.from_numpy(among)))

        _check_count(count)
        if wait:
            self._session.wait(lambda: len(rows()) >= count)
        return self._ask(choose, count, wait)

    def assign(
        self,
        answers: Mapping[Any, str | None],
        *,
        request: str | None = None,
        since: int | None = None,
        wait: bool = True,
    ) -> int:
        """Store a label for each photo: all of them, or after an error none.

        Args:
            answers: A class name for each photo, or None for "none of these". A new name adds a
                class. A photo's exact copies and the rest of its group get the same.
            request: A unique token. A call that repeats it stores nothing again.
            since: The `step` at which the caller saw these photos. An answer given after it is
                then not overridden, and a class that was renamed after it is found by its old name.
            wait: Also rewrite labels.csv before returning.

        Returns:
            The step, which `undo` takes.

        Raises:
            FieldmarkError: If a photo is unknown, a name is blank, photos that share a label get
                different ones, or another answer is in the way.
        """
        if not isinstance(answers, Mapping):
            raise FieldmarkError("Give assign a dict with a class name for each photo.")
        names = [NONE if name is None else class_name(name) for name in answers.values()]
        with self._call():
            ids, chosen = self._views.ids(answers), dict[int, str | int]()
            for photo, number, name in zip(answers, ids, names, strict=True):
                if chosen.setdefault(number, name) != name:
                    raise FieldmarkError(
                        f"{getattr(photo, 'path', photo)} is a copy of another of these photos, or "
                        "in its group, so they share one label. Give them the same."
                    )
            with self._session.lock:
                if step := self._store.step_of(request):
                    return step
                find = partial(self._store.history.find, since=since)
                if since is not None:
                    self._check_conflicts(chosen, find, since)
                pairs = chosen.items()
                values = {each: name for n, name in pairs for each in self._views.members(n)}
                step = self._store.answer(values, "assign", find, request=request)
            self._session.after_change(values, wait)
        return step

    def skip(
        self, photos: Photo | Iterable[Photo], *, request: str | None = None, wait: bool = True
    ) -> int:
        """Stop suggesting these photos, and return the step. One that has a label keeps it."""
        is_one = isinstance(photos, str) or not isinstance(photos, Iterable)
        with self._call():
            ids = self._views.ids([photos] if is_one else photos)  # type: ignore[arg-type, list-item]
            with self._session.lock:
                if step := self._store.step_of(request):
                    return step
                open_ids = [n for n in ids if self._store.code(n) == UNLABELLED]
                values = {each: SKIPPED for n in open_ids for each in self._views.members(n)}
                step = self._store.answer(values, "skip", self._store.history.find, request=request)
            self._session.after_change((), wait)
        return step

    def undo(self, step: int | None = None, *, wait: bool = True) -> list[Suggestion]:
        """Take back a step, by default the newest that still stands, and return its photos."""
        with self._call():
            with self._session.lock:
                photos = self._store.undo(step)
                ids = [*dict.fromkeys(self._session.items.item_of.get(n, n) for n in photos)]
            self._session.after_change(photos, wait)
            return self._views.show(ids, self._session.last_fit)

    def add_class(self, name: str, *, wait: bool = True) -> int:
        """Add a class unless it is there, and return the step."""
        return self._change(lambda: self._store.add_classes([name]), wait)

    def rename_class(self, old: str, new: str, *, wait: bool = True) -> int:
        """Give a class a name that no other has, and return the step."""
        return self._change(lambda: self._store.rename(old, new), wait)

    def merge_classes(self, source: str, target: str, *, wait: bool = True) -> int:
        """Give the photos of `source` the label `target`, remove `source`, and return the step."""
        return self._change(lambda: self._store.merge(source, target), wait)

    def audit(
        self, count: int = 100, *, max_error: float | None = None, wait: bool = True
    ) -> list[Suggestion]:
        """Return photos drawn at random, without their guesses. `status().audit` has the result.

        Answer them with `assign`, in their order. A later call goes on with the same audit. It
        begins a new one, of new guesses, for another `max_error` or after many other labels.

        Args:
            count: How many at most. Those that still wait for an answer come first.
            max_error: The goal, such as 0.02. The audit then covers only the guesses that are sure
                enough for it. Without one it covers all, and also calibrates `train`.
            wait: First wait until every photo is encoded. An audit covers only those that are.

        Raises:
            FieldmarkError: If no guess is sure enough for `max_error`.
        """
        _check_count(count)
        if max_error is not None:
            check_max_error(max_error)
            max_error = float(max_error)
        session, encoding = self._session, self._session.encoding

        def continues() -> bool:
            with session.lock:
                encoded = len(encoding.row_of) if encoding.is_done else None
                return session.audits.continues(max_error, encoded)

        with self._call():
            if not count:
                return []
            if wait:
                session.wait()
            rest = None if continues() else session.rest()
            with session.lock:
                # Another thread may have begun an audit while the head was fitted.
                if rest is not None and not continues():
                    session.audits.start(*rest, max_error, len(encoding.row_of))
                ids = session.audits.draw(count)
            if wait and self._views.follow_moves(ids):
                session.wait()
                with session.lock:
                    ids = session.audits.draw(count)
            return self._views.show(ids, None)

    def plan_audit(self, max_error: float, *, wait: bool = True) -> AuditPlan:
        """Estimate how many photos a new audit with this goal would cover, and at what effort."""
        check_max_error(max_error)
        with self._call():
            rest = self._session.rest(wait)
            with self._session.lock:
                return self._session.audits.plan(*rest, max_error)

    def train(
        self,
        out: str | PathLike[str] | None = None,
        *,
        callback: Callback | None = None,
        **settings: Any,
    ) -> Run:
        """Train a model on the labels so far. An earlier one stays until the new one is whole.

        Args:
            out: The run folder. By default `run` in the labelling's folder.
            callback: Receives the progress. An exception from it stops the training.
            **settings: Those of `fieldmark.train`. The backbone is by default the labelling's.

        Raises:
            FieldmarkError: If fewer than two classes have labelled photos.
        """
        folder = None if out is None else user_path(out).absolute()
        with self._call():
            return train_on_labels(self._session, folder, callback, settings)

    def sort(
        self,
        out: str | PathLike[str] | None = None,
        *,
        link: bool = False,
        max_error: float | None = None,
        callback: Callback | None = None,
    ) -> LabellingSummary:
        """Copy each photo to its class's folder, and write predictions.csv beside labels.csv.

        The class is a person's label; or else the guess of an audit that shows `max_error`; or
        else the trained model's label, if it accepts that. The others go to `_review`.

        Args:
            out: The folder of class folders. By default `sorted` in the labelling's folder.
            link: Make symbolic links in place of copies.
            max_error: By default the last audit's goal, or else 0.05.
            callback: Its `on_progress` is called throughout. An exception from it stops the sort.
        """
        if max_error is not None:
            check_max_error(max_error)
        folder = None if out is None else user_path(out).absolute()
        with self._call(), progress.using(progress.callbacks, [callback] if callback else []):
            return sort_labelling(self._session, folder, link, max_error)

    @contextmanager
    def _call(self) -> Iterator[None]:
        self._session.check_open()
        with progress.quiet_logging(self._quiet):
            yield

    def _id(self, photo: Photo) -> int:
        with self._call():
            return self._views.ids([photo])[0]

    def _ask(
        self, choose: Callable[[Fit], list[int]], count: int, wait: bool, needs_pool: bool = False
    ) -> list[Suggestion]:
        _check_count(count)
        with self._call():
            if wait and needs_pool:
                self._views.wait_for_pool(count)
            return self._views.ask(choose, wait) if count else []

    def _change(self, change: Callable[[], int], wait: bool) -> int:
        with self._call():
            with self._session.lock:
                step = change()
            self._session.after_change((), wait)
        return step

    def _check_conflicts(
        self, answers: Mapping[int, str | int], find: Callable[[str], int | None], since: int
    ) -> None:
        conflicts = [
            number
            for number, name in answers.items()
            if (answer := self._store.answers.get(number))
            and answer.is_decided
            and answer.step > since
            and self._store.code(number) != (find(name) if isinstance(name, str) else name)
        ]
        if conflicts:
            error = ConflictError(
                f"{pluralise(len(conflicts), 'photo')} got another answer meanwhile, so nothing "
                "was stored. Look at them again."
            )
            error.photos = conflicts
            raise error


def _close_abandoned(folder: Path) -> None:
    """Free a folder whose labelling was not closed, if nothing refers to that any more."""
    if found := _open.get(folder):
        gc.collect()
        if found[0]() is None:
            found[1].close()


@atexit.register
def _close_all() -> None:
    for _, session in list(_open.values()):
        session.close()


def _check_count(count: object) -> None:
    if not isinstance(count, Integral) or int(count) < 0:
        raise FieldmarkError(f"Give a whole number of 0 or more, such as 24, not {count!r}.")
