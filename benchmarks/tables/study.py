"""Tables of the study of the papers' claims."""

import re
from statistics import mean

from benchmarks.tables.records import Record, difference, load, markdown, percent, table

STUDY_DATASETS = ("birds", "aircraft", "cars")

# The study's record names only the last of its several processors, so its page gives the hardware.


@table
def study_claims() -> str:
    names = "|".join(sorted({c["method"] for c in load("study")["cells"]}, key=len, reverse=True))
    rows = [
        {
            "Claim": re.sub(rf"\b({names})\b", r"`\1`", claim["claim"]),
            "Verdict": claim["verdict"].capitalize(),
            "Points in its favour": difference(claim["difference"], claim["margin"]),
            "p": f"{claim['p']:.3f}",
        }
        for claim in load("study")["claims"]
    ]
    return markdown(rows)


def study_summaries(amount: str) -> dict[str, dict[str, Record]]:
    """Return the summaries over seeds as {variant: {data set: summary}}, best variant first."""
    variants: dict[str, dict[str, Record]] = {}
    for row in load("study")["rows"]:
        if row["amount"] == amount:
            variants.setdefault(row["arm"], {})[row["dataset"]] = row
    return dict(sorted(variants.items(), key=lambda v: -mean(s["mean"] for s in v[1].values())))


def with_margin(summary: Record) -> str:
    return f"{percent(summary['mean'])} ± {percent(summary['margin'])}"


def mean_and_waterbirds(summaries: dict[str, Record]) -> Record:
    waterbirds = summaries["birds"]["extra"]["waterbirds"]
    return {
        "Mean": percent(mean(summary["mean"] for summary in summaries.values())),
        "Waterbirds": percent(waterbirds["top1"]),
        "Drop": f"{waterbirds['drop']:.0%}",
    }


@table
def study_few_photos() -> str:
    cells = [cell for cell in load("study")["cells"] if cell["amount"] == "15%"]
    rows = []
    for method, summaries in study_summaries("15%").items():
        if len(summaries) < len(STUDY_DATASETS):
            continue  # a variant of the ablation, which ran on one set
        tests = [cell["test"] for cell in cells if cell["arm"] == method]
        rows.append(
            {
                "Method": f"`{method}`",
                **{name.capitalize(): with_margin(summaries[name]) for name in STUDY_DATASETS},
                **mean_and_waterbirds(summaries),
                "Raw ECE": f"{mean(test['ece_uncalibrated'] for test in tests):.2f}",
                "Calibrated ECE": f"{mean(test['ece'] for test in tests):.2f}",
            }
        )
    return markdown(rows)


@table
def study_all_photos() -> str:
    top1: dict[tuple[str, str], list[str]] = {}
    for cell in sorted(load("study")["cells"], key=lambda cell: cell["seed"]):
        if cell["amount"] == "100%":
            top1.setdefault((cell["arm"], cell["dataset"]), []).append(
                percent(cell["test"]["top1"])
            )
    rows = [
        {
            "Method": f"`{method}`",
            **{name.capitalize(): ", ".join(top1[method, name]) for name in STUDY_DATASETS},
            **mean_and_waterbirds(summaries),
        }
        for method, summaries in study_summaries("100%").items()
    ]
    return markdown(rows)


@table
def study_ablation() -> str:
    summaries = study_summaries("15%")
    variants = {
        "Neither": {"Fixed prototypes": "neither"},
        "Separation": {"Fixed prototypes": "fixed sep", "Refined": "refined sep"},
        "Aggregation": {"Fixed prototypes": "fixed aggr", "Refined": "refined aggr"},
        "Both": {"Fixed prototypes": "fixed both", "Refined": "refined both"},
    }
    rows = [
        {"Terms": terms, "Fixed prototypes": "", "Refined": ""}
        | {column: with_margin(summaries[name]["aircraft"]) for column, name in columns.items()}
        for terms, columns in variants.items()
    ]
    return markdown(rows)


@table
def study_defaults() -> str:
    record = load("study-defaults")

    def top1(arm: str) -> str:
        runs = [
            hits for seeds in record["val_hits"].get(arm, {}).values() for hits in seeds.values()
        ]
        return percent(mean(hits.count("1") / len(hits) for hits in runs)) if runs else ""

    def gain(name: str) -> str:
        found = record["gains"].get(name)
        return difference(found["difference"], found["margin"]) if found else ""

    rows = [
        {
            "Method": f"`{arm}`",
            "Defaults": top1(arm),
            "Fixed values": top1(f"{arm} fixed"),
            "Defaults over fixed": gain(f"{arm} over {arm} fixed"),
            "Defaults over `ce`": gain(f"{arm} over ce"),
        }
        for arm in record["val_hits"]
        if not arm.endswith(" fixed")
    ]
    return markdown(rows, record)
