"""The claims of both papers at the scale of two cores.

    python -m benchmarks.study DATA WORK [--parts PART...] [--report | --dry-run]

DATA holds birds/CUB_200_2011, aircraft, cars and waterbirds. Killed and started again, it goes on
where it was. With --report it trains nothing, and judges what is finished so far. With --dry-run
it times a few steps and estimates the rest. Each part saves a record of its own.

short     120 steps of ResNet-18 on three sets, with ProtoReg's ablation. The default; six hours.
defaults  The options that follow the run against their fixed values: 200 steps, judged on
          validation photos alone.
long      2,000 steps of a RegNet on two sets.
dinov2    200 steps of DINOv2's top blocks, untuned, with Concept-Tuning on the class token.

The last three are sized for about twelve hours together. In `short` and `long` each method first
gets four trials on the aircraft's validation photos, whose winner then serves on every set.
"""

import argparse
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

import fieldmark
from benchmarks.results import save
from fieldmark import progress
from fieldmark.config.recipes import FIXED_OPTIONS
from fieldmark.evaluation.metrics import ALPHA
from fieldmark.experiments.dry_run import estimate as estimate_work
from fieldmark.experiments.grid import Cell, grid
from fieldmark.experiments.results import CellResult, photo_scores, summarise
from fieldmark.experiments.scheduler import run_study
from fieldmark.experiments.statistics import Estimate, holm, over_seeds, pooled
from fieldmark.experiments.study import Study
from fieldmark.reporting.tables import Table

SETTINGS = {
    "backbone": "resnet18.a1_in1k",
    "size": 128,
    "epochs": 6,
    "balance": "off",
    "precision": "fp32",  # on whichever machine resumes it
}
LOW = {"rate": 0.15, "steps_per_epoch": 20}  # or 15% of the cars would get only 30 steps
FULL = {"rate": 1.0}
SETS = ("birds", "aircraft", "cars")
TUNED_ON = "aircraft"  # the cars have too few validation photos, and ImageNet knows the birds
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
LONG_SETS = ("birds", "aircraft")
LONG_TRIAL_EPOCHS = 5
# The contrastive methods start from a probe. lp-ft shows how much of a gain is that start's.
LONG_METHODS = (*METHODS[:6], "bi-tuning", "co-tuning")
STRONG_PROBE = {"method": "probe", "probe_solver": "best"}  # it chooses its own head
BRIEF = {"epochs": 4, "steps_per_epoch": 50}
DEFAULTS = LONG | BRIEF | {"select": "last", "score_test": False, "report": False}
DINOV2 = SETTINGS | BRIEF | {"backbone": "dinov2-small", "size": 112}
DINOV2_ARMS = {
    "probe": STRONG_PROBE,
    **{name: {"method": name, "cached_views": 0} for name in ("ce", "lp-ft")},
    "concept-tuning": {"method": "concept-tuning", "cached_views": 0, "predict_from": "backbone"},
}


def top1(result: CellResult) -> Any:
    return photo_scores(result, "top1")


def drop(result: CellResult) -> Any:
    return [result.drop("waterbirds")]


def ece(result: CellResult) -> Any:
    return [result.test["ece_uncalibrated"]]


@dataclass(frozen=True)
class Claim:
    """That the measures of `higher` add up to more than those of `lower`, over `sets`."""

    text: str
    higher: Sequence[tuple[str, str]]  # variant and label budget
    lower: Sequence[tuple[str, str]]
    sets: Sequence[str] = SETS
    measure: Callable[[CellResult], Any] = top1

    @property
    def is_seeds_only(self) -> bool:
        """With one figure a run, the test cannot count the luck of the test photos."""
        return self.measure is not top1


def claim(text: str, higher: str, lower: str, amount: str = "15%", **more: Any) -> Claim:
    return Claim(text, [(higher, amount)], [(lower, amount)], **more)


def beats(higher: str, lower: str, amount: str = "15%", sets: Sequence[str] = SETS) -> Claim:
    return claim(f"{higher} beats {lower} at {amount}", higher, lower, amount, sets=sets)


def ablated(text: str, higher: str, lower: str) -> Claim:
    return claim(text, higher, lower, sets=["aircraft"])


def drops_less(arm: str) -> Claim:
    return claim(f"{arm} loses less than ce on Waterbirds", "ce", arm, sets=["birds"], measure=drop)


CLAIMS = {
    "ProtoReg": [
        beats("protoreg", "ce"),
        beats("protoreg-lp", "ce"),
        beats("protoreg-lp", "lp-ft"),
        beats("protoreg-lp", "robust-ft"),
        beats("protoreg-lp", "protoreg"),
        beats("protoreg", "ce", "100%"),
        beats("protoreg-lp", "ce", "100%"),
        Claim(
            "protoreg-lp gains more at 15% than at 100%",
            [("protoreg-lp", "15%"), ("ce", "100%")],
            [("ce", "15%"), ("protoreg-lp", "100%")],
        ),
        ablated("Aggregation alone beats both weights at 0", "refined aggr", "neither"),
        ablated("Separation adds to aggregation", "refined both", "refined aggr"),
        ablated("Refined prototypes beat fixed ones", "refined both", "fixed both"),
        drops_less("protoreg"),
        drops_less("protoreg-lp"),
        claim("protoreg has a lower raw calibration error than ce", "ce", "protoreg", measure=ece),
    ],
    "Concept-Tuning": [
        beats("concept-tuning-rare", "ce"),
        beats("concept-tuning", "ce"),
        beats("concept-tuning", "concept-tuning-rare"),
        beats("concept-tuning", "delta"),
    ],
}


def beat_on_two_sets(higher: Sequence[str], lower: Sequence[str]) -> list[Claim]:
    return [beats(one, other, sets=LONG_SETS) for one in higher for other in lower]


LONG_CLAIMS = {
    "ProtoReg": beat_on_two_sets(["protoreg", "protoreg-lp"], ["ce"]),
    "Concept-Tuning": [
        *beat_on_two_sets(["concept-tuning-rare"], ["ce"]),
        *beat_on_two_sets(["concept-tuning"], ["ce", "lp-ft", "probe"]),
    ],
    "Baselines": beat_on_two_sets(["bi-tuning", "co-tuning"], ["ce"]),
}
DINOV2_CLAIMS = {"Concept-Tuning": beat_on_two_sets(["concept-tuning"], ["ce", "lp-ft", "probe"])}


def weigh(claim: Claim, results: Sequence[CellResult]) -> Estimate | None:
    """None until every set has two seeds that all of the claim's variants finished."""
    found = {(r.dataset, r.seed, r.arm, r.amount): r for r in results if r.test}
    terms = [(1, term) for term in claim.higher] + [(-1, term) for term in claim.lower]
    estimates = []
    for name in claim.sets:
        table = [
            sum(sign * np.asarray(claim.measure(found[name, seed, *term])) for sign, term in terms)
            for seed in sorted({result.seed for result in results})
            if all((name, seed, *term) in found for _, term in terms)
        ]
        if len(table) < 2:
            return None
        estimates.append(over_seeds(table))
    return pooled(estimates)


def verdicts(
    results: Sequence[CellResult], by_paper: Mapping[str, Sequence[Claim]] = CLAIMS
) -> list[dict[str, Any]]:
    """Corrected for all the claims, whether they can be tested yet or not."""
    claims = [(paper, each) for paper, own in by_paper.items() for each in own]
    estimates = [weigh(each, results) for _, each in claims]
    corrected = holm([estimate.p if estimate else 1.0 for estimate in estimates])
    rows = []
    for (paper, each), estimate, p in zip(claims, estimates, corrected, strict=True):
        row = {"paper": paper, "claim": each.text, "verdict": "not tested"}
        if estimate:
            found = "holds" if estimate.mean > 0 else "does not hold"
            row |= {"difference": estimate.mean, "margin": estimate.margin(), "p": p}
            row["verdict"] = found if p < ALPHA else "within noise"
            if each.is_seeds_only:
                row["verdict"] += " (seeds only)"
        rows.append(row)
    return rows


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
            path, tests = path / "CUB_200_2011", {"waterbirds": data / "waterbirds"}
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


def tuned(
    arguments: argparse.Namespace, folder: str, method: str, settings: Mapping[str, Any]
) -> Any:
    out = arguments.work / folder / method
    if arguments.report:
        if not (out / "results.json").exists():
            raise SystemExit(f"Nothing to report yet: {method} is still to be tuned.")
        return json.loads((out / "results.json").read_text())
    search = {"method": method, "trials": arguments.trials, "ray": arguments.ray}
    search["dry_run"] = arguments.dry_run
    found = fieldmark.tune(arguments.data / TUNED_ON, out, **search, **settings)
    return {"best": {}} | found


def short(arguments: argparse.Namespace) -> None:
    settings = SETTINGS | arguments.set
    tunings = {
        method: tuned(arguments, "tuning", method, LOW | FIXED_OPTIONS.get(method, {}) | settings)
        for method in METHODS
    }
    chosen = {method: tuning["best"] for method, tuning in tunings.items()}
    cells = cells_of(arguments.data, chosen, settings, arguments.seeds, arguments.full_seeds)
    judge(arguments, "", cells, CLAIMS, settings | {"low": LOW}, tunings)


def long(arguments: argparse.Namespace) -> None:
    settings = LONG | arguments.set
    trial = {"rate": LOW["rate"]} | LONG | {"epochs": LONG_TRIAL_EPOCHS} | arguments.set
    tunings = {name: tuned(arguments, "tuning-long", name, trial) for name in LONG_METHODS}
    arms = {name: {"method": name, **tuning["best"]} for name, tuning in tunings.items()}
    cells = cells_on_two_sets(arguments, {"probe": STRONG_PROBE} | arms, settings)
    judge(arguments, "-long", cells, LONG_CLAIMS, settings | {"trial": trial}, tunings)


def dinov2(arguments: argparse.Namespace) -> None:
    settings = DINOV2 | arguments.set
    cells = cells_on_two_sets(arguments, DINOV2_ARMS, settings)
    judge(arguments, "-dinov2", cells, DINOV2_CLAIMS, settings, {})


def defaults(arguments: argparse.Namespace) -> None:
    """A `Study` scores every cell on test photos, so these are plain runs that leave them out."""
    settings, arms = DEFAULTS | arguments.set, {}
    for method, options in FIXED_OPTIONS.items():
        arms |= {method: {"method": method}, f"{method} fixed": {"method": method, **options}}
    cells, work = cells_on_two_sets(arguments, arms, settings), arguments.work / "study-defaults"
    if arguments.dry_run:
        print_estimate("study-defaults", Study(cells, work), {})
        return
    top1: dict[str, dict[str, list[float]]] = {
        arm: {name: [] for name in LONG_SETS} for arm in arms
    }
    for cell in cells:
        out = work / f"{cell.variant} {cell.dataset} {cell.config.general.seed}".replace(" ", "-")
        if arguments.report and not (out / "metrics.json").exists():
            break  # cells come seed by seed, so the scores so far still pair up
        run = fieldmark.train(out=out, quiet=True, **cell.config.explicit)
        top1[cell.variant][cell.dataset].append(run.metrics["val"]["top1"])
        print(f"{cell}: validation top-1 {run.metrics['val']['top1']:.1%}", flush=True)
    gains = {name: validation_gain(top1[name], top1[f"{name} fixed"]) for name in FIXED_OPTIONS}
    save(f"{arguments.name}-defaults", {"settings": settings, "gains": gains, "val_top1": top1})


def validation_gain(
    new: Mapping[str, Sequence[float]], old: Mapping[str, Sequence[float]]
) -> dict[str, float | None]:
    """The mean over the sets of the difference, paired by seed. The margin needs two seeds."""
    by_set = [[a - b for a, b in zip(new[name], old[name], strict=False)] for name in new]
    seeds = min(map(len, by_set))
    estimates = [over_seeds(np.transpose([each])) for each in by_set if seeds > 1]
    return {
        "difference": fmean(map(fmean, by_set)) if seeds else None,
        "margin": pooled(estimates).margin() if estimates else None,
    }


def print_estimate(name: str, study: Study, tunings: Mapping[str, Any]) -> None:
    """The timed steps have nearly empty queues, so the contrastive methods will take longer."""
    estimates = [estimate_work(study), *tunings.values()]
    seconds = sum(each["seconds"] for each in estimates)
    print(
        f"{name}: {len(study.cells)} trainings, about {progress.duration(seconds)} with any tuning."
    )
    for each in estimates:
        for variant, why in each["problems"].items():
            print(f"{variant} would fail: {why}")


def judge(
    arguments: argparse.Namespace,
    suffix: str,
    cells: Sequence[Cell],
    by_paper: Mapping[str, Sequence[Claim]],
    settings: Mapping[str, Any],
    tunings: Mapping[str, Any],
) -> None:
    """Train the cells that are left, then save and print the verdicts."""
    study, is_stopped = Study(cells, arguments.work / f"study{suffix}"), False
    if arguments.dry_run:
        print_estimate(f"study{suffix}", study, tunings)
        return
    try:
        results = study.finished() if arguments.report else run_study(study, arguments.ray)
    except KeyboardInterrupt:
        results, is_stopped = study.finished(), True

    claims = verdicts(results, by_paper)
    figures = {
        "settings": settings,
        "finished": [sum(result.test is not None for result in results), len(cells)],
        "claims": claims,
        "rows": [asdict(row) for row in summarise(results)],
        "trials": {method: tuning["trials"] for method, tuning in tunings.items()},
        "cells": [result.to_json() | {"hits": result.hits} for result in results],
    }
    save(arguments.name + suffix, figures)
    print_verdicts(claims)
    if is_stopped:
        raise SystemExit("Stopped. Run the same command to go on.")


def print_verdicts(claims: Sequence[Mapping[str, Any]]) -> None:
    lines = [
        [row["paper"], row["claim"], row["verdict"], "", ""]
        if "p" not in row
        else [
            *(row[key] for key in ("paper", "claim", "verdict")),
            f"{100 * row['difference']:+.1f} ± {100 * row['margin']:.1f}",
            f"{row['p']:.3f}",
        ]
        for row in claims
    ]
    print(Table(("Paper", "Claim", "Verdict", "Points in its favour", "p"), lines).markdown())
    print("Seeds only: the margin and p leave out the luck of the test photos.")


def main() -> None:
    parts = {part.__name__: part for part in (short, defaults, long, dinov2)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=["short"])
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--report", action="store_true")
    mode.add_argument("--dry-run", action="store_true")
    parser.add_argument("--seeds", type=int, default=3, help="at the low rate")
    parser.add_argument("--full-seeds", type=int, default=2, help="at the full rate, in short")
    parser.add_argument("--trials", type=int, default=4)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--ray", metavar="ADDRESS", help="not used by defaults")
    parser.add_argument("--name", default="study", help="starts the names in benchmarks/results")
    arguments = parser.parse_args()
    arguments.set = dict(each.split("=", 1) for each in arguments.set)
    for name in arguments.parts:
        parts[name](arguments)


if __name__ == "__main__":
    main()
