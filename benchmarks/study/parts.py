"""The parts of the study: the settings and the arms of each."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.study.claims import (
    CLAIMS,
    DINOV2_CLAIMS,
    LONG_CLAIMS,
    LONG_SETS,
    RELEASED_CLAIMS,
    RETUNED_CLAIMS,
    SETS,
)
from benchmarks.study.running import Part, cell_results, read_record
from fieldmark.config.recipes import FIXED_OPTIONS
from fieldmark.experiments.grid import Cell, grid
from fieldmark.experiments.results import CellResult

BIRDS = "birds/CUB_200_2011"
SETTINGS = {
    "backbone": "resnet18.a1_in1k",
    "size": 128,
    "epochs": 6,
    "balance": "off",
    "precision": "fp32",  # on whichever machine resumes it
}
LOW = {"rate": 0.15, "steps_per_epoch": 20}  # or 15% of the cars would get only 30 steps
FULL = {"rate": 1.0}
TRIALS = 4
# Of the other baselines, the last two did best on the spare photos of `benchmarks.few_shot`.
METHODS = (
    "ce",
    "protoreg",
    "protoreg-lp",
    "lp-ft",
    "concept-tuning-rare",
    "concept-tuning",
    "robust-ft",
    "delta",
)
AT_FULL_RATE = METHODS[:3]
ABLATION = {
    "neither": {"aggr_weight": 0, "sep_weight": 0},  # plain tuning, at ProtoReg's rates
    "refined both": {},
    "refined aggr": {"sep_weight": 0},
    "refined sep": {"aggr_weight": 0},
    "fixed both": {"refine": "none"},
    "fixed aggr": {"refine": "none", "sep_weight": 0},
    "fixed sep": {"refine": "none", "aggr_weight": 0},
}

# A third of ResNet-18's cost, and like it a batch-norm CNN whose head reads the map's mean.
LONG = SETTINGS | {"backbone": "regnety_002.pycls_in1k", "epochs": 20, "steps_per_epoch": 100}
LONG_TRIALS = 5  # the fifth has ten times the rates; of the first four, ce chooses the highest
LONG_TRIAL = {"rate": LOW["rate"]} | LONG | {"epochs": 5}
# The contrastive methods start from a probe. lp-ft shows how much of a gain is that start's.
LONG_METHODS = (*METHODS[:6], "bi-tuning", "co-tuning")
RELEASED_CODE = "benchmarks.study.released:ReleasedConceptTuning"
STRONG_PROBE = {"method": "probe", "probe_solver": "best"}  # it chooses its own head
BRIEF = {"epochs": 4, "steps_per_epoch": 50}
DEFAULTS = LONG | BRIEF | {"select": "last", "score_test": False, "report": False}
DINOV2 = SETTINGS | BRIEF | {"backbone": "dinov2-small", "size": 112, "precision": "bf16"}
DINOV2_ARMS = {
    "probe": STRONG_PROBE,
    **{name: {"method": name, "cached_views": 0} for name in ("ce", "lp-ft")},
    "concept-tuning": {"method": "concept-tuning", "cached_views": 0, "predict_from": "backbone"},
}


def cells_on(
    data: Path,
    sets: Sequence[str],
    variants: Mapping[str, Any],
    settings: Mapping[str, Any],
    seed: int,
    budget: Mapping[str, Any],
) -> list[Cell]:
    cells = []
    for name in sets:
        path, tests = data / name, {}
        if name == "birds":
            path, tests = data / BIRDS, {"waterbirds": data / "waterbirds"}
        more = {"settings": settings, "tests": tests, "dataset": name}
        cells += grid(variants, path, label_budgets=[budget], seeds=[seed], **more)
    return cells


def cells_of(
    data: Path,
    chosen: Mapping[str, Mapping[str, Any]],
    settings: Mapping[str, Any],
    seeds: int,
    full_seeds: int,
) -> list[Cell]:
    """The short study's. Its record was made with the fixed options, so it keeps them."""
    methods = {
        name: {"method": name, **FIXED_OPTIONS.get(name, {}), **chosen[name]} for name in METHODS
    }
    # A term that tuning switched off gets its default back, or there would be nothing to take out.
    whole = {key: value for key, value in methods["protoreg"].items() if value != 0}
    ablation = {name: whole | changes for name, changes in ABLATION.items()}
    full = {name: methods[name] for name in AT_FULL_RATE}
    cells = []
    for seed in range(seeds):
        cells += cells_on(data, SETS, methods, settings, seed, LOW)
        cells += cells_on(data, ["aircraft"], ablation, settings, seed, LOW)
    for seed in range(full_seeds):
        cells += cells_on(data, SETS, full, settings, seed, FULL)
    return cells


def cells_on_two_sets(
    arguments: argparse.Namespace, variants: Mapping[str, Any], settings: Mapping[str, Any]
) -> list[Cell]:
    budget = {"rate": LOW["rate"]}
    return [
        cell
        for seed in range(arguments.seeds)
        for cell in cells_on(arguments.data, LONG_SETS, variants, settings, seed, budget)
    ]


def long_results(part: Part) -> list[CellResult]:
    """The finished runs of `long`, for a part that is judged against them."""
    record = read_record(f"{part.arguments.name}-long")
    is_ready = record.get("settings") == part.settings and record.get("cells")
    if not is_ready and not part.arguments.dry_run:
        raise SystemExit("Run the part `long` first, with the same --name and --set.")
    return cell_results(record)


def short(arguments: argparse.Namespace) -> None:
    settings = SETTINGS | arguments.set
    part = Part(arguments, "", settings | {"low": LOW}, CLAIMS)
    chosen = {
        method: part.tune(method, LOW | FIXED_OPTIONS.get(method, {}) | settings, TRIALS)
        for method in METHODS
    }
    part.judge(cells_of(arguments.data, chosen, settings, arguments.seeds, arguments.full_seeds))


def long(arguments: argparse.Namespace) -> None:
    settings, trial = LONG | arguments.set, LONG_TRIAL | arguments.set
    part = Part(arguments, "-long", settings | {"trial": trial}, LONG_CLAIMS)
    arms = {name: {"method": name, **part.tune(name, trial, LONG_TRIALS)} for name in LONG_METHODS}
    part.judge(cells_on_two_sets(arguments, {"probe": STRONG_PROBE} | arms, settings))


def retuned(arguments: argparse.Namespace) -> None:
    """`long`'s ce with trials on the birds too, since the aircraft's rates do not suit them."""
    settings, trial = LONG | arguments.set, LONG_TRIAL | arguments.set
    part = Part(arguments, "-retuned", settings | {"trial": trial}, RETUNED_CLAIMS)
    others = long_results(part)
    others += [
        replace(each, arm="ce-retuned")
        for each in others
        if (each.arm, each.dataset) == ("ce", "aircraft")
    ]
    arm = {"method": "ce", **part.tune("ce", trial, LONG_TRIALS, on=BIRDS)}
    cells = cells_on_two_sets(arguments, {"ce-retuned": arm}, settings)
    part.judge([cell for cell in cells if cell.dataset == "birds"], others)


def released(arguments: argparse.Namespace) -> None:
    """Judged against the record of `long`, whose settings and trials it gets."""
    settings, trial = LONG | arguments.set, LONG_TRIAL | arguments.set
    part = Part(arguments, "-released", settings | {"trial": trial}, RELEASED_CLAIMS)
    ours = long_results(part)
    arm = {"method": RELEASED_CODE, "checkout": str(arguments.checkout.resolve()), "device": "cpu"}
    arm |= part.tune("released", trial | arm, LONG_TRIALS)
    part.judge(cells_on_two_sets(arguments, {"released": arm}, settings), ours)


def dinov2(arguments: argparse.Namespace) -> None:
    settings = DINOV2 | arguments.set
    part = Part(arguments, "-dinov2", settings, DINOV2_CLAIMS)
    part.judge(cells_on_two_sets(arguments, DINOV2_ARMS, settings))


def defaults(arguments: argparse.Namespace) -> None:
    settings, arms = DEFAULTS | arguments.set, {name: {"method": name} for name in ("ce", "lp-ft")}
    for method, options in FIXED_OPTIONS.items():
        arms |= {method: {"method": method}, f"{method} fixed": {"method": method, **options}}
    head_rate = "concept-tuning bottleneck_rate=head"
    arms[head_rate] = {"method": "concept-tuning", "bottleneck_rate": "head"}
    pairs = [(name, "ce") for name in arms if name != "ce"]
    pairs += [(name, f"{name} fixed") for name in FIXED_OPTIONS]
    pairs.append(("concept-tuning", head_rate))
    cells = cells_on_two_sets(arguments, arms, settings)
    Part(arguments, "-defaults", settings).validate(cells, pairs)
