"""Tables of `auto` against its budget and its peers."""

from collections.abc import Iterable, Iterator
from itertools import chain, product, takewhile
from pathlib import Path
from statistics import mean

from benchmarks.tables.records import DATASETS, RESULTS, Record, load, markdown, percent, table
from fieldmark.progress import parse_duration

NOT_RUN = "not run"
UNEVEN = "solar-cells"  # the one set whose top-1 and balanced accuracy differ much
BUDGETS = ("2m", "10m", "30m")
PHOTOS = {"5-shots": "Five", "all": "All"}
PLAIN_SCRIPTS = {
    f"plain-{name}": f"Script, `{name}`" for name in ("dinov2-small", "dinov2-base", "siglip2-base")
}
TUNED_PEERS = {"fastai": "fastai", "autogluon": "AutoGluon"}


def run_paths(dataset: str, case: str) -> list[Path]:
    return sorted(RESULTS.glob(f"budget-{dataset}-{case}-seed-*.json"))


def runs(dataset: str, case: str) -> list[Record]:
    """The record of each seed."""
    return [load(path.stem) for path in run_paths(dataset, case)]


def mean_top1(records: list[Record]) -> str:
    if not records:
        return "not measured"
    return f"{percent(mean_score(records, 'top1'))}%"


def comparisons() -> Iterator[tuple[Record, str, dict[str, list[Record]]]]:
    """For each set and number of photos: its first cells, the score's name and each tool's records.

    fieldmark's are those of the budget with the most draws, and of the default one in a tie. A
    peer's are of the same draws, from the first on, and of the same budget if it has a time limit.
    """
    for photos, (dataset, title) in product(PHOTOS, DATASETS.items()):
        budget = max(BUDGETS, key=lambda b: (len(run_paths(dataset, f"{photos}-{b}")), b == "10m"))
        found = {"fieldmark": runs(dataset, f"{photos}-{budget}")}
        seeds = [path.stem.rpartition("-")[2] for path in run_paths(dataset, f"{photos}-{budget}")]
        for peer in (*PLAIN_SCRIPTS, *TUNED_PEERS):
            tool = f"{peer}-{parse_duration(budget):g}s" if peer in TUNED_PEERS else peer
            names = [f"peer-{tool}-{dataset}-{photos}-seed-{seed}" for seed in seeds]
            if recorded := [*takewhile(lambda name: (RESULTS / f"{name}.json").exists(), names)]:
                found[peer] = list(map(load, recorded))
        for score in ("top1", "balanced") if dataset == UNEVEN else ("top1",):
            cells = {"Set": title if score == "top1" else f"{title}, balanced accuracy"}
            yield cells | {"Photos a class": PHOTOS[photos], "Budget": budget}, score, found


def mean_score(records: list[Record], score: str) -> float:
    return mean(record["test"][score] for record in records)


def best_of(found: dict[str, list[Record]], score: str, tools: Iterable[str]) -> str:
    """The best tool's mean. If it has fewer draws than fieldmark, fieldmark's on those follows."""
    measured = [found[tool] for tool in tools if found.get(tool)]
    if not measured:
        return NOT_RUN
    best, ours = max(measured, key=lambda each: mean_score(each, score)), found["fieldmark"]
    cell = f"{percent(mean_score(best, score))}%"
    if len(best) < len(ours):
        cell += f" (ours {percent(mean_score(ours[: len(best)], score))}%)"
    return cell


def without_empty_columns(rows: list[Record]) -> list[Record]:
    kept = [title for title in rows[0] if any(row[title] != NOT_RUN for row in rows)]
    return [{title: row[title] for title in kept} for row in rows]


@table
def headline() -> str:
    columns = {
        "fieldmark": ["fieldmark"],
        "Best plain script": [*PLAIN_SCRIPTS],
        "Best other tool": [*TUNED_PEERS],
    }
    rows = [
        cells | {title: best_of(found, score, tools) for title, tools in columns.items()}
        for cells, score, found in comparisons()
    ]
    return markdown(without_empty_columns(rows))


@table
def peers() -> str:
    rows, records, titles = [], [], {"fieldmark": "fieldmark"} | PLAIN_SCRIPTS | TUNED_PEERS
    for cells, score, found in comparisons():
        row = cells | {title: best_of(found, score, [tool]) for tool, title in titles.items()}
        row["Errors against the best script"] = ""
        draws = len(found["fieldmark"])
        scores = {k: mean_score(v, score) for k, v in found.items() if v and len(v) == draws}
        if (plain := scores.keys() & PLAIN_SCRIPTS.keys()) and "fieldmark" in scores:
            change = (1 - scores["fieldmark"]) / (1 - max(scores[tool] for tool in plain)) - 1
            row["Errors against the best script"] = f"{change:+.0%}".replace("-", "\N{MINUS SIGN}")
        rows.append(row)
        records += chain(*found.values())
    return markdown(without_empty_columns(rows), *records)


def shipped_model(record: Record) -> str:
    (stage,) = (each for each in record["stages"] if each["name"] == record["selected"])
    settings, first = stage["settings"], f"`{record['backbone']}`"
    if stage["method"] != "probe":
        epochs = settings.get("stop_after", settings["epochs"])
        first += f" ({epochs} epochs at {settings['size']} px)"
    return " + ".join([first, *(f"`{name}`" for name in [*record.get("weights", ())][1:])])


@table
def budgets() -> str:
    rows, records = [], []
    for (dataset, title), photos, budget in product(DATASETS.items(), PHOTOS, BUDGETS):
        if found := runs(dataset, f"{photos}-{budget}"):
            records += found
            rows.append(
                {
                    "Set": title,
                    "Photos a class": PHOTOS[photos],
                    "Budget": budget,
                    "Runs": len(found),
                    "Top-1": mean_top1(found),
                    "Balanced": f"{percent(mean_score(found, 'balanced'))}%",
                    "Longest training": f"{max(each['training_seconds'] for each in found):,.0f} s",
                    "Peak memory": f"{max(each['peak_mb'] for each in found) / 1000:.1f} GB",
                    "Photos a second": f"{min(each['photos_per_second'] for each in found):.1f}",
                    "Shipped model": "; ".join(dict.fromkeys(map(shipped_model, found))),
                }
            )
    return markdown(rows, *records)


@table
def names_alone() -> str:
    names = {title: f"budget-{dataset}-names" for dataset, title in DATASETS.items()}
    records = {t: load(name) for t, name in names.items() if (RESULTS / f"{name}.json").exists()}
    rows = [
        {
            "Set": title,
            "Top-1": mean_top1([record]),
            "Calibration error": f"{record['test']['ece']:.3f}",
            "Training": f"{record['training_seconds']:.0f} s",
        }
        for title, record in records.items()
    ]
    return markdown(rows, *records.values())


@table
def deadlines() -> str:
    records = [load(path.stem) for path in sorted(RESULTS.glob("deadlines-*.json"))]
    rows = [
        {
            "Case": title,
            "Budget": f"{record['budget_seconds']:,.0f} s",
            "Time": f"{case['seconds']:,.0f} s",
            "First model on disk": f"{case['first_model_seconds']:,.0f} s",
            "Photos used": f"{case['counts']['train'] + case['counts']['val']:,}",
            "Size": f"{case['stages'][0]['settings']['size']} px",
        }
        for record in records
        for title, case in record["cases"].items()
    ]
    return markdown(rows, *records)


@table
def calibration() -> str:
    records = {t: found[0] for name, t in DATASETS.items() if (found := runs(name, "all-10m"))}
    rows = [
        {
            "Set": title,
            "Held-out photos": f"{record['rates']['held_out_photos']:,}",
            "Calibration error": f"{record['test']['ece']:.3f}",
            "Coverage of the 90% sets": f"{record['rates']['coverage']:.1%}",
            "Mean set size": f"{record['rates']['mean_candidates']:.2f}",
            "Flagged unknown, nominally 5%": f"{record['rates']['flagged']:.1%}",
        }
        for title, record in records.items()
    ]
    return markdown(rows, *records.values())
