"""From a paper's table to a study's cells: the recipe, then the scale, then the user's settings."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cache
from typing import Any

from fieldmark.config.overrides import SETTINGS
from fieldmark.config.recipes import FIXED_OPTIONS
from fieldmark.config.run_config import RunConfig, resolve
from fieldmark.engine.logs import TRACKERS
from fieldmark.errors import FieldmarkError, suggest
from fieldmark.experiments.grid import Cell, keys_for_method
from fieldmark.experiments.reproduction.data_root import DataRoot
from fieldmark.experiments.reproduction.measures import SHIFTED
from fieldmark.experiments.reproduction.paper_table import PaperTable, RunSpec

_FIXED = {
    "data": "Give --data-root.",
    "method": "Choose rows with --only.",
    "seed": "Give --seeds.",
}
_REPLACES = {"backbone": "architecture", "shots": "rate"}
_HARMLESS = ("device", *TRACKERS)  # settings that are no departure
_NEED_LONG_RUNS = ("queue_init", "contrast_ramp")  # at their published values


def check_overrides(table: PaperTable, overrides: Mapping[str, Any]) -> None:
    methods = {run.method for run in table.runs}
    accepted = {key for method in methods for key in _keys(method, overrides)}
    for key in overrides:
        if key in _FIXED:
            raise FieldmarkError(f"The plan sets {key}. {_FIXED[key]}")
        if key not in accepted:
            known = [*SETTINGS, *(option for method in methods for option in _options(method))]
            raise FieldmarkError(
                f"No method of {table.name} has the option '{key}'.{suggest(key, known)} "
                "`fieldmark methods NAME` lists a method's options and the run settings."
            )


def table_cells(
    table: PaperTable,
    root: DataRoot,
    overrides: Mapping[str, Any],
    *,
    scale: float,
    seeds: int,
    trials: int,
) -> dict[tuple[RunSpec, int], Cell]:
    """By run and seed; seed by seed, so that a study stopped early is a smaller study."""
    paper, configs = table.paper, {}
    for run in table.runs:
        recipe = paper.get("data", {}).get(run.data, {}).get("recipe", paper["recipe"])
        # In a dry run the data and the weights may be absent. The other settings need neither.
        given = {"data": root.paths.get(run.data, run.data), "recipe": recipe, "method": run.method}
        if run.rate is not None:
            given["rate"] = run.rate
        if run.weights:
            given |= root.weights.get(run.weights, {})
        # An option at its default is given only to keep it out of a search. Studies of format 1
        # were named by the given keys, so `migration` relies on this.
        usual = {} if trials else _options(run.method, recipe)
        given |= {key: value for key, value in run.settings if usual.get(key) != value}
        own = {bare: overrides[key] for key, bare in _keys(run.method, overrides).items()}
        for key in own.keys() & _REPLACES.keys():
            given.pop(_REPLACES[key], None)
        full = resolve(given | own)
        changes = _shortened(full, scale) if scale < 1 else {}
        if trials:
            changes |= {"lr": full.optim.lr, "head_lr": full.optim.head_lr}
        configs[run] = full.updated(**changes | own)
    return {
        (run, seed): Cell(
            variant=run.variant,
            dataset=run.data,
            config=config.updated(seed=seed),
            tests={name: path for name, path in root.paths.items() if name == SHIFTED},
            trials=trials,
            nonzero=table.nonzero,
        )
        for seed in range(seeds)
        for run, config in configs.items()
    }


def departures(
    table: PaperTable,
    overrides: Mapping[str, Any],
    scale: float,
    trials: int,
    of_data: Sequence[str],
) -> list[str]:
    """How these runs differ from the paper's: as the user asked, in their data, and always."""
    found, paper = [], table.paper
    if scale < 1:
        found.append(
            f"Scale {scale:g}: each training has that share of its length, and at least "
            "one epoch. A probe before it keeps its length."
        )
        if any(_options(run.method).keys() & _NEED_LONG_RUNS for run in table.runs):
            found.append(
                "In these shorter runs the queues start empty, and Concept-Tuning's contrasts "
                "rise from 0. As published, the queues start random and nothing rises. "
                "key_momentum, damped, patch_batches and enqueue_first have fieldmark's defaults."
            )
    if changes := [f"{key}={value}" for key, value in overrides.items() if key not in _HARMLESS]:
        found.append(f"Set in place of the plan's own: {', '.join(changes)}.")
    bare = {key: name for run in table.runs for key, name in _keys(run.method, overrides).items()}
    found += (
        f"The table varies {key}, so entries that differ only in that are now the same run."
        for key in overrides
        if len({_planned(run, bare[key]) for run in table.runs}) > 1
    )
    if trials:
        found.append(
            f"Each method's options are chosen by up to {trials} trials on validation "
            "photos, in place of the defaults named here. The rates stay the recipe's."
        )
    found += [*of_data, *table.departures, *paper["departures"]]
    if "backbone" not in overrides and "weights_departure" in paper:
        found.append(paper["weights_departure"])
    found += filter(None, (paper.get("data", {}).get(n, {}).get("departure") for n in table.data))
    found += filter(None, dict.fromkeys(paper["methods"].get(run.method) for run in table.runs))
    if "precision" not in overrides:
        found.append(
            "Training is in bf16 or fp16 where that is fast. Set precision=fp32 to prevent that."
        )
    return found


def _shortened(full: RunConfig, scale: float) -> dict[str, Any]:
    """That share of the length, with milder options where the paper's need long runs."""
    optim, defaults = full.optim, FIXED_OPTIONS.get(full.general.method, {})
    changes = {key: defaults[key] for key in _NEED_LONG_RUNS if key in defaults}
    if changes:
        changes["method_defaults"] = "0.1.0"  # or the recipe would fix the key encoder's momentum
    changes["epochs"] = epochs = max(1, round(optim.epochs * scale))
    if optim.steps_per_epoch is not None:
        steps = optim.epochs * optim.steps_per_epoch * scale
        changes["steps_per_epoch"] = max(1, round(steps / epochs))
    return changes


def _planned(run: RunSpec, key: str) -> object:
    chosen = {"rate": run.rate, "shots": run.rate, "backbone": run.weights}
    return (chosen | dict(run.settings)).get(key)


def _keys(method: str, overrides: Mapping[str, Any]) -> dict[str, str]:
    """The run settings and this method's options among the keys, with their bare names."""
    own = keys_for_method(method, overrides.keys())
    options = {key: bare for key, bare in own.items() if bare in _options(method)}
    return {key: key for key in overrides if key in SETTINGS} | options


@cache
def _options(method: str, recipe: str | None = None) -> dict[str, Any]:
    return asdict(resolve({"data": ".", "method": method, "recipe": recipe}).options)
