"""People's answers and their history. Each change is one step, and one transaction."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fieldmark.data.dataset import CHOSEN
from fieldmark.data.splits import MAX_CLASSES
from fieldmark.errors import FieldmarkError, suggest
from fieldmark.labelling.classes import Classes, class_name
from fieldmark.labelling.database import LabelDatabase
from fieldmark.labelling.learner import NONE, UNLABELLED

SKIPPED = -3
GIVEN = "given"  # the action of a step that took in `classes`, `labels` or a model's classes

_ANSWERS = """
SELECT photo, code, step, sampling, is_repeat FROM answers JOIN steps ON step = id
WHERE undone_by IS NULL {} ORDER BY photo, step
"""
_CHANGED = """
SELECT photo, max(coalesce(undone_by, step)) FROM answers JOIN steps ON step = id GROUP BY photo
"""


class Answer(NamedTuple):
    """The latest word on a photo."""

    code: int  # a class's id as it was then, or UNLABELLED, NONE or SKIPPED
    step: int
    sampling: str  # how the photo came to be labelled: CHOSEN, RANDOM, or "" if that is unknown
    is_repeat: bool  # it had a label before, so someone has looked twice

    @property
    def is_decided(self) -> bool:
        return self.code > 0 or self.code == NONE


class Store:
    """The answers in memory, which change only after their commit. Callers take turns."""

    def __init__(self, database: LabelDatabase) -> None:
        self.database = database
        self.id: str = database.setting("id") or secrets.token_hex(8)
        database.remember("id", self.id)
        self.to_review = {photo for (photo,) in database.read("SELECT * FROM set_aside")}
        self._read()

    def _read(self) -> None:
        database = self.database
        self.step: int = database.read("SELECT coalesce(max(id), 0) FROM steps")[0][0]
        self.answers: dict[int, Answer] = {}
        self.changed: dict[int, int] = dict(database.read(_CHANGED))  # by photo: the last step
        self._codes = np.full(1, UNLABELLED)  # by photo; the last stands for all that follow
        self._use(Classes(database))
        self._load(database.read(_ANSWERS.format("")))

    @property
    def classes(self) -> dict[int, str]:
        return self.history.names

    def follow(self, number: int) -> int:
        return self.history.follow(number)

    def code(self, photo: int) -> int:
        answer = self.answers.get(photo)
        return self.follow(answer.code) if answer else UNLABELLED

    def codes(self, photos: ArrayLike) -> NDArray[np.int64]:
        """Each photo's class as it is now, or UNLABELLED, NONE or SKIPPED."""
        codes = self._codes.take(np.asarray(photos, np.int64), mode="clip")
        return self._followed[codes - SKIPPED]

    def class_id(self, name: str) -> int:
        if (number := self.history.find(name := class_name(name))) is None:
            raise FieldmarkError(f"There is no class '{name}'.{suggest(name, self.history.ids)}")
        return number

    def step_of(self, request: str | None) -> int | None:
        """The step that a client's token has made already."""
        rows = self.database.read("SELECT id FROM steps WHERE request = ?", request)
        return rows[0][0] if rows else None

    def earlier_codes(self, photo: int) -> set[int]:
        """Every answer that the photo has ever had, undone or not."""
        rows = self.database.read("SELECT code FROM answers WHERE photo = ?", photo)
        return {self.follow(code) for (code,) in rows}

    def given(self) -> dict[int, tuple[int, str]]:
        """The step and the name with which a table last labelled each photo."""
        query = "SELECT photo, step, name FROM answers JOIN steps ON step = id WHERE action = ?"
        rows = self.database.read(f"{query} ORDER BY step", GIVEN)
        return {photo: (step, name) for photo, step, name in rows}

    def answer(
        self,
        answers: Mapping[int, str | int],
        action: str,
        find: Callable[[str], int | None],
        *,
        request: str | None = None,
        sampling: Mapping[int, str] | None = None,
    ) -> int:
        """Store a class name or a negative code for each photo, and return the step.

        A name for which `find` gives no class adds one.
        """
        names = dict.fromkeys(each for each in answers.values() if isinstance(each, str))
        ids = {name: number for name in names if (number := find(name))}
        new = [name for name in names if name not in ids]
        ids |= dict(zip(new, self._new_ids(len(new)), strict=True))
        rows, step = [], self.step + 1
        for photo, value in answers.items():
            before = self.answers.get(photo)
            drawn = sampling[photo] if sampling else CHOSEN
            is_repeat = bool(before and before.is_decided)
            if before and is_repeat:
                drawn = before.sampling  # a correction does not change how the photo was found
            code, name = (ids[value], value) if isinstance(value, str) else (value, None)
            rows.append((photo, code, step, drawn, is_repeat and action != GIVEN, name))
        with self._step(action, request, [(ids[name], name, None) for name in new]):
            columns = "photo, code, step, sampling, is_repeat, name"
            self.database.write(f"INSERT INTO answers ({columns}) VALUES (?, ?, ?, ?, ?, ?)", rows)
        self._load([row[:-1] for row in rows])
        self.changed.update(dict.fromkeys(answers, step))
        return step

    def add_classes(self, names: Sequence[str], action: str = "add") -> int:
        """Add those that are new."""
        new = [
            name for name in dict.fromkeys(map(class_name, names)) if name not in self.history.ids
        ]
        changes = [(n, name, None) for n, name in zip(self._new_ids(len(new)), new, strict=True)]
        with self._step(action, changes=changes):
            pass
        return self.step

    def rename(self, old: str, new: str) -> int:
        number, name = self.class_id(old), class_name(new)
        if self.history.ids.get(name, number) != number:
            raise FieldmarkError(f"There is a class '{name}' already. Merge the two instead.")
        with self._step("rename", changes=[(number, name, None)]):
            pass
        return self.step

    def merge(self, source: str, target: str) -> int:
        number, into = self.class_id(source), self.class_id(target)
        if number == into:
            raise FieldmarkError(f"'{source}' cannot be merged with itself. Name another class.")
        with self._step("merge", changes=[(number, self.classes[number], into)]):
            pass
        return self.step

    def undo(self, step: int | None) -> list[int]:
        """Take back a step, by default the newest, and return the photos that it answered."""
        undoable = "SELECT id, undone_by FROM steps WHERE action NOT IN ('undo', ?) AND"
        if step is None:
            found = self.database.read(
                f"{undoable} undone_by IS NULL ORDER BY 1 DESC LIMIT 1", GIVEN
            )
        elif not (found := self.database.read(f"{undoable} id = ?", GIVEN, int(step))):
            raise FieldmarkError(f"There is no step {step} that can be undone.")
        if not found:
            return []
        step, undone_by = found[0]
        of_step = "SELECT photo FROM answers WHERE step = ?"
        photos = [photo for (photo,) in self.database.read(of_step, step)]
        if undone_by is None:
            with self._step("undo"):
                undo = "UPDATE steps SET undone_by = ? WHERE id = ?"
                self.database.write(undo, [(self.step + 1, step)])
                classes = Classes(self.database)
                rows = self.database.read(_ANSWERS.format(f"AND photo IN ({of_step})"), step)
            self._use(classes)
            for photo in photos:
                del self.answers[photo]
            self._codes[photos] = UNLABELLED
            self._load(rows)
            self.changed.update(dict.fromkeys(photos, self.step))
        return photos

    def set_aside(self, photos: Iterable[int]) -> None:
        """Replace the photos that the last sort left for review."""
        kept = set(map(int, photos))
        with self.database.transaction():
            self.database.write("DELETE FROM set_aside")
            self.database.write("INSERT INTO set_aside VALUES (?)", zip(kept))
        self.to_review = kept

    @contextmanager
    def _step(
        self,
        action: str,
        request: str | None = None,
        changes: Sequence[tuple[int, str, int | None]] = (),
    ) -> Iterator[None]:
        """A transaction with a new step. `changes` are rows of class, name and merged_into."""
        step, time = self.step + 1, datetime.now(UTC).isoformat(timespec="milliseconds")
        try:
            with self.database.transaction():
                row = step, time, action, request
                self.database.write("INSERT INTO steps VALUES (?, ?, ?, ?, NULL)", [row])
                if changes:
                    rows = ((step, *change) for change in changes)
                    self.database.write("INSERT INTO class_changes VALUES (?, ?, ?, ?)", rows)
                classes = Classes(self.database) if changes else None
                yield
        except KeyboardInterrupt:  # it is raised after the commit that it arrives in
            self._read()
            raise
        self.step = step
        if classes:
            self._use(classes)

    def _new_ids(self, count: int) -> range:
        if len(self.classes) + count > MAX_CLASSES:
            raise FieldmarkError(
                f"That would make more than {MAX_CLASSES:,} classes, which is the limit. Check "
                "that the labels are class names, or merge some."
            )
        return range(self.history.last_id + 1, self.history.last_id + 1 + count)

    def _use(self, classes: Classes) -> None:
        self.history = classes
        self._followed = np.array([*map(classes.follow, range(SKIPPED, classes.last_id + 1))])

    def _load(self, rows: Sequence[tuple[int, int, int, str, bool]]) -> None:
        needed = max((row[0] for row in rows), default=0) + 2
        if needed > len(self._codes):
            self._codes = np.pad(self._codes, (0, needed), constant_values=UNLABELLED)
        for photo, code, step, sampling, is_repeat in rows:
            self.answers[photo] = Answer(code, step, sampling, bool(is_repeat))
            self._codes[photo] = code
