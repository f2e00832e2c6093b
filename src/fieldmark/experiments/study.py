"""A study: arms by data sets by amounts of data by seeds, tuned alike and resumable."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fieldmark.experiments.cells import Arm, Benchmark, Cell, Result, grid
from fieldmark.experiments.estimating import estimate
from fieldmark.experiments.jobs import Planner
from fieldmark.experiments.schedule import Schedule
from fieldmark.experiments.store import Store
from fieldmark.progress import logger

__all__ = [
    "Arm",
    "Benchmark",
    "Cell",
    "Result",
    "Study",
    "grid",
]


class Study:
    """Making one reads the data and checks the settings, and writes nothing."""

    def __init__(self, cells: Sequence[Cell], out: Path) -> None:
        self.store = Store(out)
        self.planner = Planner(self.store)
        self.jobs = self.planner.jobs(cells)

    def finished(self) -> list[Result]:
        """What the folder holds of it so far."""
        return [result for job in self.jobs if (result := job.stored(self.store))]

    def estimate(self) -> dict[str, Any]:
        return estimate(self.jobs, self.store)

    def run(self, ray: str | None = None, keep_models: bool = False) -> list[Result]:
        """A result for each cell, in their order. That of a cell which failed has an `error`."""
        with self.store.claimed():
            self.planner.write_tables()
            schedule = Schedule(self.jobs, self.store, keep_models=keep_models)
            logger.info(f"Study: {len(self.jobs):,} cell(s), {schedule.finished:,} finished.")
            schedule.run(ray)
            return [schedule.result(job) for job in self.jobs]
