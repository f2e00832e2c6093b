"""A paper's table, read from its plan: what to train, what to measure, and what was published."""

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
class RunSpec:
    """A run as a plan names it, before the seed, the paths and the user's settings are known."""

    data: str
    method: str
    weights: str | None = None  # none: the recipe's
    rate: float | None = None
    settings: tuple[tuple[str, Any], ...] = ()

    @property
    def variant(self) -> str:
        words = [self.method, self.weights, *(f"{key}={value}" for key, value in self.settings)]
        return " ".join(filter(None, words))


@dataclass(frozen=True, kw_only=True)
class TableEntry:
    """One published figure."""

    row: str
    column: str
    measure: str
    arguments: Mapping[str, Any]
    runs: tuple[RunSpec, ...]  # the entry is their mean; none if it cannot be run
    against: RunSpec | None
    published: str  # as printed


@dataclass(frozen=True, kw_only=True)
class PaperTable:
    """A table or an ablation of one of the papers."""

    name: str
    title: str
    paper: Mapping[str, Any]  # its section of papers.toml
    notes: tuple[str | Mapping[str, Any], ...]  # its departures: text, or `text` about some `data`
    nonzero: tuple[str, ...]  # options that a search may not switch off
    entries: tuple[TableEntry, ...]

    @property
    def runs(self) -> list[RunSpec]:
        wanted = (each for entry in self.entries for each in (*entry.runs, entry.against))
        return list(dict.fromkeys(filter(None, wanted)))

    @property
    def data(self) -> list[str]:
        """The sets that it trains on."""
        return list(dict.fromkeys(run.data for run in self.runs))

    @property
    def departures(self) -> list[str]:
        """Without those that concern only sets that it does not train on."""
        return [
            note if isinstance(note, str) else note["text"]
            for note in self.notes
            if isinstance(note, str) or set(note["data"]) & set(self.data)
        ]

    def narrowed(self, only: Sequence[str]) -> "PaperTable":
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


def table_names() -> list[str]:
    names = sorted((file.stem for file in FOLDER.glob("*-*.toml")), key=natural_key)
    return sorted(names, key=lambda name: (not name.startswith("protoreg"), "-figure-" in name))


def load_table(name: str) -> PaperTable:
    typed = "-".join(name.lower().replace("_", " ").split())
    known = {alias: each for each in table_names() for alias in (each, each.replace("-table", ""))}
    if typed not in known:
        raise FieldmarkError(
            f"Unknown table '{name}'.{suggest(typed, table_names())} `fieldmark reproduce --list` "
            "shows them all."
        )
    name = known[typed]
    content = read_toml(name)
    paper = read_toml("papers")[content["paper"]]
    place = name.removeprefix(content["paper"]).replace("-", " ").title()
    return PaperTable(
        name=name,
        title=f"{paper['title']},{place}: {content['title']}",
        paper=paper,
        notes=tuple(content.get("departures", ())),
        nonzero=tuple(content.get("nonzero", ())),
        entries=tuple(_entries(content)),
    )


def read_toml(name: str) -> dict[str, Any]:
    file = FOLDER / f"{name}.toml"
    content = tomllib.loads(file.read_text(encoding="utf-8"))
    check_format(file, content.get("format"), FORMAT)
    return content


def _entries(content: Mapping[str, Any]) -> Iterator[TableEntry]:
    columns = content["columns"]
    for row in _expanded(content["rows"]):
        figures = row.get("published", [""] * len(columns))
        for column, published in zip(columns, figures, strict=True):
            values = content.get("all", {}) | row | column
            weights = values.get("weights")
            several = weights if isinstance(weights, list) else [weights]
            runs = tuple(_run_spec(values | {"weights": each}) for each in several)
            yield TableEntry(
                row=_name(row),
                column=_name(column),
                measure=values.get("measure", "top1"),
                arguments={key: values[key] for key in _ARGUMENTS if key in values},
                runs=runs if values.get("run", True) else (),
                against=_run_spec(values | values["against"]) if "against" in values else None,
                published=published,
            )


def _expanded(rows: Sequence[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    """A row with `each` stands for every combination of its lists."""
    for row in rows:
        lists = row.get("each", {})
        fixed = {key: value for key, value in row.items() if key != "each"}
        for values in product(*lists.values()):
            yield fixed | dict(zip(lists, values, strict=True))


def _run_spec(values: Mapping[str, Any]) -> RunSpec:
    rest = {key: value for key, value in values.items() if key not in _NOT_SETTINGS}
    own = {key: rest.pop(key, None) for key in ("data", "method", "weights", "rate")}
    return RunSpec(**own, settings=tuple(sorted(rest.items())))


def _name(line: Mapping[str, Any]) -> str:
    def word(key: str, value: Any) -> str:
        if key == "rate":
            return f"{value:.0%}"
        return value if key in ("data", "method", "weights") else f"{key}={value}"

    words = (word(key, value) for key, value in line.items() if key not in _NOT_SETTINGS)
    return line.get("name") or ", ".join(words)


def _words(entry: TableEntry) -> set[str]:
    return set(f"{entry.row}, {entry.column}".casefold().split(", "))
