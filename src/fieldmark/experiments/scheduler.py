"""Running a study: hand out trials and cells as they become ready, and store what comes back."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from fieldmark import progress
from fieldmark.config.run_config import RunConfig
from fieldmark.engine.logs import TrackedRun
from fieldmark.errors import DivergenceError, FieldmarkError
from fieldmark.experiments.executor import Work, WorkerError, execute
from fieldmark.experiments.grid import Cell
from fieldmark.experiments.results import CellResult, hits_of
from fieldmark.experiments.search import Search, Trial, run_trial
from fieldmark.experiments.study import Study
from fieldmark.inference.model import Model, load
from fieldmark.inference.model_file import read_model
from fieldmark.inference.scoring import evaluate
from fieldmark.progress import logger
from fieldmark.reporting.tables import describe_values
from fieldmark.runs.files import write_bytes
from fieldmark.runs.folder import METRICS
from fieldmark.runs.run import Run
from fieldmark.training.job import TrainingJob


def run_study(study: Study, ray: str | None = None, keep_models: bool = False) -> list[CellResult]:
    """Do what is left, and return the cells' results in order. One that failed has an `error`."""
    with study.folder.claimed():
        study.load_trials()  # again, now that no other process can add any
        for photos in study.datasets.values():
            if photos.table:
                write_bytes(photos.table_path, photos.table)
        scheduler = _Scheduler(study, keep_models)
        if not study.only_tune:
            logger.info(f"Study: {len(study.cells):,} cell(s), {len(scheduler.done):,} finished.")
        try:
            if scheduler.waiting:
                execute(scheduler.ready, ray, scheduler.waiting[0].config.runtime.device)
        except KeyboardInterrupt:
            logger.info("Stopped. What is finished is kept: run the same command to go on.")
            raise
        with suppress(OSError):
            (study.folder.path / "work").rmdir()
        return [scheduler.done[cell] for cell in study.cells]


def run_cell(
    config: RunConfig, tests: Mapping[str, Path], folder: Path, tracked: TrackedRun | None = None
) -> dict[str, Any]:
    """Train, resume or find the run finished, and return the measured fields of a `CellResult`."""
    try:
        # Every arm of a study has the same backbone, and so auto may not choose its own.
        run = TrainingJob(config, folder, quiet=True, races=False, tracked=tracked).run()
    except DivergenceError as error:
        if (folder / METRICS).exists():  # it was trained again for its model; its scores stay
            raise
        shutil.rmtree(folder, ignore_errors=True)
        # The message goes on with advice that suits `train` alone.
        return {"error": str(error).partition(". ")[0] + ".", "diverged": True}
    metrics, outputs = run.metrics, run.outputs("test")
    model = load(run, device=config.runtime.device) if tests else run
    # After a resume, `training_seconds` covers only the last process.
    epoch_seconds = sum(row.get("seconds", 0) for row in run.history)
    return {
        **{key: metrics[key] for key in ("val", "test", "kept_epoch")},
        **{key: metrics[key] for key in ("versions", "device") if key in metrics},
        "counts": metrics["counts"] | {"skipped": len(run.split.skipped)},
        "extra": {name: _scores(model, path) for name, path in tests.items()},
        "seconds": max(metrics["training_seconds"], epoch_seconds),
        "hits": hits_of(outputs),
        "labels": outputs.labels.tolist(),
    }


def _scores(model: Model | Run, test: Path) -> dict[str, float]:
    """Without the tables by class and by photo."""
    found = evaluate(model, test, quiet=True)
    return {key: value for key, value in found.items() if isinstance(value, int | float)}


class _Scheduler:
    """Only this process writes records, each under its one name, so none is lost or doubled."""

    def __init__(self, study: Study, keep_models: bool) -> None:
        self.study, self.folder, self.keep_models = study, study.folder, keep_models
        self.done = {cell: result for cell in study.cells if (result := self._result(cell))}
        self.waiting = [cell for cell in study.cells if cell not in self.done]
        self._running: set[str] = set()
        self._errors: dict[str, str] = {}  # by the cell's name

    def ready(self) -> Iterator[Work]:
        for cell in list(self.waiting):
            search = self.study.searches.get(cell)
            if search and not (search.is_done or search.error):
                while trial := search.ask():
                    folder = self.folder.path / "work" / f"{search.name}-{trial.number}"
                    earlier = search.visible_to(trial.number)
                    events = self.folder.path / "trials" / search.name / f"{trial.number:03}"
                    tracked = self._tracked(search.cell, events, trial)
                    work = partial(run_trial, trial, search.config, earlier, folder, tracked)
                    yield work, partial(self._store_trial, search)
            elif (name := self.study.name(cell)) not in self._running:  # else it shares that run
                self.waiting.remove(cell)
                if name in self._errors:
                    self.done[cell] = self.study.make_result(cell, error=self._errors[name])
                elif result := self._result(cell):
                    self.done[cell] = result
                else:
                    yield self._start(cell, name)

    def _result(self, cell: Cell) -> CellResult | None:
        """None while any work is left for the cell."""
        search = self.study.searches.get(cell)
        if search and search.error:
            return self.study.make_result(cell, error=f"Tuning failed: {search.error}")
        if self.study.only_tune:
            return self.study.make_result(cell) if search and search.is_done else None
        result = self.study.stored_result(cell)
        if result and result.run and self.keep_models:
            try:
                read_model(result.open_run().model_path)
            except FieldmarkError:  # its run trains a missing model again, and names a damaged one
                return None
        return result

    def _start(self, cell: Cell, name: str) -> Work:
        self._running.add(name)
        record = self.study.record(cell)
        run = record["run"] if record else f"runs/{name}"
        # A model that an earlier call kept is only scored on the new test sets, and stays.
        keep = self.keep_models or bool(record and Run(self.folder.path / run).model_path.exists())
        folder = self.folder.path / run
        tracked = self._tracked(cell, folder / "tensorboard")
        work = partial(run_cell, self.study.config(cell), cell.tests, folder, tracked)
        return work, partial(self._store_cell, cell, name, run, keep)

    def _tracked(self, cell: Cell, events: Path, trial: Trial | None = None) -> TrackedRun:
        """The tags have the names of results.json's keys."""
        name, tags = str(cell), dict(zip(("arm", "dataset", "amount"), cell.row, strict=True))
        if trial:
            name, tags["trial"] = f"{name}, trial {trial.number}", str(trial.number)
        store = self.folder.path.resolve()
        return TrackedRun(name=name, events=events, store=store, study=store.name, tags=tags)

    def _store_trial(self, search: Search, outcome: Trial | WorkerError) -> None:
        title = "Tuning {} on {} ({})".format(*search.cell.row)
        self._note_failure(search.name, title, outcome)
        if isinstance(outcome, WorkerError):
            search.error = outcome.message
            return
        search.tell(outcome, self.folder)
        score = "" if outcome.score is None else f", validation {outcome.score:.1%}"
        logger.info(
            f"{title}, trial {outcome.number + 1} of {search.budget}: {outcome.state}{score} "
            f"({describe_values(outcome.values)})"
        )

    def _store_cell(
        self, cell: Cell, name: str, run: str, keep: bool, outcome: dict[str, Any] | WorkerError
    ) -> None:
        self._running.remove(name)
        title = f"[{len(self.done) + 1}/{len(self.study.cells)}] {cell}"
        self._note_failure(name, title, outcome)
        if isinstance(outcome, WorkerError):
            self._errors[name] = outcome.message
            self.done[cell] = self.study.make_result(cell, error=outcome.message)
            return
        record = outcome | {"run": None if "error" in outcome else run}
        self.folder.write(f"cells/{name}.json", record | {"tests": self.study.test_digests(cell)})
        self.done[cell] = result = self.study.make_result(cell, **record)
        if result.error:
            logger.info(f"{title}: {result.error}")
            return
        if not keep:
            result.open_run().model_path.unlink(missing_ok=True)
        summary = f"{title}: test top-1 {result.score():.1%}, {progress.duration(result.seconds)}"
        if skipped := result.counts["skipped"]:
            summary += f"; {skipped:,} unreadable photo(s) left out"
        logger.info(summary)

    def _note_failure(self, name: str, title: str, outcome: object) -> None:
        """Store a failure's traceback, or remove the earlier one after a success."""
        file = f"failures/{name}.txt"
        if isinstance(outcome, WorkerError):
            self.folder.write_text(file, outcome.details)
            logger.info(f"{title} failed: {outcome.message} (details: {self.folder.path / file})")
        else:
            (self.folder.path / file).unlink(missing_ok=True)
