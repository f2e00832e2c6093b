"""Accuracy from five photos a class: ProtoReg against plain tuning, and every method.

    python -m benchmarks.few_shot protoreg CUB_FOLDER WORK_FOLDER
    python -m benchmarks.few_shot methods CUB_FOLDER WORK_FOLDER
    python -m benchmarks.few_shot follow-up CUB_FOLDER WORK_FOLDER

Killed and started again, it goes on where it was. Nothing here is timed.
"""

import argparse
import csv
import json
import multiprocessing
import statistics
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

import fieldmark
from benchmarks.results import save
from fieldmark.algorithms.registry import BUILT_IN
from fieldmark.data.dataset import Sample
from fieldmark.data.layouts import read_dataset

PROTOREG = {"backbone": "resnet18.a1_in1k", "size": 160, "shots": 5, "epochs": 10}
# The last epoch: choosing one by 50 photos would add more noise than most methods differ by.
EVERY_METHOD = PROTOREG | {"size": 128, "epochs": 8, "select": "last"}
METHODS = [name for name in BUILT_IN if name != "auto"]
SEEDS = (0, 1, 2)
SPARE_PER_CLASS = 10

# Four tries each. The first is the default; the head's rate is 0.01 unless given.
TRIES: dict[str, list[dict[str, float]]] = {
    "ce": [{}, {"lr": 3e-4}, {"lr": 2e-3}, {"lr": 6e-4, "head_lr": 3e-2}],
    "protoreg": [
        {},
        {"aggr_weight": 10, "sep_weight": 10},
        {"lr": 2e-3, "aggr_weight": 5, "sep_weight": 5},
        {"lr": 6e-4, "head_lr": 3e-2, "aggr_weight": 25, "sep_weight": 25},
    ],
    "protoreg-lp": [
        {},
        {"lr": 3e-4, "head_lr": 3e-3},
        {"head_lr": 1e-3, "aggr_weight": 20, "sep_weight": 20},
        {"lr": 6e-4, "head_lr": 3e-3, "aggr_weight": 60, "sep_weight": 100},
    ],
}

# Variants that look into methods which fell below `ce`. They never see the test photos.
FOLLOW_UP: list[tuple[str, dict[str, Any]]] = [
    ("concept-tuning-rare", {"image_weight": 0.1, "patch_weight": 0.1}),
    ("concept-tuning-rare", {"patch_weight": 0}),
    ("co-tuning", {"weight": 0.5}),
    ("dr-tune", {"weight": 0.1}),
    ("l2-sp", {"weight": 0.1}),
    ("ce", {"lr": 3e-4}),
]


@dataclass(frozen=True)
class Cell:
    method: str
    options: dict[str, Any] = field(default_factory=dict)
    seed: int = 0

    @property
    def name(self) -> str:
        options = [f"{key}={value}" for key, value in self.options.items()]
        return ",".join([self.method, *options, f"seed={self.seed}"])


@dataclass(frozen=True)
class Study:
    data: Path
    work: Path
    setting: dict[str, Any]
    jobs: int

    def prepare(self) -> None:
        """A table of the training split alone, so that no training can see a test photo."""
        dataset = read_dataset(self.data)
        self.work.mkdir(parents=True, exist_ok=True)
        if not (self.work / "images").exists():
            (self.work / "images").symlink_to(dataset.root / "images")
        with (self.work / "train.csv").open("w", newline="") as file:
            rows = [(s.path, s.label) for s in dataset.samples if s.split == "train"]
            csv.writer(file).writerows([("image", "label"), *rows])

    def hits(self, cells: Iterable[Cell], split: str) -> list[list[bool]]:
        """For each cell, which "spare" or "test" photos it labels rightly."""
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(self.jobs, context, torch.set_num_threads, (1,)) as pool:
            return list(pool.map(partial(self._hits, split=split), cells))

    def _hits(self, cell: Cell, split: str) -> list[bool]:
        folder = self.work / f"{self.setting['size']}px" / cell.name
        saved = folder / f"hits-{split}.json"
        if not saved.exists():
            settings = {**self.setting, **cell.options, "seed": cell.seed, "method": cell.method}
            run = fieldmark.train(self.work / "train.csv", folder, quiet=True, **settings)
            samples = self._samples(folder, split)
            labelled = fieldmark.predict(run, [self.work / sample.path for sample in samples])
            hits = [p.label == s.label for p, s in zip(labelled, samples, strict=True)]
            saved.write_text(json.dumps(hits))
            print(f"{cell.name}: {split} {statistics.mean(hits):.3f}", flush=True)
        return json.loads(saved.read_text())

    def _samples(self, run: Path, split: str) -> list[Sample]:
        samples = read_dataset(self.data).samples
        if split == "test":
            return [sample for sample in samples if sample.split == "test"]
        # One validation photo a class is too few to choose by, so take unused training photos.
        record = json.loads((run / "split.json").read_text())
        used = {photo["path"] for photo in record["train"] + record["val"]}
        spare: dict[str, list[Sample]] = {}
        for sample in samples:
            if sample.split == "train" and sample.path not in used:
                spare.setdefault(sample.label, []).append(sample)
        return [sample for photos in spare.values() for sample in photos[:SPARE_PER_CLASS]]


def against(hits: list[bool], baseline: list[bool]) -> dict[str, float]:
    """Top-1, and its paired difference from the baseline's with the 95% margin over photos."""
    differences = [int(ours) - int(theirs) for ours, theirs in zip(hits, baseline, strict=True)]
    return {
        "top1": statistics.mean(hits),
        "gain": statistics.mean(differences),
        "margin": 1.96 * statistics.stdev(differences) / len(hits) ** 0.5,
    }


def protoreg(study: Study) -> dict[str, Any]:
    tries = [Cell(method, options) for method in TRIES for options in TRIES[method]]
    scores = [statistics.mean(hits) for hits in study.hits(tries, "spare")]
    spare = {cell.name: score for cell, score in zip(tries, scores, strict=True)}
    chosen = {m: max(TRIES[m], key=lambda options: spare[Cell(m, options).name]) for m in TRIES}
    finals = [Cell(method, chosen[method], seed) for method in TRIES for seed in SEEDS]
    test: dict[str, list[float]] = {}
    for cell, hits in zip(finals, study.hits(finals, "test"), strict=True):
        test.setdefault(cell.method, []).append(statistics.mean(hits))
    return {"spare": spare, "chosen": chosen, "test_by_seed": test}


def methods(study: Study) -> dict[str, Any]:
    table: dict[str, Any] = {name: {} for name in METHODS}
    for split in ("spare", "test"):
        hits = dict(zip(METHODS, study.hits(map(Cell, METHODS), split), strict=True))
        for name in METHODS:
            table[name][split] = against(hits[name], hits["ce"])
    return {"methods": table}


def follow_up(study: Study) -> dict[str, Any]:
    cells = [Cell(method, options) for method, options in FOLLOW_UP]
    baseline, *hits = study.hits([Cell("ce"), *cells], "spare")
    return {"spare": {c.name: against(h, baseline) for c, h in zip(cells, hits, strict=True)}}


def main() -> None:
    parts = {"protoreg": protoreg, "methods": methods, "follow-up": follow_up}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, one thread each")
    arguments = parser.parse_args()
    setting = PROTOREG if arguments.part == "protoreg" else EVERY_METHOD
    study = Study(arguments.data.resolve(), arguments.work.resolve(), setting, arguments.jobs)
    study.prepare()
    save(f"few-shot-{arguments.part}", {"setting": setting, **parts[arguments.part](study)})


if __name__ == "__main__":
    main()
