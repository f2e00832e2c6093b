"""`fieldmark.tune`."""

from dataclasses import asdict
from os import PathLike
from typing import Any

from fieldmark import progress
from fieldmark.algorithms.base import Method
from fieldmark.config.overrides import merge_overrides
from fieldmark.config.run_config import resolve
from fieldmark.errors import FieldmarkError
from fieldmark.experiments.cells import MAX_TRIALS, Arm, Benchmark, grid
from fieldmark.experiments.estimating import estimate
from fieldmark.experiments.jobs import Planner
from fieldmark.experiments.schedule import Schedule
from fieldmark.experiments.search import PARALLEL
from fieldmark.experiments.store import Store
from fieldmark.progress import logger
from fieldmark.reporting.study import write_tuning
from fieldmark.runs.files import user_path
from fieldmark.runs.folder import CONFIG


def tune(
    data: str | PathLike[str],
    out: str | PathLike[str],
    *,
    method: str | type[Method],
    trials: int = 20,
    parallel: int = PARALLEL,
    ray: str | None = None,
    dry_run: bool = False,
    config: str | PathLike[str] | None = None,
    quiet: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Search the learning rates and the method's own space on validation photos; it resumes.

    A setting that is given stays fixed. `out`/config.toml trains the best trial. Returns what
    `out`/results.json holds; with `dry_run`, the work that is left.
    """
    if not 1 <= trials <= MAX_TRIALS:
        raise FieldmarkError(f"--trials must be from 1 to {MAX_TRIALS:,}, not {trials}.")
    if parallel < 1:
        raise FieldmarkError(f"--parallel must be 1 or more, not {parallel}.")
    path = user_path(data)
    file = None if config is None else user_path(config)
    flags = {key: value for key, value in settings.items() if value is not None}
    resolved = resolve(merge_overrides(file, {**flags, "data": path, "method": method}))
    name, seed = resolved.method_name, resolved.general.seed
    (cell,) = grid(
        [Arm(name, {"method": method})],
        [Benchmark(path.resolve().name, path)],
        seeds=[seed],
        settings=flags,
        trials=trials,
        config=file,
    )
    with progress.quiet_logging(quiet):
        store = Store(user_path(out))
        (job,) = Planner(store, needs_test=False, parallel=parallel).jobs([cell])
        search = job.search
        if search is None:
            raise FieldmarkError(
                f"{name} has nothing left to search: auto makes its own choices, and a value that "
                "--set or --config gives stays fixed. Name another method, or leave values out."
            )
        if dry_run:
            return estimate([job], store, only_tune=True)
        defaults = search.resolved.settings() | asdict(search.resolved.options)
        if search.budget < trials:
            logger.warning(f"Note: {search.budget} trials cover all of {name}'s space.")
        with store.claimed():
            Schedule([job], store, keep_models=False, only_tune=True).run(ray)
            if search.error:
                raise FieldmarkError(
                    f"A trial failed; those that finished are kept. {search.error}"
                )
            if search.best is None:
                raise FieldmarkError(
                    "Training diverged in every trial. Fix lower rates with --set lr=... and "
                    "--set head_lr=..., or add trials."
                )
            store.write_text(CONFIG, job.resolved.updated(**search.best.values).to_toml())
            tuning = {
                "dataset": cell.dataset,
                "method": name,
                "best": search.best.values,
                "best_trial": search.best.number,
                "metric": search.best.metric,
                "score": search.best.score,
                "val_photos": len(job.source.splits(job.resolved.data).val),
                "searched": search.space.names,
                "defaults": {key: defaults[key] for key in search.space.names},
                "trials": [
                    {key: value for key, value in asdict(trial).items() if key != "point"}
                    for trial in search.finished
                ],
            }
            write_tuning(store, tuning)
            return tuning
