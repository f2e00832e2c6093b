"""Our figures beside the published ones."""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from fieldmark.data.names import pluralise
from fieldmark.errors import FieldmarkError
from fieldmark.experiments.cells import Cell, Result
from fieldmark.experiments.reproduction.measures import MEASURES, Finished
from fieldmark.experiments.reproduction.plan import Entry, Training
from fieldmark.experiments.statistics import interval
from fieldmark.experiments.store import Store
from fieldmark.reporting.tables import Table, describe_values

Key = tuple[Training, int]  # with its seed


class Outcomes:
    def __init__(self, cells: Mapping[Key, Cell], results: list[Result], study: Path) -> None:
        self.results = dict(zip(cells, results, strict=True))
        self.seeds = sorted({seed for _, seed in cells})
        self.finished = {
            key: Finished(cells[key], result, study)
            for key, result in self.results.items()
            if result.error is None
        }

    def figure(self, entry: Entry) -> dict[str, Any]:
        """A mean needs every seed: one without the failed seeds would flatter the method."""
        measure = MEASURES[entry.measure]
        printed = entry.published.partition(" ±")[0]
        unit = 100 if measure.is_percent else 1
        figure: dict[str, Any] = {
            "row": entry.row,
            "column": entry.column,
            "measure": entry.measure,
            "state": "not run",
            "problem": None,
            "ours": None,
            "margin": None,
            "by_seed": [],
            "published": None if printed in ("", "diverged") else round(float(printed) / unit, 6),
            "printed": entry.published,
            "runs": [],
            "chosen": {},
        }
        if not entry.trainings:
            return figure
        others = [entry.against] if entry.against else []
        keys = [(each, seed) for seed in self.seeds for each in (*entry.trainings, *others)]
        results = [self.results[key] for key in keys]
        figure["runs"] = list(dict.fromkeys(result.run for result in results if result.run))
        figure["chosen"] = {
            f"{result.arm} on {result.dataset} ({result.amount})": result.chosen
            for result in results
            if result.trials and not result.error
        }
        if unfinished := [result for result in results if result.error]:
            worst = min(unfinished, key=lambda result: result.diverged)
            state = "diverged" if worst.diverged else "failed"
            return figure | {"state": state, "problem": f"{worst.arm}: {worst.error}"}

        def value(training: Training, seed: int) -> float:
            runs = (self.finished[each, seed] for each in (training, *others))
            return measure.of(*runs, **entry.arguments)

        try:
            values = [fmean(value(each, seed) for each in entry.trainings) for seed in self.seeds]
        except FieldmarkError as error:
            return figure | {"state": "undefined", "problem": str(error)}
        mean, margin = interval(values)
        return figure | {"state": "done", "ours": mean, "margin": margin, "by_seed": values}


def table_of(report: Mapping[str, Any]) -> Table:
    """In the paper's shape."""
    figures = report["figures"]
    rows, columns = (list(dict.fromkeys(f[key] for f in figures)) for key in ("row", "column"))
    shown = {(figure["row"], figure["column"]): _shown(figure) for figure in figures}
    body = [[row, *(shown.get((row, column), "") for column in columns)] for row in rows]
    seeds = report["seeds"]
    key = f"Ours, from {pluralise(seeds, 'seed')}"
    key += ", with half of the 95% interval." if seeds > 1 else " and so with no interval."
    key += " In brackets: as published." * any(figure["printed"] for figure in figures)
    key += " Shares are in percent." * any(MEASURES[f["measure"]].is_percent for f in figures)
    problems = {f"{f['state'].capitalize()}: {f['problem']}": None for f in figures if f["problem"]}
    chosen = {name: values for figure in figures for name, values in figure["chosen"].items()}
    choices = [f"Chosen for {name}: {describe_values(values)}." for name, values in chosen.items()]
    notes = [f"{report['title']}.", key, *problems, *choices, *departure_notes(report)]
    return Table(["", *columns], body, notes)


def departure_notes(report: Mapping[str, Any]) -> list[str]:
    return [f"Departure {n}: {text}" for n, text in enumerate(report["departures"], start=1)]


def write_report(report: Mapping[str, Any], store: Store) -> None:
    name, table = report["plan"], table_of(report)
    header = ("row", "column", "measure", "state", "ours", "margin", "published", "printed")
    rows = [["" if f[key] is None else str(f[key]) for key in header] for f in report["figures"]]
    store.write_text(f"{name}.md", table.markdown())
    store.write_text(f"{name}.tex", table.latex())
    store.write_text(f"{name}.csv", Table(header, rows).csv())
    store.write(f"{name}.json", report)


def _shown(figure: Mapping[str, Any]) -> str:
    unit, digits = (100, 2) if MEASURES[figure["measure"]].is_percent else (1, 3)
    numbers = (figure[key] for key in ("ours", "margin") if figure[key] is not None)
    ours = " ± ".join(f"{unit * number:.{digits}f}" for number in numbers) or figure["state"]
    return f"{ours} ({figure['printed']})" if figure["printed"] else ours
