"""What a study is made of, and what comes of it."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from fieldmark.config.overrides import merge_overrides
from fieldmark.config.run_config import resolve
from fieldmark.errors import FieldmarkError

MAX_CELLS = 10_000
MAX_TRIALS = 1_000

_CHOOSE_PHOTOS = ("seed", "shots", "rate", "val_fraction", "image_column", "label_column")


@dataclass(frozen=True)
class Arm:
    """A row of the table: a method, with any settings that set it apart."""

    name: str
    settings: Mapping[str, Any]


@dataclass(frozen=True)
class Benchmark:
    name: str
    path: Path
    settings: Mapping[str, Any] = field(default_factory=dict)
    tests: Mapping[str, Path] = field(default_factory=dict)  # more test sets, by name


@dataclass(frozen=True, kw_only=True)
class Cell:
    """One training. With `trials`, the first cell of its row and column is tuned for all seeds."""

    arm: str
    dataset: str
    amount: str
    seed: int
    settings: Mapping[str, Any]  # `train`'s keywords
    tests: Mapping[str, Path] = field(default_factory=dict)
    trials: int = 0
    nonzero: tuple[str, ...] = ()  # options that its search may not switch off

    def __str__(self) -> str:
        return f"{self.arm} on {self.dataset} ({self.amount}), seed {self.seed}"


@dataclass(frozen=True, kw_only=True)
class Result:
    arm: str
    dataset: str
    amount: str
    seed: int
    method: str
    error: str | None = None
    diverged: bool = False
    chosen: dict[str, Any] = field(default_factory=dict)
    trials: int = 0
    val: dict[str, float] | None = None
    test: dict[str, float] | None = None
    extra: dict[str, dict[str, float]] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    kept_epoch: int | None = None
    seconds: float = 0.0
    tuning_seconds: float = 0.0
    run: str | None = None  # relative to the study's folder
    hits: str = field(default="", repr=False)  # "1" for each test photo that it gets right
    labels: list[int] = field(default_factory=list, repr=False)

    def record(self) -> dict[str, Any]:
        """For results.json: all but the photo-by-photo fields."""
        return {key: value for key, value in vars(self).items() if key not in ("hits", "labels")}

    def drop(self, test: str) -> float:
        """The share of its top-1 that it loses on another test set."""
        assert self.test is not None
        own = self.test["top1"]
        return (own - self.extra[test]["top1"]) / own if own else 0.0


def grid(
    arms: Sequence[Arm],
    benchmarks: Sequence[Benchmark],
    *,
    amounts: Sequence[Mapping[str, Any]] = ({},),
    seeds: Sequence[int] = (0,),
    settings: Mapping[str, Any] | None = None,
    trials: int = 0,
    config: Path | None = None,
) -> list[Cell]:
    """Every combination, seed by seed, so that a study stopped early is a smaller study."""
    count = len(arms) * len(benchmarks) * len(amounts) * len(seeds)
    if not 0 < count <= MAX_CELLS:
        raise FieldmarkError(
            f"A study has 1 to {MAX_CELLS:,} cells, and this one would have {count:,}. Change "
            "the number of methods, rates or seeds."
        )
    if not 0 <= trials <= MAX_TRIALS:
        raise FieldmarkError(f"--trials must be from 0 to {MAX_TRIALS:,}, not {trials}.")
    cells, fractions = [], []
    for seed, benchmark, amount, arm in product(seeds, benchmarks, amounts, arms):
        shared = _layered(settings or {}, benchmark.settings, amount)
        place = {"data": benchmark.path, "seed": seed}
        given = merge_overrides(config, _layered(shared, arm.settings, place))
        if own := [key for key in _layered(arm.settings) if key in _CHOOSE_PHOTOS]:
            raise FieldmarkError(
                f"{arm.name} sets its own {own[0]}, but all methods must train on the same photos "
                "and labels. Give that for the whole study."
            )
        resolved = resolve(given).data
        fractions.append(resolved.val_fraction)
        cells.append(
            Cell(
                arm=arm.name,
                dataset=benchmark.name,
                amount=amount_name(resolved.shots, resolved.rate),
                seed=seed,
                settings=given,
                tests=benchmark.tests,
                trials=trials,
            )
        )
    refuse_repeats(map(str, cells), "The study has")
    return _validating_alike(cells, fractions)


def bare(key: str) -> str:
    """`weight`, of `options.weight` or `bss.weight`."""
    return key.rpartition(".")[2]


def amount_name(shots: int | None, rate: float | None) -> str:
    if shots is not None:
        return f"{shots} shot{'s' * (shots != 1)}"
    return "all" if rate is None else f"{100 * rate:g}%"


def refuse_repeats(names: Iterable[str], opening: str) -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise FieldmarkError(f"{opening} {twice[0]} twice. Give each once.")


def _validating_alike(cells: list[Cell], fractions: list[float]) -> list[Cell]:
    """An arm's own recipe may hold fewer photos out, and would then train on more than the rest."""
    largest: dict[tuple[str, str], float] = {}
    for cell, fraction in zip(cells, fractions, strict=True):
        place = cell.dataset, cell.amount
        largest[place] = max(fraction, largest.get(place, 0))
    return [
        cell
        if fraction == (shared := largest[cell.dataset, cell.amount])
        else replace(cell, settings={**cell.settings, "val_fraction": shared})
        for cell, fraction in zip(cells, fractions, strict=True)
    ]


def _layered(*layers: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for layer in layers:
        flat |= merge_overrides(
            None, {key: value for key, value in layer.items() if value is not None}
        )
    return flat
