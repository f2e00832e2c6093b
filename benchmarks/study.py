"""The claims of both papers at the scale of two cores: about six hours.

    python -m benchmarks.study DATA WORK [--report]

DATA holds birds/CUB_200_2011, aircraft, cars and waterbirds. Killed and started again, it goes on
where it was. With --report it trains nothing, and judges what is finished so far.

In order: four trials for each method on the aircraft's validation photos, whose winner then serves
on every set (an hour); 15% of the photos and ProtoReg's ablation, seed by seed (three and a half);
all the photos, for plain tuning and both ProtoRegs (half an hour a seed).
"""

import argparse
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

import fieldmark
from benchmarks.results import save
from fieldmark.evaluation.metrics import ALPHA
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


def beats(higher: str, lower: str, amount: str = "15%") -> Claim:
    return claim(f"{higher} beats {lower} at {amount}", higher, lower, amount)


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


def verdicts(results: Sequence[CellResult]) -> list[dict[str, Any]]:
    """Corrected for all the claims, whether they can be tested yet or not."""
    claims = [(paper, each) for paper, own in CLAIMS.items() for each in own]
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


def cells_of(
    data: Path,
    chosen: Mapping[str, Mapping[str, Any]],
    settings: Mapping[str, Any],
    seeds: int,
    full_seeds: int,
) -> list[Cell]:
    def on(name: str, variants: Mapping[str, Any], budget: Mapping[str, Any], seed: int) -> Any:
        path, tests = data / name, {}
        if name == "birds":
            path, tests = path / "CUB_200_2011", {"waterbirds": data / "waterbirds"}
        more = {"settings": settings, "tests": tests, "dataset": name}
        return grid(variants, path, label_budgets=[budget], seeds=[seed], **more)

    methods = {name: {"method": name, **chosen[name]} for name in METHODS}
    # A term that tuning switched off gets its default back, or there would be nothing to take out.
    whole = {key: value for key, value in methods["protoreg"].items() if value != 0}
    ablation = {name: whole | changes for name, changes in ABLATION.items()}
    full = {name: methods[name] for name in AT_FULL_RATE}
    cells = []
    for seed in range(seeds):
        cells += [cell for name in SETS for cell in on(name, methods, LOW, seed)]
        cells += on("aircraft", ablation, LOW, seed)
    for seed in range(full_seeds):
        cells += [cell for name in SETS for cell in on(name, full, FULL, seed)]
    return cells


def tuned(arguments: argparse.Namespace, method: str, settings: Mapping[str, Any]) -> Any:
    out = arguments.work / "tuning" / method
    if arguments.report:
        if not (out / "results.json").exists():
            raise SystemExit(f"Nothing to report yet: {method} is still to be tuned.")
        return json.loads((out / "results.json").read_text())
    search = {"method": method, "trials": arguments.trials, "ray": arguments.ray}
    return fieldmark.tune(arguments.data / TUNED_ON, out, **search, **LOW | settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--report", action="store_true")
    parser.add_argument("--seeds", type=int, default=3, help="at the low rate")
    parser.add_argument("--full-seeds", type=int, default=2, help="at the full rate")
    parser.add_argument("--trials", type=int, default=4)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--ray", metavar="ADDRESS")
    parser.add_argument("--name", default="study", help="of the file in benchmarks/results")
    arguments = parser.parse_args()
    settings = SETTINGS | dict(each.split("=", 1) for each in arguments.set)

    tunings = {method: tuned(arguments, method, settings) for method in METHODS}
    chosen = {method: tuning["best"] for method, tuning in tunings.items()}
    cells = cells_of(arguments.data, chosen, settings, arguments.seeds, arguments.full_seeds)
    study, results = Study(cells, arguments.work / "study"), None
    if not arguments.report:
        with suppress(KeyboardInterrupt):
            results = run_study(study, arguments.ray)
    results = results or study.finished()

    claims = verdicts(results)
    figures = {
        "settings": settings | {"low": LOW},
        "finished": [sum(result.test is not None for result in results), len(cells)],
        "claims": claims,
        "rows": [asdict(row) for row in summarise(results)],
        "trials": {method: tuning["trials"] for method, tuning in tunings.items()},
        "cells": [result.to_json() | {"hits": result.hits} for result in results],
    }
    save(arguments.name, figures)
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


if __name__ == "__main__":
    main()
