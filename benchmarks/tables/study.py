"""Tables of the study of the papers' claims."""

import re
from statistics import mean

from benchmarks.tables.records import Record, difference, load, markdown, percent, table

SHORT_SETS = ("birds", "aircraft", "cars")
LONG_SETS = ("birds", "aircraft")
MIN_SEEDS = 3

# A record names only the last of its several processors, so the study's page gives the hardware.


def verdicts(claims: list[Record], methods: set[str]) -> str:
    names = "|".join(sorted(methods, key=len, reverse=True))
    rows = []
    for claim in claims:
        points = p = ""
        if "p" in claim:
            points = difference(claim["difference"], claim["margin"])
            p = f"{claim['p']:.3f}" if claim["p"] >= 0.001 else "< 0.001"
        rows.append(
            {
                "Claim": re.sub(rf"\b({names})\b", r"`\1`", claim["claim"]),
                "Verdict": claim["verdict"].capitalize(),
                "Points in its favour": points,
                "p": p,
            }
        )
    return markdown(rows)


def long_verdicts(name: str) -> str:
    """Format the claims of a part that compares its arms with those of `long`."""
    record = load(name)
    arms = {"probe", *load("study-long")["chosen"], *(cell["arm"] for cell in record["cells"])}
    claims = [c | {"claim": c["claim"].removesuffix(" at 15%")} for c in record["claims"]]
    return verdicts(claims, arms)


def study_summaries(name: str, amount: str = "15%") -> dict[str, dict[str, Record]]:
    """Return the summaries over seeds as {variant: {data set: summary}}, best variant first."""
    variants: dict[str, dict[str, Record]] = {}
    for row in load(name)["rows"]:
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


def chosen_settings(record: Record, method: str) -> str:
    chosen = record["chosen"].get(method, {})
    return " ".join(f"`{key}={value:g}`" for key, value in chosen.items())


@table
def study_long_claims() -> str:
    return long_verdicts("study-long")


@table
def study_retuned_claims() -> str:
    return long_verdicts("study-retuned")


def accuracy_on_two_sets(variants: dict[str, dict[str, Record]]) -> str:
    rows = [
        {
            "Method": f"`{method}`",
            **{name.capitalize(): with_margin(summaries[name]) for name in LONG_SETS},
            **mean_and_waterbirds(summaries),
        }
        for method, summaries in variants.items()
        if all(name in summaries and summaries[name]["seeds"] >= MIN_SEEDS for name in LONG_SETS)
    ]
    return markdown(sorted(rows, key=lambda row: -float(row["Mean"])))


@table
def study_long() -> str:
    variants = study_summaries("study-long")
    variants["ce-retuned"] = variants["ce"] | study_summaries("study-retuned")["ce-retuned"]
    return accuracy_on_two_sets(variants)


@table
def study_dinov2() -> str:
    return accuracy_on_two_sets(study_summaries("study-dinov2"))


@table
def study_dinov2_claims() -> str:
    return long_verdicts("study-dinov2")


@table
def study_long_tuning() -> str:
    long, retuned = load("study-long"), load("study-retuned")
    searches = [(method, "Aircraft", long) for method in long["chosen"]]
    rows = [
        {
            "Method": f"`{method}`",
            "Tuned on": name,
            "Chose": chosen_settings(record, method) or "Its defaults",
            "Validation top-1": percent(max(t["score"] or 0 for t in record["trials"][method])),
        }
        for method, name, record in [*searches, ("ce", "Birds", retuned)]
    ]
    return markdown(rows)


@table
def study_claims() -> str:
    """ProtoReg's claims that the long runs leave open."""
    record, replaced = load("study"), {claim["claim"] for claim in load("study-long")["claims"]}
    claims = [
        claim
        for claim in record["claims"]
        if claim["paper"] == "ProtoReg" and claim["claim"] not in replaced
    ]
    return verdicts(claims, {cell["method"] for cell in record["cells"]})


@table
def study_few_photos() -> str:
    cells = [cell for cell in load("study")["cells"] if cell["amount"] == "15%"]
    rows = []
    for method, summaries in study_summaries("study").items():
        # The ablation's variants ran on one set, and the long runs replace Concept-Tuning's.
        if len(summaries) < len(SHORT_SETS) or method.startswith("concept-tuning"):
            continue
        tests = [cell["test"] for cell in cells if cell["arm"] == method]
        rows.append(
            {
                "Method": f"`{method}`",
                **{name.capitalize(): with_margin(summaries[name]) for name in SHORT_SETS},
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
            **{name.capitalize(): ", ".join(top1[method, name]) for name in SHORT_SETS},
            **mean_and_waterbirds(summaries),
        }
        for method, summaries in study_summaries("study", "100%").items()
    ]
    return markdown(rows)


@table
def study_ablation() -> str:
    summaries = study_summaries("study")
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
