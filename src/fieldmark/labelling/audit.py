"""Audits: frozen guesses, a random order in which people check them, and what that shows.

An audit stores no answer. Its result is computed from the answers as they stand, so it follows
undo, corrections and merges.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fieldmark.errors import FieldmarkError
from fieldmark.evaluation.acceptance import DELTA
from fieldmark.evaluation.confidence_sequence import (
    NO_DRAWS,
    Draws,
    delta_of_audit,
    draws_needed,
    max_wrong,
)
from fieldmark.labelling.audit_results import AuditPlan, AuditResult
from fieldmark.labelling.learner import NONE, UNLABELLED
from fieldmark.labelling.store import SKIPPED, Store

Ints = NDArray[np.int64]

_TABLES = """
CREATE TABLE IF NOT EXISTS audits (
    id INTEGER PRIMARY KEY, step INTEGER NOT NULL, labelled INTEGER NOT NULL,
    encoded INTEGER NOT NULL, max_error REAL, expected_error REAL NOT NULL, delta REAL NOT NULL,
    is_whole INTEGER NOT NULL, counted INTEGER, photos BLOB NOT NULL, guesses BLOB NOT NULL
);
CREATE TABLE IF NOT EXISTS audit_exits (
    audit INTEGER, position INTEGER, draws INTEGER NOT NULL, is_drawn INTEGER NOT NULL,
    PRIMARY KEY (audit, position)
) WITHOUT ROWID;
"""
_SKIPS = "SELECT photo FROM answers JOIN steps ON step = id WHERE code = ? AND undone_by IS NULL"
_BLOB = "<i4"
_IN_POOL = np.iinfo(np.int64).max
# The expected error of an audit's population, as a share of its goal. The answers that it takes
# grow steeply with this: twice the share takes well over twice as many.
_MARGIN = 0.25
_WORTHWHILE = 0.25  # answers for each photo that they cover
_MANY_LABELS, _GROWTH = 24, 0.1  # both must be reached for new guesses to be worth freezing


@dataclass(frozen=True)
class Audit:
    """A row of `audits`, and which photos have left its pool."""

    id: int
    step: int  # at which the guesses were frozen
    labelled: int  # items, at that step
    encoded: int
    max_error: float | None
    expected_error: float
    delta: float
    is_whole: bool  # its population is all that was unlabelled, and not only the confident part
    counted: int | None  # the draws that had counted when the next audit began
    photos: Ints  # (N,), item ids in the random order
    guesses: Ints  # (N,), class ids or UNLABELLED
    exits: Ints  # (N,), how many draws had the photo in their pool, or _IN_POOL
    is_drawn: NDArray[np.bool_]  # (N,); the others that left were labelled, skipped or gone


class Tally:
    """An audit with the answers and the photos as they are now. Masks are over its population."""

    def __init__(self, audit: Audit, store: Store, present: Ints) -> None:
        self.audit, self._store = audit, store
        self._codes = store.codes(audit.photos)
        self.is_open = (self._codes == UNLABELLED) & np.isin(audit.photos, present)
        drawn = np.flatnonzero(audit.is_drawn)
        self.waiting = audit.photos[drawn[self.is_open[drawn]]]
        # Answers after a gap do not count, or people could choose which of the draws do.
        self.counted = drawn[~np.logical_or.accumulate(self.is_open[drawn])][: audit.counted]

    @cached_property
    def guesses(self) -> Ints:
        """The frozen guesses after merges; UNLABELLED where their class was undone."""
        store, numbers = self._store, range(UNLABELLED, self.audit.guesses.max() + 1)
        followed = [n if (n := store.follow(each)) in store.classes else -1 for each in numbers]
        return np.array(followed)[self.audit.guesses - UNLABELLED]

    @cached_property
    def is_accepted(self) -> NDArray[np.bool_]:
        is_covered = self.audit.is_drawn | (self.audit.exits == _IN_POOL)
        return self.is_open & is_covered & (self.guesses > 0)

    @cached_property
    def result(self) -> AuditResult:
        audit, draws, accepted = self.audit, self._draws(), int(self.is_accepted.sum())
        goal, needed = audit.max_error, None
        error = max_wrong(draws, accepted, audit.delta) / accepted if accepted else 1.0
        passed = goal is not None and (error <= goal or not accepted)
        if goal is not None:
            forecast = draws, accepted, audit.delta, goal, audit.expected_error
            needed = 0 if passed else draws_needed(*forecast)
        return AuditResult(
            answered=len(self.counted),
            wrong=int(draws.is_wrong.sum()),
            waiting=len(self.waiting),
            accepted=accepted,
            error=error,
            confidence=1 - DELTA,
            max_error=goal,
            passed=passed,
            needed=needed,
            hopeless=goal is not None and needed is None,
        )

    def _draws(self) -> Draws:
        audit, counted = self.audit, self.counted
        differs = (audit.guesses > 0) & ((self._codes != self.guesses) | (self._codes < 0))
        is_known_wrong = differs & _is_decided(self._codes)
        # A skip stays wrong if the photo is labelled later, since its guess is on show by then.
        skips = [photo for (photo,) in self._store.database.read(_SKIPS, SKIPPED)]
        was_skipped = np.isin(audit.photos[counted], skips) & (audit.guesses[counted] > 0)

        def in_each_pool(exits: Ints) -> Ints:
            left = np.bincount(exits.clip(max=len(counted)), minlength=len(counted) + 1)
            return len(exits) - left.cumsum()[:-1]

        pools, known = in_each_pool(audit.exits), in_each_pool(audit.exits[is_known_wrong])
        return Draws(differs[counted] | was_skipped, pools, known)


class Audits:
    """A labelling's audits, of which the last is open. Callers hold the lock."""

    def __init__(self, store: Store, present: Callable[[], Ints], seed: int) -> None:
        """`present` gives the ids of the items that are there: the same array until they change."""
        self._store, self._present, self._seed = store, present, seed
        store.database.create(_TABLES)
        self._audits = [*map(self._load, store.database.read("SELECT * FROM audits ORDER BY id"))]
        self._cached: tuple[int, Ints, dict[int, Tally]] | None = None

    def waiting(self) -> set[int]:
        """The drawn items that await their answer, and so are never shown with a guess."""
        return set(self._tally(self._audits[-1]).waiting.tolist()) if self._audits else set()

    def random(self) -> set[int]:
        """The answered items that are a random sample of all that was unlabelled."""
        tallies = (self._tally(audit) for audit in self._audits if audit.is_whole)
        return {photo for each in tallies for photo in each.audit.photos[each.counted].tolist()}

    def result(self) -> AuditResult | None:
        return self._tally(self._audits[-1]).result if self._audits else None

    def accepted(self, max_error: float) -> tuple[dict[int, int], AuditResult | None]:
        """The guesses, by item, of the audit that covers the most at this error; and its result."""
        tallies = [t for t in map(self._tally, self._audits) if t.result.error <= max_error]
        if not tallies:
            return {}, None
        best = max(reversed(tallies), key=lambda tally: tally.result.accepted)
        photos, guesses = best.audit.photos[best.is_accepted], best.guesses[best.is_accepted]
        return dict(zip(photos.tolist(), guesses.tolist(), strict=True)), best.result

    def continues(self, max_error: float | None, encoded: int | None) -> bool:
        """Whether to draw on from the open audit. `encoded` is None while the encoding runs."""
        if not self._audits or (audit := self._audits[-1]).max_error != max_error:
            return False
        tally = self._tally(audit)
        if not (tally.is_open & (audit.is_drawn | (audit.exits == _IN_POOL))).any():
            return False
        if encoded and encoded > (1 + _GROWTH) * audit.encoded:
            return False
        chosen = self._labelled(self._present()) - audit.labelled
        chosen -= self._labelled(audit.photos[audit.is_drawn])
        if tally.result.hopeless:
            return chosen <= 0
        at_stake = tally.result.answered if tally.result.needed else 0
        return chosen < max(_MANY_LABELS, _GROWTH * audit.labelled, at_stake)

    def plan(
        self, photos: Ints, guesses: Ints, confidences: NDArray[np.float32], max_error: float
    ) -> AuditPlan:
        """What `start` would lead to."""
        rows, expected = self._population(photos, guesses, confidences, max_error)
        answers = draws_needed(NO_DRAWS, len(rows), self._next_delta(), max_error, expected)
        is_worthwhile = answers is not None and answers <= _WORTHWHILE * len(rows)
        return AuditPlan(accepted=len(rows), answers=answers, worthwhile=is_worthwhile)

    def start(
        self,
        photos: Ints,
        guesses: Ints,
        confidences: NDArray[np.float32],
        max_error: float | None,
        encoded: int,
    ) -> None:
        """Freeze these guesses for a new audit, unless no photo is unlabelled."""
        store, database = self._store, self._store.database
        unlabelled = int((store.codes(photos) == UNLABELLED).sum())
        if not unlabelled:
            return
        rows, expected = self._population(photos, guesses, confidences, max_error)
        if not len(rows):
            raise FieldmarkError(
                f"No guess is sure enough for an error of at most {100 * (max_error or 0):g}%. "
                "Label more photos first, or allow a larger error."
            )
        number = self._audits[-1].id + 1 if self._audits else 1
        seed = random.Random(f"audit/{self._seed}/{number}").getrandbits(128)
        rows = np.random.default_rng(seed).permutation(rows[photos[rows].argsort()])
        row = (
            *(number, store.step, self._labelled(self._present()), encoded, max_error, expected),
            *(self._next_delta(), len(rows) == unlabelled, None),
            *(each[rows].astype(_BLOB).tobytes() for each in (photos, guesses)),
        )
        with database.transaction():
            kept = self._audits[:-1] + self._close_last()
            database.write(f"INSERT INTO audits VALUES ({', '.join('?' * len(row))})", [row])
        self._audits, self._cached = [*kept, self._load(row)], None

    def draw(self, count: int) -> list[int]:
        """The open audit's next `count` items that have no answer, in its order."""
        if not self._audits:
            return []
        audit = self._audits[-1]
        tally, in_pool = self._tally(audit), audit.exits == _IN_POOL
        new = np.flatnonzero(in_pool & tally.is_open)[: max(0, count - len(tally.waiting))]
        if len(new):
            before, left = int(audit.is_drawn.sum()), np.flatnonzero(in_pool & ~tally.is_open)
            rows = [(position, before, False) for position in left.tolist()]
            rows += [(position, n, True) for n, position in enumerate(new.tolist(), before + 1)]
            insert = "INSERT INTO audit_exits VALUES (?, ?, ?, ?)"
            self._store.database.write(insert, ((audit.id, *row) for row in rows))
            _add_exits(audit, rows)
            self._cached = None
        return [*tally.waiting.tolist(), *audit.photos[new].tolist()][:count]

    def _population(
        self,
        photos: Ints,
        guesses: Ints,
        confidences: NDArray[np.float32],
        max_error: float | None,
    ) -> tuple[Ints, float]:
        """The rows to audit, and their expected error."""
        rows = np.flatnonzero(self._store.codes(photos) == UNLABELLED)
        if max_error is not None:
            rows = rows[guesses[rows] > 0]
            rows = rows[np.argsort(-confidences[rows], kind="stable")]
            errors = (1 - confidences[rows].astype(float)).cumsum() / np.arange(1, len(rows) + 1)
            rows = rows[errors <= _MARGIN * max_error]
        return rows, 1 - float(confidences[rows].mean()) if len(rows) else 1.0

    def _close_last(self) -> list[Audit]:
        """Close the open audit and return it, or delete it if it never got an answer."""
        if not self._audits:
            return []
        audit, write = self._audits[-1], self._store.database.write
        if not self._was_answered(audit):
            write("DELETE FROM audits WHERE id = ?", [(audit.id,)])
            write("DELETE FROM audit_exits WHERE audit = ?", [(audit.id,)])
            return []
        # Its waiting photos get suggestions from now on, so their answers must never count.
        counted = len(self._tally(audit).counted)
        write("UPDATE audits SET counted = ? WHERE id = ?", [(counted, audit.id)])
        return [replace(audit, counted=counted)]

    def _next_delta(self) -> float:
        """An audit without a guess or without an answer could show nothing, and costs nothing."""
        spent = sum((each.guesses > 0).any() and self._was_answered(each) for each in self._audits)
        return delta_of_audit(int(spent) + 1)

    def _was_answered(self, audit: Audit) -> bool:
        """An answer that was undone counts too: its result has been seen."""
        drawn = audit.photos[audit.is_drawn].tolist()
        return any(self._store.changed.get(photo, 0) > audit.step for photo in drawn)

    def _labelled(self, photos: Ints) -> int:
        return int(_is_decided(self._store.codes(photos)).sum())

    def _tally(self, audit: Audit) -> Tally:
        step, present = self._store.step, self._present()
        if not (self._cached and self._cached[0] == step and self._cached[1] is present):
            self._cached = step, present, {}
        if audit.id not in (tallies := self._cached[2]):
            tallies[audit.id] = Tally(audit, self._store, present)
        return tallies[audit.id]

    def _load(self, row: tuple[Any, ...]) -> Audit:
        photos, guesses = (np.frombuffer(blob, _BLOB).astype(np.int64) for blob in row[-2:])
        exits, is_drawn = np.full(len(photos), _IN_POOL), np.zeros(len(photos), bool)
        values: tuple[Any, ...] = *row[:-2], photos, guesses, exits, is_drawn
        audit = Audit(*values)
        query = "SELECT position, draws, is_drawn FROM audit_exits WHERE audit = ?"
        _add_exits(audit, self._store.database.read(query, audit.id))
        return audit


def _add_exits(audit: Audit, rows: list[tuple[int, int, bool]]) -> None:
    positions, draws, is_drawn = np.array(rows, np.int64).reshape(-1, 3).T
    audit.exits[positions], audit.is_drawn[positions] = draws, is_drawn


def _is_decided(codes: Ints) -> NDArray[np.bool_]:
    return (codes > 0) | (codes == NONE)
