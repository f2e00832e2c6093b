"""From a plan's trainings to a study's cells: the recipe, then the scale, then the user's word."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any

from fieldmark.config.overrides import SETTINGS
from fieldmark.config.run_config import RunConfig, resolve
from fieldmark.engine.optimiser import OptimConfig
from fieldmark.errors import FieldmarkError, suggest
from fieldmark.experiments.cells import MAX_CELLS, MAX_TRIALS, Cell, amount_name
from fieldmark.experiments.reproduction.inputs import Inputs
from fieldmark.experiments.reproduction.measures import SHIFTED
from fieldmark.experiments.reproduction.plan import Plan, Training
from fieldmark.options import field_names

_FIXED = {
    "data": "Give --data-root.",
    "method": "Choose rows with --only.",
    "seed": "Give --seeds.",
}
_REPLACES = {"backbone": "architecture", "shots": "rate"}
_MENDED_FOR_SHORT_RUNS = ("queue_init", "contrast_ramp")


@dataclass(frozen=True, kw_only=True)
class Trainings:
    plan: Plan
    scale: float
    seeds: int
    trials: int
    overrides: Mapping[str, Any]

    def __post_init__(self) -> None:
        if not 0 < self.scale <= 1:
            raise FieldmarkError(f"--scale must be above 0 and at most 1, not {self.scale}.")
        most = MAX_CELLS // max(1, len(self.plan.trainings))
        if not 1 <= self.seeds <= most:
            raise FieldmarkError(f"--seeds must be from 1 to {most:,} here, not {self.seeds}.")
        if not 0 <= self.trials <= MAX_TRIALS:
            raise FieldmarkError(f"--trials must be from 0 to {MAX_TRIALS:,}, not {self.trials}.")
        methods = {training.method for training in self.plan.trainings}
        known = {key for method in methods for key in _accepted(method)}
        for key in self.overrides:
            if key in _FIXED:
                raise FieldmarkError(f"The plan sets {key}. {_FIXED[key]}")
            if methods and key not in known:
                raise FieldmarkError(
                    f"No method of {self.plan.name} has the option '{key}'.{suggest(key, known)} "
                    "`fieldmark methods NAME` lists a method's options and the run settings."
                )

    def cells(self, inputs: Inputs) -> dict[tuple[Training, int], Cell]:
        """Seed by seed, so that a study stopped early is a smaller study."""
        tests = {name: path for name, path in inputs.paths.items() if name == SHIFTED}
        given = {each: self._settings(each, inputs) for each in self.plan.trainings}
        resolved = {each: resolve(settings).data for each, settings in given.items()}
        return {
            (training, seed): Cell(
                arm=training.arm,
                dataset=training.data,
                amount=amount_name(resolved[training].shots, resolved[training].rate),
                seed=seed,
                settings={**settings, "seed": seed},
                tests=tests,
                trials=self.trials,
                nonzero=self.plan.nonzero,
            )
            for seed in range(self.seeds)
            for training, settings in given.items()
        }

    def departures(self) -> list[str]:
        """Those that the user asked for."""
        found = []
        if self.scale < 1:
            found.append(
                f"Scale {self.scale:g}: each training has that share of its length, and at least "
                "one epoch. A probe before it keeps its length."
            )
            if any(_mended(training.method) for training in self.plan.trainings):
                found.append(
                    "In these shorter runs the queues start empty, and Concept-Tuning's contrasts "
                    "rise from 0. As published, the queues start random and nothing rises."
                )
        if changes := [f"{k}={value}" for k, value in self.overrides.items() if k != "device"]:
            found.append(f"Set in place of the plan's own: {', '.join(changes)}.")
        found += (
            f"The table varies {key}, so entries that differ only in that are now the same run."
            for key in self.overrides
            if len({_own(training, _bare(key)) for training in self.plan.trainings}) > 1
        )
        if self.trials:
            found.append(
                f"Each method's options are chosen by up to {self.trials} trials on validation "
                "photos, in place of the defaults named here. The rates stay the recipe's."
            )
        return found

    def _settings(self, training: Training, inputs: Inputs) -> dict[str, Any]:
        paper, method = self.plan.paper, training.method
        recipe = paper.get("data", {}).get(training.data, {}).get("recipe", paper["recipe"])
        given = {"data": inputs.paths[training.data], "recipe": recipe, "method": method}
        if training.rate is not None:
            given["rate"] = training.rate
        if training.weights:
            given |= inputs.weights[training.weights]
        # Leaving out what changes nothing lets plans share a training. A search needs the pins.
        usual = {} if self.trials else asdict(_usual(method, recipe).options)
        given |= {key: value for key, value in training.settings if usual.get(key) != value}

        mine = {_bare(k): v for k, v in self.overrides.items() if k in _accepted(method)}
        for key in mine.keys() & _REPLACES.keys():
            given.pop(_REPLACES[key], None)
        full = resolve(given | mine).optim
        if self.scale < 1:
            given |= _shortened(full, self.scale) | _mended(method)
        if self.trials:
            given |= {"lr": full.lr, "head_lr": full.head_lr}
        return given | mine


def _shortened(full: OptimConfig, scale: float) -> dict[str, int]:
    epochs = max(1, round(full.epochs * scale))
    if full.steps_per_epoch is None:
        return {"epochs": epochs}
    steps = full.epochs * full.steps_per_epoch * scale
    return {"epochs": epochs, "steps_per_epoch": max(1, round(steps / epochs))}


def _mended(method: str) -> dict[str, Any]:
    """The method's own defaults, where the published values need a long run to work."""
    defaults = asdict(_usual(method).options)
    return {key: defaults[key] for key in _MENDED_FOR_SHORT_RUNS if key in defaults}


def _own(training: Training, key: str) -> object:
    chosen = {"rate": training.rate, "shots": training.rate, "backbone": training.weights}
    return (chosen | dict(training.settings)).get(key)


@cache
def _usual(method: str, recipe: str | None = None) -> RunConfig:
    return resolve({"data": ".", "method": method, "recipe": recipe})


@cache
def _accepted(method: str) -> frozenset[str]:
    """Run settings, and the method's options with or without its name before them."""
    options = field_names(type(_usual(method).options))
    prefixed = (f"{method.replace('-', '_')}.{option}" for option in options)
    return frozenset((*SETTINGS, *options, *prefixed))


def _bare(key: str) -> str:
    return key.rpartition(".")[2]
