"""What the papers claim, and the verdict of a study's results on each claim."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fieldmark.evaluation.metrics import ALPHA
from fieldmark.experiments.results import CellResult, photo_scores
from fieldmark.experiments.statistics import Estimate, holm, over_seeds, pooled
from fieldmark.reporting.tables import Table

SETS = ("birds", "aircraft", "cars")
LONG_SETS = ("birds", "aircraft")

Hits = Mapping[str, Mapping[str, str]]  # by set and seed: "1" for each photo that a run gets right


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
RETUNED_CLAIMS = {
    "ProtoReg": beat_on_two_sets(["protoreg-lp", "protoreg"], ["ce-retuned"]),
    "Concept-Tuning": beat_on_two_sets(["concept-tuning-rare", "concept-tuning"], ["ce-retuned"]),
    "Baselines": beat_on_two_sets(["lp-ft", "bi-tuning", "co-tuning"], ["ce-retuned"]),
}
RELEASED_CLAIMS = {
    "Concept-Tuning": [
        *beat_on_two_sets(["released"], ["ce"]),
        *beat_on_two_sets(["concept-tuning"], ["released"]),
    ]
}
DINOV2_CLAIMS = {"Concept-Tuning": beat_on_two_sets(["concept-tuning"], ["ce", "lp-ft", "probe"])}


def over_sets(tables: Sequence[Sequence[Any]]) -> Estimate | None:
    """The mean over the sets of tables with a row for each seed. None until each has two."""
    if any(len(table) < 2 for table in tables):
        return None
    return pooled([over_seeds(table) for table in tables])


def weigh(claim: Claim, results: Sequence[CellResult]) -> Estimate | None:
    """None until every set has two seeds that all of the claim's variants finished."""
    found = {(r.dataset, r.seed, r.arm, r.amount): r for r in results if r.test}
    terms = [(1, term) for term in claim.higher] + [(-1, term) for term in claim.lower]
    tables = [
        [
            sum(sign * np.asarray(claim.measure(found[name, seed, *term])) for sign, term in terms)
            for seed in sorted({result.seed for result in results})
            if all((name, seed, *term) in found for _, term in terms)
        ]
        for name in claim.sets
    ]
    return over_sets(tables)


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


def validation_gain(higher: Hits, lower: Hits) -> dict[str, float] | None:
    """The mean difference over the sets, paired by seed. None until each set has two seeds."""
    tables = []
    for name in LONG_SETS:
        own, other = higher.get(name, {}), lower.get(name, {})
        table = [
            [int(one) - int(two) for one, two in zip(own[seed], other[seed], strict=True)]
            for seed in sorted(own.keys() & other.keys())
        ]
        tables.append(table)
    estimate = over_sets(tables)
    return {"difference": estimate.mean, "margin": estimate.margin()} if estimate else None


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
