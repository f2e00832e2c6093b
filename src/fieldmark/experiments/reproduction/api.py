"""`fieldmark.reproduce`."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

from fieldmark import progress
from fieldmark.config.overrides import merge_overrides
from fieldmark.errors import FieldmarkError
from fieldmark.experiments.dry_run import estimate
from fieldmark.experiments.grid import MAX_CELLS, check_trials
from fieldmark.experiments.reproduction.cells import check_overrides, departures, table_cells
from fieldmark.experiments.reproduction.data_root import DataRoot
from fieldmark.experiments.reproduction.figures import figure_of, write_report
from fieldmark.experiments.reproduction.measures import is_shifted
from fieldmark.experiments.reproduction.paper_table import load_table
from fieldmark.experiments.results import provenance
from fieldmark.experiments.scheduler import run_study
from fieldmark.experiments.study import Study
from fieldmark.runs.files import user_path


def reproduce(
    table: str,
    data_root: str | PathLike[str],
    out: str | PathLike[str],
    *,
    only: str | Sequence[str] = (),
    scale: float = 1.0,
    seeds: int = 1,
    trials: int = 0,
    ray: str | None = None,
    dry_run: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Run a table or ablation of the two papers into `out`. Called again, it resumes.

    Args:
        table: A name from `fieldmark reproduce --list`.
        data_root: The folder of the unpacked data sets, with any weights under `weights`.
        out: The study's folder. Tables may share it, and then share their equal runs.
        only: Keep the rows and columns of these names. Commas separate alternatives.
        scale: The share of each training's length to run.
        seeds: How many to run, from 0.
        trials: Tuning trials for each method's options.
        ray: The address of a Ray cluster to train on, or "auto".
        dry_run: Only count the work that is left, and estimate its time.
        quiet: Log nothing.
        **settings: As for `train`. They override the paper's.

    Returns:
        `plan`, `title`, `seeds`, the `departures` from the paper, and the `figures`, each with
        `ours` beside `published`. A dry run has an `estimate` in place of the figures.

    Raises:
        FieldmarkError: For an unknown table or setting, or absent data or weights.

    Example:
        >>> report = fieldmark.reproduce("protoreg-table-4", "data/", "papers", scale=0.1)
        >>> [(figure["ours"], figure["published"]) for figure in report["figures"]]
    """
    plan = load_table(table).narrowed([only] if isinstance(only, str) else only)
    if not plan.runs:
        raise FieldmarkError(f"--only leaves nothing of {plan.name} that can be run. Widen it.")
    if not 0 < scale <= 1:
        raise FieldmarkError(f"--scale must be above 0 and at most 1, not {scale}.")
    most = MAX_CELLS // len(plan.runs)
    if not 1 <= seeds <= most:
        raise FieldmarkError(f"--seeds must be from 1 to {most:,} here, not {seeds}.")
    check_trials(trials)
    check_overrides(plan, overrides := merge_overrides(None, settings))
    with progress.quiet_logging(quiet):
        root = DataRoot(plan, user_path(data_root).absolute(), "backbone" not in overrides)
        cells = table_cells(plan, root, overrides, scale=scale, seeds=seeds, trials=trials)
        study = Study([*cells.values()], user_path(out))
        found = departures(plan, overrides, scale, trials, [*root.departures, *study.notes])
        report = {"plan": plan.name, "title": plan.title, "seeds": seeds, "departures": found}
        if dry_run:
            return report | {"estimate": estimate(study)}
        # The tables on the shifted photos share their runs, and one scores the models again.
        results = dict(zip(cells, run_study(study, ray, is_shifted(plan)), strict=True))
        report["figures"] = [figure_of(entry, results, seeds) for entry in plan.entries]
        report |= provenance(list(results.values()))
    write_report(report, study.folder)
    return report
