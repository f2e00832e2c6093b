"""Rewrite the tables of the README and the docs from the records in benchmarks/results.

    python -m benchmarks.tables

To add a table, write a function here that returns `markdown(rows, record)` and decorate it with
`@table`. Then put these two lines where it belongs in one of PAGES, with the function's name:

    <!-- table: NAME -->
    <!-- end table -->
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, product
from pathlib import Path
from statistics import mean, median
from typing import Any

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results"
PAGES = [ROOT / "README.md", ROOT / "docs/results.md", ROOT / "docs/study.md"]
# The body may not hold another marker, or a missing end marker would swallow the prose after it.
BLOCK = re.compile(r"<!-- table: (\w+) -->\n(?:(?!<!-- table: ).)*?<!-- end table -->", re.DOTALL)
TABLES: dict[str, Callable[[], str]] = {}

Record = dict[str, Any]

DATASETS = {"cub_200_2011": "Birds", "aircraft": "Aircraft", "cars": "Cars"}
DATASETS |= {"coins": "Coins", "solar-cells": "Solar cells"}
NOT_RUN = "not run"
UNEVEN = "solar-cells"  # the one set whose top-1 and balanced accuracy differ much
PHOTOS = {"5-shots": "Five", "all": "All"}
PLAIN_SCRIPTS = {
    f"plain-{name}": f"Script, `{name}`" for name in ("dinov2-small", "dinov2-base", "siglip2-base")
}
TUNED_PEERS = {"fastai": "fastai", "autogluon": "AutoGluon"}
STUDY_DATASETS = ("birds", "aircraft", "cars")


def table(function: Callable[[], str]) -> Callable[[], str]:
    """Register a table under its function's name."""
    TABLES[function.__name__] = function
    return function


def load(name: str) -> Record:
    return json.loads((RESULTS / f"{name}.json").read_text(encoding="utf-8"))


def processor(record: Record) -> str:
    machine = record["machine"]
    if machine["gpu"]:
        return machine["gpu"]
    if machine.get("native_bf16"):
        return f"{machine['instructions']} with bf16"
    return machine["instructions"]


def markdown(rows: list[Record], *records: Record) -> str:
    """Format rows of {column: cell} as a table, followed by the hardware of `records`."""
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in [rows[0], *map(dict.values, rows)]]
    lines.insert(1, "|" + "---|" * len(rows[0]))
    machines: dict[tuple[int, str], set[str]] = {}
    for record in records:
        cores, torch = record["machine"]["cores"], record["machine"]["torch"].partition("+")[0]
        machines.setdefault((cores, torch), set()).add(processor(record))
    for (cores, torch), processors in machines.items():
        lines += ["", f"Hardware: {cores} cores ({'; '.join(sorted(processors))}), torch {torch}."]
    return "\n".join(lines)


def percent(fraction: float) -> str:
    return f"{100 * fraction:.1f}"


def difference(fraction: float, margin: float) -> str:
    return f"{100 * fraction:+.1f} ± {percent(margin)}".replace("-", "\N{MINUS SIGN}")


@table
def feature_store() -> str:
    record = load("feature-store")
    commands = {
        "probe": "`train --method probe`",
        "auto": "`train`, until its first model is on disk",
        "check": "`check`",
        "evaluate": "`evaluate`",
        "predict": "`predict`, on all the photos",
    }
    rows = [
        {
            "Command": commands[name],
            "Empty store": f"{seconds['first']:.1f} s",
            "Again": f"{seconds['again']:.1f} s",
            "Share": f"{seconds['again'] / seconds['first']:.0%}",
        }
        for name, seconds in record["seconds"].items()
    ]
    return markdown(rows, record)


def run_paths(dataset: str, case: str) -> list[Path]:
    return sorted(RESULTS.glob(f"budget-{dataset}-{case}-seed-*.json"))


def runs(dataset: str, case: str) -> list[Record]:
    """The record of each seed."""
    return [load(path.stem) for path in run_paths(dataset, case)]


def mean_top1(records: list[Record]) -> str:
    if not records:
        return "not measured"
    return f"{percent(mean(record['test']['top1'] for record in records))}%"


def comparisons() -> Iterator[tuple[Record, dict[str, float], list[Record]]]:
    """For each set and number of photos: its first cells, each tool's score, and the records.

    A peer's score is its mean over the draws that fieldmark ran, if it has them all. The peers
    that fine-tune have ten minutes, so they stand only beside runs of that budget.
    """
    for photos, (dataset, title) in product(PHOTOS, DATASETS.items()):
        budget = "10m" if run_paths(dataset, f"{photos}-10m") else "2m"
        found = {"fieldmark": runs(dataset, f"{photos}-{budget}")}
        seeds = [path.stem.rpartition("-")[2] for path in run_paths(dataset, f"{photos}-{budget}")]
        for peer in (*PLAIN_SCRIPTS, *(TUNED_PEERS if budget == "10m" else ())):
            names = [f"peer-{peer}-{dataset}-{photos}-seed-{seed}" for seed in seeds]
            if all((RESULTS / f"{name}.json").exists() for name in names):
                found[peer] = list(map(load, names))
        for score in ("top1", "balanced") if dataset == UNEVEN and photos == "all" else ("top1",):
            cells = {"Set": title if score == "top1" else f"{title}, balanced accuracy"}
            means = {k: mean(each["test"][score] for each in v) for k, v in found.items() if v}
            cells |= {"Photos a class": PHOTOS[photos], "Budget": budget}
            yield cells, means, [*chain(*found.values())]


def best_of(scores: dict[str, float], tools: Iterable[str]) -> str:
    measured = [scores[tool] for tool in tools if tool in scores]
    return f"{percent(max(measured))}%" if measured else NOT_RUN


def without_empty_columns(rows: list[Record]) -> list[Record]:
    kept = [title for title in rows[0] if any(row[title] != NOT_RUN for row in rows)]
    return [{title: row[title] for title in kept} for row in rows]


@table
def headline() -> str:
    columns = {
        "fieldmark": ["fieldmark"],
        "Best plain script": [*PLAIN_SCRIPTS],
        "Best of fastai and AutoGluon": [*TUNED_PEERS],
    }
    rows = [
        cells | {title: best_of(scores, tools) for title, tools in columns.items()}
        for cells, scores, _ in comparisons()
    ]
    return markdown(without_empty_columns(rows))


@table
def peers() -> str:
    rows, records, titles = [], [], {"fieldmark": "fieldmark"} | PLAIN_SCRIPTS | TUNED_PEERS
    for cells, scores, found in comparisons():
        row = cells | {title: best_of(scores, [tool]) for tool, title in titles.items()}
        row["Errors against the best script"] = ""
        if (plain := scores.keys() & PLAIN_SCRIPTS.keys()) and "fieldmark" in scores:
            change = (1 - scores["fieldmark"]) / (1 - max(scores[tool] for tool in plain)) - 1
            row["Errors against the best script"] = f"{change:+.0%}".replace("-", "\N{MINUS SIGN}")
        rows.append(row)
        records += found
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
    for (dataset, title), photos, budget in product(DATASETS.items(), PHOTOS, ("2m", "10m", "30m")):
        if found := runs(dataset, f"{photos}-{budget}"):
            records += found
            rows.append(
                {
                    "Set": title,
                    "Photos a class": PHOTOS[photos],
                    "Budget": budget,
                    "Runs": len(found),
                    "Top-1": mean_top1(found),
                    "Balanced": f"{percent(mean(each['test']['balanced'] for each in found))}%",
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


@table
def out_of_distribution() -> str:
    record = load("shipping")
    titles = DATASETS | {"other_classes": "The other 10 species"}
    rows = [
        {
            "Unseen classes": titles[name],
            "Photos": scores["photos"],
            "AUROC of the out-of-distribution score": f"{scores['auroc']:.3f}",
            "AUROC of the maximum softmax": f"{scores['auroc_max_softmax']:.3f}",
            "Flagged": f"{scores['flagged']:.0%}",
            "Known photos flagged": f"{scores['known_flagged']:.1%}",
        }
        for name, scores in record["unknown"].items()
    ]
    return markdown(rows, record)


@table
def adding() -> str:
    record = load("shipping")
    rows = [
        {
            "Draw": number,
            "Time": f"{draw['seconds']:.1f} s",
            "Old 40: before": percent(draw["old_before"]),
            "Old 40: after `add`": percent(draw["old"]),
            "Old 40: nearest mean": percent(draw["old_nearest_mean"]),
            "New 10: after `add`": percent(draw["new"]),
            "New 10: nearest mean": percent(draw["new_nearest_mean"]),
        }
        for number, draw in enumerate(record["adding"], 1)
    ]
    return markdown(rows, record)


@table
def onnx() -> str:
    record = load("shipping")
    row = {
        "Photos": f"{record['onnx']['photos']:,}",
        "Same label as PyTorch": f"{record['onnx']['agreement']:.1%}",
        "Export time": f"{record['onnx']['export_seconds']:.0f} s",
    }
    return markdown([row], record)


@table
def serving() -> str:
    record = load("serving")
    memory = record["mb_after_each_round"]
    row = {
        "Requests": record["requests"],
        "Same label as `predict`": f"{record['agreement_with_predict']:.1%}",
        "Photos a second": f"{record['photos_per_second']:.1f}",
        "Idle memory": f"{record['idle_mb']:.0f} MB",
        f"After each of {len(memory)} rounds": f"{min(memory):.0f} to {max(memory):.0f} MB",
    }
    return markdown([row], record)


@table
def planted_faults() -> str:
    record = load("planted-faults-cub_200_2011")
    row = {
        "Photos": f"{record['photos']:,}",
        "Time": f"{record['seconds']:.0f} s",
        "Copies found": f"{record['copies_found']} of {record['planted']}",
        "Other pairs": len(record["false_pairs"]),
        "Wrong labels found": f"{record['swaps_in_all_doubts']} of {record['planted']}",
        "Among the first 60 reported": record["swaps_in_first_60"],
        "Other labels reported": record["doubts"] - record["swaps_in_all_doubts"],
    }
    return markdown([row], record)


@table
def million_rows() -> str:
    record = load("million-rows")
    listing, by_name = record["table"], record["bare_names"]
    tasks = [
        ("Listing a table", listing["rows"], listing["list_seconds"], listing),
        ("Splitting it, in the same process", listing["rows"], listing["split_seconds"], listing),
        ("Listing it by bare file names", by_name["rows"], by_name["list_seconds"], by_name),
        *(
            ("Searching for copies", s["photos"], s["seconds"], s)
            for s in record["duplicate_search"]
        ),
    ]
    rows = [
        {
            "Task": task,
            "Photos": f"{photos:,}",
            "Time": f"{seconds:.1f} s",
            "Peak memory": f"{process['peak_mb']:.0f} MB",
        }
        for task, photos, seconds, process in tasks
    ]
    return markdown(rows, record)


@table
def large_reports() -> str:
    record = load("big-report")
    titles = {
        "run_page": "The run page",
        "report_of_one_run": "`report --saved-only`, one run",
        "report_of_two_runs": "`report --saved-only`, two runs",
    }
    rows = [
        {
            "Page": title,
            "Size": f"{record[page]['page_mb']:.1f} MB",
            "Time": f"{record[page]['seconds']:.0f} s",
            "Peak memory": f"{record[page]['peak_mb'] / 1000:.1f} GB",
        }
        for page, title in titles.items()
    ]
    return markdown(rows, record)


def beside_timm(part: str, script: str) -> str:
    record = load(f"peers-{part}-cpu")
    titles = {
        "fieldmark": "fieldmark",
        "timm defaults": f"timm's `{script}`, defaults",
        "timm best": f"timm's `{script}`, faster flags",
        "bare step": "The bare step",
    }
    ratios = {tool: f"{ratio:.2f}" for tool, ratio in record["fieldmark_over"].items()}
    rows = [
        {
            "Tool": titles[tool],
            "Photos a second": f"{median(speeds):.1f}",
            "Range": f"{min(speeds):.1f} to {max(speeds):.1f}",
            "fieldmark over it": ratios.get(tool, ""),
        }
        for tool, speeds in record["photos_a_second"].items()
    ]
    return markdown(rows, record)


@table
def training_speed() -> str:
    return beside_timm("training", "train.py")


@table
def prediction_speed() -> str:
    return beside_timm("prediction", "inference.py")


@table
def photo_size() -> str:
    record = load("throughput-cpu")
    titles = {  # ResNet-50's speed stands in `training_speed`
        "resnet18 at 160 px": "256 px",
        "resnet18 at 160 px, from 3-megapixel files": "Enlarged to 3 megapixels",
    }
    rows = [
        {
            "Photos": title,
            "Plain PyTorch": f"{median(record[case]['photos_a_second']['plain']):.1f}",
            "fieldmark": f"{median(record[case]['photos_a_second']['ours']):.1f}",
            "Ratio": f"{record[case]['ratio']:.2f}",
        }
        for case, title in titles.items()
    ]
    return markdown(rows, record)


@table
def scaling() -> str:
    record = load("scaling")
    rows = [
        {
            "Photos": f"{photos:,}",
            "An epoch": f"{record[f'{photos} photos']['epoch_seconds']:.1f} s",
            "Peak memory": f"{record[f'{photos} photos']['peak_mb']:.0f} MB",
        }
        for photos in (128, 1280)
    ]
    return markdown(rows, record)


@table
def methods() -> str:
    accuracy, cost = load("few-shot-methods"), load("step-cost")
    rows = []
    for name, scores in sorted(accuracy["methods"].items(), key=lambda m: -m[1]["test"]["top1"]):
        test = scores["test"]
        rows.append(
            {
                "Method": f"`{name}`",
                "Test top-1": percent(test["top1"]),
                "Over `ce`": "" if name == "ce" else difference(test["gain"], test["margin"]),
                "Spare top-1": percent(scores["spare"]["top1"]),
                "Step time": f"{cost['methods'][name]['step']:.2f}",
                "Memory": f"{cost['methods'][name]['memory']:.2f}",
            }
        )
    return markdown(rows, accuracy, cost)


@table
def method_variants() -> str:
    record = load("few-shot-follow-up")
    rows = []
    for name, scores in record["spare"].items():
        method, *options, _seed = name.split(",")
        rows.append(
            {
                "Method": f"`{method}`",
                "Options": f"`{' '.join(options)}`",
                "Spare top-1": percent(scores["top1"]),
                "Over `ce`": difference(scores["gain"], scores["margin"]),
            }
        )
    return markdown(rows, record)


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


def render(page: str) -> str:
    """Return the page's text with every marked table generated afresh."""
    text, count = BLOCK.subn(
        lambda block: f"<!-- table: {block[1]} -->\n\n{TABLES[block[1]]()}\n\n<!-- end table -->",
        page,
    )
    if count != page.count("<!-- table: "):
        raise ValueError("Each <!-- table: NAME --> line needs an <!-- end table --> after it.")
    return text


def main() -> None:
    for page in PAGES:
        page.write_text(render(page.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()
