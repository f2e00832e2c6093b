"""`compare` and `tune`."""

import json
import shlex
import textwrap
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import fieldmark
from fieldmark.cli import common
from fieldmark.cli.common import parse_settings, with_arguments
from fieldmark.errors import FieldmarkError

_Data = Annotated[Path, Argument(help="Class folders, a label table, or a benchmark's folder.")]
_Out = Annotated[Path, Option(help="The study's folder.")]


def compare(
    data: _Data,
    out: _Out,
    methods: Annotated[
        str, Option(help="Such as ce,protoreg. One may carry settings: 'protoreg sep_weight=0'.")
    ],
    seeds: common.Seeds = 3,
    rates: Annotated[
        list[str] | None,
        Option("--rates", "--rate", help="Shares of the training photos, such as 0.15,1."),
    ] = None,
    shots: Annotated[list[str] | None, Option(help="Photos a class, such as 2,5,10.")] = None,
    trials: Annotated[int, Option(help="Tuning trials for each method at each amount.")] = 0,
    baseline: Annotated[str | None, Option(help="Default: ce, or the first method.")] = None,
    metric: Annotated[str, Option(help="top1 or balanced.")] = "top1",
    tests: Annotated[
        list[Path] | None, Option("--test", metavar="DATA", help="Another test set; repeatable.")
    ] = None,
    backbone: common.Backbone = None,
    architecture: common.Architecture = None,
    size: common.Size = None,
    epochs: common.Epochs = None,
    batch_size: common.BatchSize = None,
    recipe: common.RecipeName = None,
    config: common.ConfigFile = None,
    assignments: common.Assignments = None,
    device: common.Device = None,
    ray: common.Ray = None,
    dry_run: common.DryRun = False,
    keep_models: Annotated[bool, Option("--keep-models", help="Keep every model file.")] = False,
    quiet: common.Quiet = False,
    as_json: common.AsJson = False,
) -> None:
    """Compare methods on the same splits, with error bars. Run again, it resumes."""
    settings = parse_settings(
        assignments,
        backbone=backbone,
        architecture=architecture,
        size=size,
        epochs=epochs,
        batch_size=batch_size,
        recipe=recipe,
        device=device,
    )
    own: dict[str, Any] = {
        "methods": methods,
        "seeds": seeds,
        "rates": ",".join(rates or ()),
        "shots": ",".join(shots or ()),
        "trials": trials,
        "baseline": baseline,
        "metric": metric,
        "tests": tests or (),
        "ray": ray,
        "dry_run": dry_run,
        "keep_models": keep_models,
    }
    settings = with_arguments(settings, **own)
    comparison = fieldmark.compare(data, out, config=config, quiet=quiet, **settings)
    if as_json or dry_run:
        _print_plainly(comparison, as_json)
    else:
        from fieldmark.reporting.study import comparison_table, headline

        print(comparison_table(comparison).terminal())
        print(textwrap.fill(headline(comparison), 100, break_on_hyphens=False))
        print(f"Report: {out / 'report.html'}, beside table.md, .csv and .tex, and plot.pdf")
    if not dry_run and (failed := sum(bool(cell["error"]) for cell in comparison["cells"])):
        raise FieldmarkError(
            f"{failed} of {len(comparison['cells'])} cells failed; {out / 'table.md'} says why. "
            "Mend the cause and run again: finished cells are kept."
        )


def tune(
    data: _Data,
    out: _Out,
    method: Annotated[str, Option(help="See `fieldmark methods`; or FILE.py:Class.")],
    trials: Annotated[int, Option(help="In all. Raise it later to go on.")] = 20,
    parallel: Annotated[int, Option(help="Trials that may run at once on Ray.")] = 4,
    backbone: common.Backbone = None,
    architecture: common.Architecture = None,
    size: common.Size = None,
    epochs: common.Epochs = None,
    batch_size: common.BatchSize = None,
    seed: common.Seed = None,
    shots: common.Shots = None,
    rate: common.Rate = None,
    recipe: common.RecipeName = None,
    config: common.ConfigFile = None,
    assignments: common.Assignments = None,
    device: common.Device = None,
    ray: common.Ray = None,
    dry_run: common.DryRun = False,
    quiet: common.Quiet = False,
    as_json: common.AsJson = False,
) -> None:
    """Search a method's settings on validation photos. Run again, it resumes."""
    settings = parse_settings(
        assignments,
        backbone=backbone,
        architecture=architecture,
        size=size,
        epochs=epochs,
        batch_size=batch_size,
        seed=seed,
        shots=shots,
        rate=rate,
        recipe=recipe,
        device=device,
    )
    own: dict[str, Any] = {
        "method": method,
        "trials": trials,
        "parallel": parallel,
        "ray": ray,
        "dry_run": dry_run,
    }
    settings = with_arguments(settings, **own)
    tuning = fieldmark.tune(data, out, config=config, quiet=quiet, **settings)
    if as_json or dry_run:
        _print_plainly(tuning, as_json)
        return
    from fieldmark.reporting.study import tuning_headline, tuning_table

    print(tuning_table(tuning).terminal())
    print(tuning_headline(tuning))
    print(f"Report: {out / 'report.html'}")
    best = shlex.quote(str(out / "config.toml"))
    print(f"Train it with: fieldmark train --config {best} --out RUN")


def _print_plainly(outcome: dict[str, Any], as_json: bool) -> None:
    from fieldmark.experiments.dry_run import describe_estimate

    print(json.dumps(outcome) if as_json else describe_estimate(outcome))


COMMANDS = (compare, tune)
