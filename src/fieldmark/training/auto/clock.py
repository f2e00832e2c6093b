"""A run's deadline."""

import time

from fieldmark.errors import FieldmarkError
from fieldmark.models.hub import download_seconds
from fieldmark.progress import Callback

_PLANNED_SHARE = 0.96  # of the budget; the rest is for start-up and a machine that slows down
_LAST_SHARE = 1.04  # here a stage is given up, whatever it has cost


class OutOfTimeError(FieldmarkError):
    """A stage was still running when the budget had passed."""


class Clock(Callback):
    """Counts from its making, and stands still in downloads. As a callback it stops late work."""

    def __init__(self, budget: float) -> None:
        self.budget = budget
        self.reserved = 0.0  # seconds, for work that comes after what is being planned
        self._started = self._now()

    def elapsed(self) -> float:
        return self._now() - self._started

    def seconds_left(self) -> float:
        """That a plan may use."""
        return _PLANNED_SHARE * self.budget - self.reserved - self.elapsed()

    def allows(self, seconds: float) -> bool:
        """Whether work that has begun may go on for this long."""
        return self.elapsed() + self.reserved + seconds <= self.budget

    def on_progress(self, description: str, done: int, total: int | None) -> None:
        if self.elapsed() > _LAST_SHARE * self.budget:
            raise OutOfTimeError("The budget ran out. Raise --budget to give it time.")

    @staticmethod
    def _now() -> float:
        return time.perf_counter() - download_seconds()
