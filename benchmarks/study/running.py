"""Tuning and training one part of the study, and keeping its record."""

import argparse
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import fieldmark
from benchmarks import results as records
from benchmarks.study.claims import Claim, print_verdicts, validation_gain, verdicts
from fieldmark import progress
from fieldmark.experiments.dry_run import estimate
from fieldmark.experiments.executor import Work, WorkerError, execute
from fieldmark.experiments.grid import Cell
from fieldmark.experiments.results import CellResult, hits_of, summarise
from fieldmark.experiments.scheduler import run_study
from fieldmark.experiments.study import Study

TUNED_ON = "aircraft"  # the cars have too few validation photos, and ImageNet knows the birds


class Part:
    """The work of one part. `suffix` ends the names of its folders in WORK and of its record."""

    def __init__(
        self,
        arguments: argparse.Namespace,
        suffix: str,
        settings: Mapping[str, Any],
        claims: Mapping[str, Sequence[Claim]] | None = None,
    ) -> None:
        self.arguments, self.suffix, self.settings = arguments, suffix, settings
        self.claims = claims or {}
        self.name, self.work = arguments.name + suffix, arguments.work / f"study{suffix}"
        saved = read_record(self.name)
        self.has_saved_cells = bool(saved.get("cells"))
        self.record: dict[str, Any] = saved if arguments.resume else {}
        if self.record and self.record["settings"] != settings:
            raise SystemExit(
                f"{self.name}.json has other settings. Change --name, or drop --resume."
            )
        self.chosen: dict[str, Any] = self.record.get("chosen", {})  # these two by method
        self.trials: dict[str, Any] = self.record.get("trials", {})
        self.estimates: list[dict[str, Any]] = []  # of the tuning, in a dry run

    def tune(
        self, method: str, settings: Mapping[str, Any], trials: int, on: str = TUNED_ON
    ) -> dict[str, Any]:
        """The best of the trials on validation photos. `settings` may locate the method's class."""
        arguments = self.arguments
        out = arguments.work / f"tuning{self.suffix}" / method
        if method in self.chosen:
            return self.chosen[method]
        if arguments.report:
            if not (out / "results.json").exists():
                raise SystemExit(f"Nothing to report yet: {method} is still to be tuned.")
            found = json.loads((out / "results.json").read_bytes())
        else:
            search = {"method": method, "trials": arguments.trials or trials, "ray": arguments.ray}
            search["dry_run"] = arguments.dry_run
            found = fieldmark.tune(arguments.data / on, out, **search | dict(settings))
        if arguments.dry_run:
            self.estimates.append(found)
            return {}
        self.chosen[method], self.trials[method] = found["best"], found["trials"]
        if not self.has_saved_cells:  # or the tuning alone would replace them
            self._save({})
        return found["best"]

    def judge(self, cells: Sequence[Cell], others: Sequence[CellResult] = ()) -> None:
        """Train the cells that are left, and save and print the verdicts on them and `others`."""
        arguments, found, is_stopped = self.arguments, self._recorded(cells), False
        study = Study([cell for cell in cells if str(cell) not in found], self.work)
        if arguments.dry_run:
            self._print_estimate(study)
            return
        try:
            new = study.finished() if arguments.report else run_study(study, arguments.ray)
        except KeyboardInterrupt:
            new, is_stopped = study.finished(), True
        found |= {str(result.cell): result for result in new}
        results = [found[str(cell)] for cell in cells if str(cell) in found]

        claims = verdicts([*results, *others], self.claims)
        self._save(
            {
                "finished": [sum(result.test is not None for result in results), len(cells)],
                "claims": claims,
                "rows": [asdict(row) for row in summarise(results)],
                "cells": [result.to_json() | {"hits": result.hits} for result in results],
            }
        )
        print_verdicts(claims)
        if is_stopped:
            raise SystemExit("Stopped. Run the same command to go on.")

    def validate(self, cells: Sequence[Cell], pairs: Sequence[tuple[str, str]]) -> None:
        """Save what each pair's first arm gains on validation photos. A `Study` would test too."""
        if self.arguments.dry_run:
            self._print_estimate(Study(cells, self.work))
            return
        hits: dict[str, dict[str, dict[str, str]]] = self.record.get("val_hits", {})

        def store(cell: Cell, outcome: str | WorkerError) -> None:
            if isinstance(outcome, WorkerError):
                raise SystemExit(f"{cell} failed: {outcome.details}")
            by_seed = hits.setdefault(cell.variant, {}).setdefault(cell.dataset, {})
            by_seed[str(cell.config.general.seed)] = outcome
            gains = {
                f"{one} over {other}": validation_gain(hits.get(one, {}), hits.get(other, {}))
                for one, other in pairs
            }
            self._save({"gains": gains, "val_hits": hits})
            print(f"{cell}: validation top-1 {outcome.count('1') / len(outcome):.1%}", flush=True)

        def work() -> Iterator[Work]:
            for cell in cells:
                seed = str(cell.config.general.seed)
                out = self.work / f"{cell.variant} {cell.dataset} {seed}".replace(" ", "-")
                is_wanted = not self.arguments.report or (out / "metrics.json").exists()
                if is_wanted and seed not in hits.get(cell.variant, {}).get(cell.dataset, {}):
                    train = partial(validation_hits, cell.config.explicit, out.absolute())
                    yield train, partial(store, cell)

        left = work()
        execute(lambda: left, self.arguments.ray, "auto")

    def _recorded(self, cells: Sequence[Cell]) -> dict[str, CellResult]:
        """By cell. A run's name ends in a digest of its settings and photos, which must match."""
        by_run = {(each.arm, each.dataset, each.run): each for each in cell_results(self.record)}
        study = Study(cells if by_run else [], self.work)
        keys = {str(c): (c.variant, c.dataset, f"runs/{study.name(c)}") for c in study.cells}
        return {name: by_run[key] for name, key in keys.items() if key in by_run}

    def _save(self, figures: Mapping[str, Any]) -> None:
        head = {"settings": self.settings}
        if self.chosen:
            head |= {"chosen": self.chosen, "trials": self.trials}
        records.save(self.name, head | figures, quiet=True)

    def _print_estimate(self, study: Study) -> None:
        """The timed steps have nearly empty queues, so the contrastive methods will take longer."""
        estimates = [estimate(study), *self.estimates]
        duration = progress.duration(sum(each["seconds"] for each in estimates))
        print(f"{self.name}: {len(study.cells)} trainings, about {duration} with any tuning.")
        for each in estimates:
            for variant, why in each["problems"].items():
                print(f"{variant} would fail: {why}")


def read_record(name: str) -> dict[str, Any]:
    """Empty if none is saved."""
    path = records.FOLDER / f"{name}.json"
    return json.loads(path.read_bytes()) if path.exists() else {}


def cell_results(record: Mapping[str, Any]) -> list[CellResult]:
    return [CellResult(**each) for each in record.get("cells", [])]


def validation_hits(settings: Mapping[str, Any], out: Path) -> str:
    return hits_of(fieldmark.train(out=out, quiet=True, **settings).outputs("val"))
