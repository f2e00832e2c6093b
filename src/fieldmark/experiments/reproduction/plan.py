"""A paper's table as a plan: for each entry, what to train, what to measure, what was published."""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from fieldmark.data.names import natural_key
from fieldmark.errors import FieldmarkError, suggest, truncate_list
from fieldmark.runs.files import check_format

FORMAT = 1
FOLDER = Path(__file__).parents[1] / "plans"

_ARGUMENTS = ("k", "classes", "case")  # of a measure
_NOT_SETTINGS = ("name", "published", "measure", "against", "run", *_ARGUMENTS)


@dataclass(frozen=True, kw_only=True)
class Training:
    data: str
    method: str
    weights: str | None = None  # none: the recipe's
    rate: float | None = None
    settings: tuple[tuple[str, Any], ...] = ()

    @property
    def arm(self) -> str:
        words = [self.method, self.weights, *(f"{key}={value}" for key, value in self.settings)]
        return " ".join(filter(None, words))


@dataclass(frozen=True, kw_only=True)
class Entry:
    row: str
    column: str
    measure: str
    arguments: Mapping[str, Any]
    trainings: tuple[Training, ...]  # the entry is their mean; none if it cannot be run
    against: Training | None
    published: str  # as printed


@dataclass(frozen=True, kw_only=True)
class Plan:
    name: str
    title: str
    paper: Mapping[str, Any]  # its section of papers.toml
    departures: tuple[str, ...]
    nonzero: tuple[str, ...]  # options that a search may not switch off
    entries: tuple[Entry, ...]

    @property
    def trainings(self) -> list[Training]:
        wanted = (each for entry in self.entries for each in (*entry.trainings, entry.against))
        return list(dict.fromkeys(filter(None, wanted)))

    @property
    def data(self) -> list[str]:
        """The sets that it trains on."""
        return list(dict.fromkeys(training.data for training in self.trainings))

    def narrowed(self, only: Sequence[str]) -> "Plan":
        """The entries that match every term. A term's commas separate alternatives."""
        entries = self.entries
        for term in only:
            wanted = {word.strip().casefold() for word in term.split(",")}
            known = {word for entry in entries for word in _words(entry)}
            if unknown := sorted(wanted - known):
                raise FieldmarkError(
                    f"--only {term}: no row or column of {self.name} that is left is called "
                    f"'{unknown[0]}'.{suggest(unknown[0], known)} Choose from "
                    f"{truncate_list(sorted(known, key=natural_key), 30)}."
                )
            entries = tuple(entry for entry in entries if wanted & _words(entry))
        return replace(self, entries=entries)


def plan_names() -> list[str]:
    names = sorted((file.stem for file in FOLDER.glob("*-*.toml")), key=natural_key)
    return sorted(names, key=lambda name: (not name.startswith("protoreg"), "-figure-" in name))


def list_plans() -> list[dict[str, Any]]:
    return [
        {"name": plan.name, "title": plan.title, "trainings": len(plan.trainings)}
        for plan in map(load_plan, plan_names())
    ]


def load_plan(name: str) -> Plan:
    typed = "-".join(name.lower().replace("_", " ").split())
    known = {alias: each for each in plan_names() for alias in (each, each.replace("-table", ""))}
    if typed not in known:
        raise FieldmarkError(
            f"Unknown table '{name}'.{suggest(typed, plan_names())} `fieldmark reproduce --list` "
            "shows them all."
        )
    name = known[typed]
    content = read_toml(name)
    paper = read_toml("papers")[content["paper"]]
    place = name.removeprefix(content["paper"]).replace("-", " ").title()
    return Plan(
        name=name,
        title=f"{paper['title']},{place}: {content['title']}",
        paper=paper,
        departures=tuple(content.get("departures", ())),
        nonzero=tuple(content.get("nonzero", ())),
        entries=tuple(_entries(content)),
    )


def read_toml(name: str) -> dict[str, Any]:
    file = FOLDER / f"{name}.toml"
    content = tomllib.loads(file.read_text(encoding="utf-8"))
    check_format(file, content.get("format"), FORMAT)
    return content


def _entries(content: Mapping[str, Any]) -> Iterator[Entry]:
    columns = content["columns"]
    for row in _expanded(content["rows"]):
        figures = row.get("published", [""] * len(columns))
        for column, published in zip(columns, figures, strict=True):
            values = content.get("all", {}) | row | column
            weights = values.get("weights")
            several = weights if isinstance(weights, list) else [weights]
            trainings = tuple(_training(values | {"weights": each}) for each in several)
            yield Entry(
                row=_name(row),
                column=_name(column),
                measure=values.get("measure", "top1"),
                arguments={key: values[key] for key in _ARGUMENTS if key in values},
                trainings=trainings if values.get("run", True) else (),
                against=_training(values | values["against"]) if "against" in values else None,
                published=published,
            )


def _expanded(rows: Sequence[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    """A row with `each` stands for every combination of its lists."""
    for row in rows:
        lists = row.get("each", {})
        fixed = {key: value for key, value in row.items() if key != "each"}
        for values in product(*lists.values()):
            yield fixed | dict(zip(lists, values, strict=True))


def _training(values: Mapping[str, Any]) -> Training:
    rest = {key: value for key, value in values.items() if key not in _NOT_SETTINGS}
    own = {key: rest.pop(key, None) for key in ("data", "method", "weights", "rate")}
    return Training(**own, settings=tuple(sorted(rest.items())))


def _name(line: Mapping[str, Any]) -> str:
    def word(key: str, value: Any) -> str:
        if key == "rate":
            return f"{value:.0%}"
        return value if key in ("data", "method", "weights") else f"{key}={value}"

    words = (word(key, value) for key, value in line.items() if key not in _NOT_SETTINGS)
    return line.get("name") or ", ".join(words)


def _words(entry: Entry) -> set[str]:
    return set(f"{entry.row}, {entry.column}".casefold().split(", "))
