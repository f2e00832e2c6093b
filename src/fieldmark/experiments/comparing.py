"""`fieldmark.compare`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from os import PathLike
from typing import Any

from fieldmark import options, progress
from fieldmark.algorithms.base import Method
from fieldmark.algorithms.registry import find_method
from fieldmark.config.auto import AUTO, AutoOptions, is_auto
from fieldmark.config.overrides import merge_overrides
from fieldmark.errors import FieldmarkError, require, suggest
from fieldmark.evaluation.metrics import METRICS
from fieldmark.experiments.cells import Arm, Benchmark, bare, grid, refuse_repeats
from fieldmark.experiments.study import Study
from fieldmark.experiments.summary import summarise
from fieldmark.reporting.study import notes_on, write_comparison
from fieldmark.runs.files import user_path

_ASSIGNMENT = re.compile(r"\s+(?=[\w.-]+=)")
_INSTEAD = {"method": "--methods", "seed": "--seeds", "data": "DATA"}


def compare(
    data: str | PathLike[str],
    out: str | PathLike[str],
    *,
    methods: str | Sequence[str | type[Method]] | Mapping[str, Mapping[str, Any]],
    seeds: int = 3,
    rates: Sequence[float | str] | float | str = (),
    shots: Sequence[int | str] | int | str = (),
    trials: int = 0,
    baseline: str | None = None,
    metric: str = "top1",
    tests: Sequence[str | PathLike[str]] = (),
    ray: str | None = None,
    dry_run: bool = False,
    keep_models: bool = False,
    config: str | PathLike[str] | None = None,
    quiet: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Train every method on the same splits with the same tuning budget. Called again, it resumes.

    A method may carry settings of its own: "protoreg sep_weight=0", or a mapping from a name to
    its settings. Returns what `out`/results.json holds; with `dry_run`, the work that is left.
    """
    require("research", "compare", "scipy")
    if metric not in METRICS:
        raise FieldmarkError(f"--metric must be {' or '.join(METRICS)}, not '{metric}'.")
    if seeds < 1:
        raise FieldmarkError(f"--seeds is how many to run: 1 or more, not {seeds}.")
    arms, shared = _with_settings(_arms(methods), settings)
    baseline = _baseline(arms, baseline)
    amounts: list[dict[str, Any]] = [{"shots": each} for each in _listed(shots)]
    amounts += [{"rate": _share(each)} for each in _listed(rates)]
    path, others = user_path(data), [user_path(test) for test in tests]
    refuse_repeats((test.resolve().name for test in others), "The test sets have the name")
    benchmark = Benchmark(path.resolve().name, path, tests={t.resolve().name: t for t in others})
    cells = grid(
        arms,
        [benchmark],
        amounts=amounts or [{}],
        seeds=range(seeds),
        settings=shared,
        trials=trials,
        config=None if config is None else user_path(config),
    )
    with progress.quiet_logging(quiet):
        study = Study(cells, user_path(out))
        if dry_run:
            return study.estimate()
        results = study.run(ray, keep_models)
        rows = summarise(results, baseline, metric)
        comparison = {
            "dataset": benchmark.name,
            "metric": metric,
            "baseline": baseline,
            "rows": [asdict(row) for row in rows],
            "notes": [*notes_on(results, rows, baseline, metric, trials), *study.planner.notes],
            "cells": [result.record() for result in results],
        }
        write_comparison(study.store, comparison)
        return comparison


def _arms(methods: Any) -> list[Arm]:
    if isinstance(methods, Mapping):
        arms = [Arm(name, {"method": name, **own}) for name, own in methods.items()]
    else:
        # A comma before a digit belongs to a value, such as aggr_window=0,0.3.
        entries = re.split(r",(?!\s*\.?\d)", methods) if isinstance(methods, str) else methods
        arms = [_arm(entry) for entry in entries if str(entry).strip()]
    if not arms:
        raise FieldmarkError("Give --methods, such as ce,protoreg. `fieldmark methods` lists them.")
    refuse_repeats((arm.name for arm in arms), "--methods has")
    return arms


def _arm(entry: str | type[Method]) -> Arm:
    if isinstance(entry, type):
        return Arm(entry.__name__, {"method": entry})
    method, *assignments = _ASSIGNMENT.split(entry.strip())
    name = " ".join([_described(method)[0], *assignments])
    return Arm(name, {"method": method, **dict(each.split("=", 1) for each in assignments)})


def _described(method: str | type[Method]) -> tuple[str, type[Any]]:
    if is_auto(method):
        return AUTO, AutoOptions
    name, found = find_method(method)
    return name.rpartition(":")[2], found.Options


def _with_settings(
    arms: list[Arm], settings: Mapping[str, Any]
) -> tuple[list[Arm], dict[str, Any]]:
    """Give an option to the methods that have it, and METHOD.KEY to that method; share the rest."""
    shared = merge_overrides(
        None, {key: value for key, value in settings.items() if value is not None}
    )
    if misplaced := shared.keys() & _INSTEAD.keys():
        key = min(misplaced)
        raise FieldmarkError(f"A comparison has no one {key}. Give {_INSTEAD[key]} instead.")
    completed, taken = [], set()
    for arm in arms:
        name, kind = _described(arm.settings["method"])
        prefix = name.lower().replace("-", "_")
        known = {option.lower() for option in options.field_names(kind)}
        general = [key for key in shared if key.removeprefix("options.") in known]
        own = [key for key in shared if key.rpartition(".")[0] == prefix]
        taken |= {*general, *own}
        given = {bare(key): shared[key] for key in (*general, *own)}
        completed.append(Arm(arm.name, given | merge_overrides(None, arm.settings)))
    return completed, {key: value for key, value in shared.items() if key not in taken}


def _baseline(arms: list[Arm], typed: str | None) -> str:
    names = [arm.name for arm in arms]
    if typed is None:
        return "ce" if "ce" in names else names[0]
    for name in (typed, typed.strip().lower().replace("_", "-")):
        if name in names:
            return name
    raise FieldmarkError(
        f"The baseline '{typed}' is not among --methods ({', '.join(names)})."
        f"{suggest(typed, names)}"
    )


def _listed(values: Any) -> list[Any]:
    if isinstance(values, str):
        return values.replace(",", " ").split()
    return [values] if isinstance(values, int | float) else list(values or ())


def _share(rate: Any) -> Any:
    """0.15, of "15%". Anything else is for the settings to read or refuse."""
    percent = re.fullmatch(r"(\d+(?:\.\d*)?)%", str(rate))
    return f"{percent[1]}e-2" if percent else rate
