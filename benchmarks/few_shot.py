"""Accuracy from five photos a class: every method, and variants of those that fell below `ce`.

    python -m benchmarks.few_shot methods CUB_FOLDER WORK_FOLDER
    python -m benchmarks.few_shot follow-up CUB_FOLDER WORK_FOLDER

Killed and started again, it goes on where it was. Nothing here is timed.
"""

import argparse
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import fieldmark
from benchmarks.results import save
from fieldmark.algorithms.registry import BUILT_IN
from fieldmark.data.layouts import read_dataset
from fieldmark.experiments.grid import grid
from fieldmark.experiments.results import CellResult
from fieldmark.experiments.scheduler import run_study
from fieldmark.experiments.study import Study

EVERY_METHOD = {
    "backbone": "resnet18.a1_in1k",
    "size": 128,
    "shots": 5,
    "epochs": 8,
    "select": "last",  # choosing an epoch by 50 photos adds more noise than most methods differ by
}
METHODS = list(BUILT_IN)
SPARE_PER_CLASS = 10

# Variants that look into methods which fell below `ce`. They are judged on spare photos alone.
FOLLOW_UP: list[tuple[str, dict[str, Any]]] = [
    ("concept-tuning-rare", {"image_weight": 0.1, "patch_weight": 0.1}),
    ("concept-tuning-rare", {"patch_weight": 0}),
    ("co-tuning", {"weight": 0.5}),
    ("dr-tune", {"weight": 0.1}),
    ("l2-sp", {"weight": 0.1}),
    ("ce", {"lr": 3e-4}),
]


def train_all(variants: Mapping[str, Any], arguments: argparse.Namespace) -> dict[str, CellResult]:
    study = Study(grid(variants, arguments.data, settings=EVERY_METHOD), arguments.work)
    results = run_study(study, arguments.ray, keep_models=True)
    if errors := [f"{result.arm}: {result.error}" for result in results if result.error]:
        raise SystemExit("\n".join(errors))
    return {result.arm: result for result in results}


def spare_hits(result: CellResult, data: Path) -> list[bool]:
    """On unused training photos, since one validation photo a class is too few to choose by."""
    run, dataset = result.open_run(), read_dataset(data)
    used = {path for photos in run.split.photos.values() for path, _ in photos}
    spare: dict[str, list[Path]] = {}
    for sample in dataset.samples:
        if sample.split == "train" and sample.path not in used:
            spare.setdefault(sample.label, []).append(dataset.root / sample.path)
    labels = {path: label for label, paths in spare.items() for path in paths[:SPARE_PER_CLASS]}
    answers = fieldmark.predict(run, list(labels))
    return [answer.label == label for answer, label in zip(answers, labels.values(), strict=True)]


def against(hits: list[bool], baseline: list[bool]) -> dict[str, float]:
    """Top-1, and its paired difference from the baseline's with the 95% margin over photos."""
    differences = [int(ours) - int(theirs) for ours, theirs in zip(hits, baseline, strict=True)]
    return {
        "top1": statistics.mean(hits),
        "gain": statistics.mean(differences),
        "margin": 1.96 * statistics.stdev(differences) / len(hits) ** 0.5,
    }


def methods(arguments: argparse.Namespace) -> dict[str, Any]:
    results = train_all({name: {"method": name} for name in METHODS}, arguments)
    spare = {name: spare_hits(result, arguments.data) for name, result in results.items()}
    test = {name: [hit == "1" for hit in result.hits] for name, result in results.items()}
    table = {
        name: {"spare": against(spare[name], spare["ce"]), "test": against(test[name], test["ce"])}
        for name in METHODS
    }
    return {"methods": table}


def follow_up(arguments: argparse.Namespace) -> dict[str, Any]:
    variants = {"ce": {"method": "ce"}}
    for method, options in FOLLOW_UP:
        name = ",".join([method, *(f"{key}={value}" for key, value in options.items()), "seed=0"])
        variants[name] = {"method": method, **options}
    results = train_all(variants, arguments)
    spare = {name: spare_hits(result, arguments.data) for name, result in results.items()}
    baseline = spare.pop("ce")
    return {"spare": {name: against(hits, baseline) for name, hits in spare.items()}}


def main() -> None:
    parts = {"methods": methods, "follow-up": follow_up}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--ray", metavar="ADDRESS")
    arguments = parser.parse_args()
    save(
        f"few-shot-{arguments.part}", {"setting": EVERY_METHOD, **parts[arguments.part](arguments)}
    )


if __name__ == "__main__":
    main()
