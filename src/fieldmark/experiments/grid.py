"""The cells of a study: variants of methods, by label budgets, by seeds."""

from collections import Counter
from collections.abc import Iterable, KeysView, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from fieldmark.algorithms.base import Method
from fieldmark.algorithms.registry import find_method
from fieldmark.config.auto import AUTO, AutoOptions, is_auto
from fieldmark.config.overrides import merge_overrides, split_overrides
from fieldmark.config.run_config import RunConfig, resolve
from fieldmark.config.settings import LAYOUT_SETTINGS
from fieldmark.data.names import pluralise
from fieldmark.errors import FieldmarkError

MAX_CELLS = 10_000
MAX_TRIALS = 1_000

_CHOOSE_PHOTOS = {"seed", "shots", "rate", "val_fraction", "duplicate_search", *LAYOUT_SETTINGS}


@dataclass(frozen=True, kw_only=True, eq=False)
class Cell:
    """One run of a study."""

    variant: str  # the name of a method with any settings of its own
    dataset: str
    config: RunConfig  # before any search
    tests: Mapping[str, Path] = field(default_factory=dict)  # further test sets, by name
    trials: int = 0
    nonzero: tuple[str, ...] = ()  # options that its search may not set to 0

    @property
    def label_budget(self) -> str:
        """How many labelled photos it gets: "5 shots", "15%" or "all"."""
        data = self.config.data
        if data.shots is not None:
            return pluralise(data.shots, "shot")
        return "all" if data.rate is None else f"{100 * data.rate:g}%"

    @property
    def row(self) -> tuple[str, str, str]:
        """Equal for the cells that differ only in their seed. They share one search."""
        return self.variant, self.dataset, self.label_budget

    def __str__(self) -> str:
        return "{} on {} ({}), seed {}".format(*self.row, self.config.general.seed)


def grid(
    variants: Mapping[str, Mapping[str, Any]],
    data: Path,
    *,
    label_budgets: Sequence[Mapping[str, Any]] = ({},),  # each sets `shots` or `rate`
    seeds: Sequence[int] = (0,),
    settings: Mapping[str, Any] | None = None,
    tests: Mapping[str, Path] | None = None,
    trials: int = 0,
    config_file: Path | None = None,
    dataset: str | None = None,
) -> list[Cell]:
    """Every combination, seed by seed, so that a study stopped early is a smaller study."""
    count = len(variants) * len(label_budgets) * len(seeds)
    if not 0 < count <= MAX_CELLS:
        raise FieldmarkError(
            f"A study has 1 to {MAX_CELLS:,} cells, and this one would have {count:,}. Change "
            "the number of methods, rates or seeds."
        )
    check_trials(trials)
    dataset, cells = dataset or data.resolve().name, []
    for seed, budget, (name, own) in product(seeds, label_budgets, variants.items()):
        if keys := _CHOOSE_PHOTOS & merge_overrides(None, own).keys():
            raise FieldmarkError(
                f"{name} sets its own {min(keys)}, but all methods must train on the same photos "
                "and labels. Give that for the whole study."
            )
        flags: dict[str, Any] = {}
        for layer in (settings or {}, budget, own, {"data": data, "seed": seed}):
            flags |= merge_overrides(None, layer)
        config = resolve(merge_overrides(config_file, flags))
        cells.append(
            Cell(variant=name, dataset=dataset, config=config, tests=tests or {}, trials=trials)
        )
    refuse_repeats(map(str, cells), "The study has")
    # A variant whose recipe holds fewer photos out would train on more than the others.
    largest = max(cell.config.data.val_fraction for cell in cells)
    return [
        replace(cell, config=cell.config.updated(val_fraction=largest))
        if cell.config.data.val_fraction < largest
        else cell
        for cell in cells
    ]


def describe_method(method: str | type[Method]) -> tuple[str, type[Any]]:
    """Its name without a module or a path, and the class of its options."""
    if is_auto(method):
        return AUTO, AutoOptions
    name, found = find_method(method)
    return name.rpartition(":")[2], found.Options


def keys_for_method(method: str | type[Method], keys: KeysView[str]) -> dict[str, str]:
    """The keys that address this method, with their bare names: its options, then METHOD.KEY."""
    name, options = describe_method(method)
    prefix = f"{name.lower().replace('-', '_')}."
    # Unlike `train`, a study lets METHOD.KEY name a run setting too.
    prefixed = {key: key.removeprefix(prefix) for key in keys if key.startswith(prefix)}
    shared = {}
    for key in keys - prefixed.keys():
        with suppress(FieldmarkError):  # it may be another method's option
            _, own = split_overrides({key: None}, name, options)
            for option in own:
                shared[key] = option.lower()
    return dict(sorted(shared.items())) | prefixed


def check_trials(trials: int, at_least: int = 0) -> None:
    if not at_least <= trials <= MAX_TRIALS:
        raise FieldmarkError(f"--trials must be from {at_least} to {MAX_TRIALS:,}, not {trials}.")


def refuse_repeats(names: Iterable[str], opening: str) -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise FieldmarkError(f"{opening} {twice[0]} twice. Give each once.")
