"""Hands out trials and cells as they become ready, and files what comes back."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from fieldmark import progress
from fieldmark.experiments.cells import Result
from fieldmark.experiments.jobs import Job
from fieldmark.experiments.search import Search, Trial
from fieldmark.experiments.store import Store
from fieldmark.experiments.tasks import Failed, run_cell, run_trial
from fieldmark.experiments.workers import Task, workers
from fieldmark.progress import logger
from fieldmark.reporting.tables import describe_values
from fieldmark.runs.folder import MODEL


class Schedule:
    """Only this process writes results, each under its one name, so none is lost or doubled."""

    def __init__(
        self, jobs: Sequence[Job], store: Store, *, keep_models: bool, only_tune: bool = False
    ) -> None:
        self.jobs = jobs
        self.store = store
        self.keep_models = keep_models
        self.only_tune = only_tune
        self.waiting = [job for job in jobs if not self._is_done(job)]
        self.finished = len(jobs) - len(self.waiting)
        self.started: dict[str, list[Job]] = {}  # cells with equal settings share a training
        self.errors: dict[str, str] = {}

    def run(self, ray: str | None) -> None:
        if not self.waiting:
            return
        try:
            with workers(ray, self.waiting[0].resolved.runtime.device) as pool:
                while pool.advance(self._ready()):
                    pass
        except KeyboardInterrupt:
            logger.info("Stopped. What is finished is kept: run the same command to go on.")
            raise
        with suppress(OSError):
            (self.store.path / "work").rmdir()

    def result(self, job: Job) -> Result:
        if job.search and job.search.error:
            return job.result(error=f"Tuning failed: {job.search.error}")
        stored = None if job.name in self.errors else job.stored(self.store)
        return stored or job.result(error=self.errors[job.name])

    def _is_done(self, job: Job) -> bool:
        if self.only_tune:
            return job.search is None or job.search.is_done
        result = job.stored(self.store)
        if result and result.run and self.keep_models:
            return (self.store.path / result.run / MODEL).exists()
        return result is not None

    def _ready(self) -> Iterator[Task]:
        for job in list(self.waiting):
            if job.search and not job.search.is_done:
                yield from self._trials(job, job.search)
                continue
            self.waiting = [other for other in self.waiting if other is not job]
            if self._is_done(job) or job.name in self.errors:
                self.finished += 1
            elif job.name in self.started:
                self.started[job.name].append(job)
            else:
                self.started[job.name] = [job]
                folder = self.store.path / "runs" / job.name
                work = partial(run_cell, {**job.given, **job.chosen}, job.cell.tests, folder)
                yield Task(work, partial(self._file_cell, job))

    def _trials(self, job: Job, search: Search) -> Iterator[Task]:
        if search.error:
            return
        epochs = search.resolved.optim.epochs
        while trial := search.ask():
            folder = self.store.path / "work" / f"{search.name}-{trial.number}"
            known = search.known_to(trial.number)
            work = partial(run_trial, trial, search.given, known, epochs, folder)
            yield Task(work, partial(self._file_trial, job, search))

    def _file_trial(self, job: Job, search: Search, outcome: Trial | Failed) -> None:
        cell = job.cell
        title = f"Tuning {cell.arm} on {cell.dataset} ({cell.amount})"
        if isinstance(outcome, Failed):
            search.error = outcome.message
            logger.info(f"{title} failed: {self._explained(search.name, outcome)}")
            return
        search.tell(outcome, self.store)
        self._forget_failure(search.name)
        score = "" if outcome.score is None else f", validation {outcome.score:.1%}"
        logger.info(
            f"{title}, trial {outcome.number + 1} of {search.budget}: {outcome.state}{score} "
            f"({describe_values(outcome.values)})"
        )

    def _file_cell(self, job: Job, outcome: dict[str, Any] | Failed) -> None:
        name = job.name
        self.finished += len(self.started[name])
        title = f"[{self.finished}/{len(self.jobs)}] {job.cell}"
        if isinstance(outcome, Failed):
            self.errors[name] = outcome.message
            logger.info(f"{title} failed: {self._explained(name, outcome)}")
            return
        run = None if outcome.get("diverged") else f"runs/{name}"
        self.store.write(f"cells/{name}.json", {**outcome, "run": run})
        self._forget_failure(name)
        if run is None:
            logger.info(f"{title}: {outcome['error']}")
            return
        if not self.keep_models:
            (self.store.path / run / MODEL).unlink(missing_ok=True)
        skipped = outcome["counts"]["skipped"]
        logger.info(
            f"{title}: test top-1 {outcome['test']['top1']:.1%}, "
            f"{progress.duration(outcome['seconds'])}"
            + f"; {skipped:,} unreadable photo(s) left out"
            * (skipped > 0)
        )

    def _explained(self, name: str, failure: Failed) -> str:
        if not failure.details:
            return failure.message
        self.store.write_text(f"failures/{name}.txt", failure.details)
        return f"{failure.message} (details: {self.store.path / 'failures' / name}.txt)"

    def _forget_failure(self, name: str) -> None:
        (self.store.path / "failures" / f"{name}.txt").unlink(missing_ok=True)
