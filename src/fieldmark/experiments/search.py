"""Optuna over one method's space, in an order that no timing can change.

Trial n is suggested from, and pruned against, trials 0 to n - `parallel` alone. Those are on disk
before it starts, so it is the same trial in this process, on a cluster, and after a kill. Optuna's
own storage would show it whichever trials happen to have finished, so each gets a study in memory.
"""

import math
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from fieldmark.algorithms.probe import Probe
from fieldmark.config.run_config import RunConfig
from fieldmark.data.digests import json_digest
from fieldmark.engine.logs import TrackedRun
from fieldmark.errors import DivergenceError
from fieldmark.experiments.folder import StudyFolder, file_name
from fieldmark.experiments.grid import Cell
from fieldmark.progress import Callback
from fieldmark.training.job import TrainingJob
from fieldmark.training.stage import uses_solved_head

if TYPE_CHECKING:
    import optuna

PARALLEL = 4
LR_SPAN = 10  # learning rates are searched from a tenth to ten times the recipe's
FIRST_LR_FACTORS = (1, 1 / 3, 3, 1 / 10, 10)  # fixed, as a few random draws may all land close by
STARTUP_TRIALS = 5  # drawn at random, before TPE takes over
PRUNING_TRIALS = 2  # complete, before any is pruned
PRUNING_WARMUP = 1 / 3  # of the epochs


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One choice of settings, and how it scored on the validation photos."""

    number: int
    values: dict[str, Any]  # the settings that it changes
    params: dict[str, Any]  # Optuna's: a learning rate's factor, an option's index in its list
    state: Literal["waiting", "complete", "pruned", "diverged"] = "waiting"
    metric: str = "top1"  # or balanced, where that is what picks the run's epochs
    score: float | None = None
    loss: float | None = None
    curve: list[float] = field(default_factory=list)  # the score by epoch
    seconds: float = 0.0
    versions: dict[str, str] = field(default_factory=dict)  # these two of a complete trial
    device: str | None = None


@dataclass(frozen=True)
class SearchSpace:
    """The names of the learning rates to search, and the values of each option."""

    rates: tuple[str, ...]
    choices: Mapping[str, Sequence[Any]]

    @property
    def names(self) -> list[str]:
        return [*self.rates, *self.choices]


def search_space(config: RunConfig, nonzero: Sequence[str] = ()) -> SearchSpace:
    """The learning rates that take effect and the method's own space, less what the user fixed."""
    method = config.method
    if method is None or uses_solved_head(config):
        return SearchSpace((), {})
    fixed = {key.lower() for key in (*config.explicit, *method.overrides(config.options))}
    if config.model.blocks == 0 or not method.pretrained:
        fixed.add("lr")
    if method is Probe:
        fixed |= {"lr", "head_lr"} if config.options.probe_solver == "exact" else {"probe_l2"}
    choices = {
        name: [value for value in values if value != 0 or name not in nonzero]
        for name, values in method.space.items()
        if name.lower() not in fixed
    }
    return SearchSpace(tuple(rate for rate in ("lr", "head_lr") if rate not in fixed), choices)


class Search:
    """The trials of one cell. `photos` is the digest of its splits, without the test photos."""

    def __init__(self, cell: Cell, photos: str, parallel: int) -> None:
        self.cell, self.parallel = cell, parallel
        self.config = config = cell.config.updated(score_test=False, report=False)
        self.space = space = search_space(config, cell.nonzero)
        digest = json_digest([config.fingerprint(photos), asdict(space), parallel])
        self.name = file_name(f"{config.method_name} {cell.label_budget}", digest)
        self.defaults = config.settings() | asdict(config.options)
        self._default_params = dict.fromkeys(space.rates, 1.0) | {
            name: values.index(self.defaults[name])
            for name, values in space.choices.items()
            if name in self.defaults and self.defaults[name] in values
        }
        size = math.inf if space.rates else math.prod(map(len, space.choices.values()))
        if len(self._default_params) < len(space.names):  # the defaults are one more point
            size += 1
        self.budget = int(min(cell.trials, size))
        self.error: str | None = None  # of a trial that has to be run again
        self.trials: dict[int, Trial] = {}

    def load(self, folder: StudyFolder, name: str) -> None:
        for number in range(self.budget):
            if record := folder.read(f"trials/{name}/{number:03}.json"):
                self.trials[number] = Trial(params=record.pop("point"), **record)

    @property
    def finished(self) -> list[Trial]:
        return [trial for _, trial in sorted(self.trials.items()) if trial.state != "waiting"]

    @property
    def is_done(self) -> bool:
        return len(self.finished) == self.budget

    @property
    def best(self) -> Trial | None:
        """The highest validation score; on a tie the lower loss, then the earlier trial."""
        complete = [trial for trial in self.finished if trial.state == "complete"]
        return min(complete, key=lambda t: (-(t.score or 0), t.loss), default=None)

    def visible_to(self, number: int) -> list[Trial]:
        """The finished trials that trial `number` may learn from."""
        return [trial for trial in self.finished if trial.number <= number - self.parallel]

    def ask(self) -> Trial | None:
        """The next trial, once all that it may learn from are finished."""
        number = next((n for n in range(self.budget) if n not in self.trials), None)
        if number is None or self.error or len(self.visible_to(number)) <= number - self.parallel:
            return None
        params = self._suggest(number) if number else self._default_params
        values = self._values(params) if number else {}
        self.trials[number] = Trial(number=number, values=values, params=params)
        return self.trials[number]

    def tell(self, trial: Trial, folder: StudyFolder) -> None:
        record = asdict(trial)
        record["point"] = record.pop("params")
        folder.write(f"trials/{self.name}/{trial.number:03}.json", record)
        self.trials[trial.number] = trial

    def _values(self, params: Mapping[str, Any]) -> dict[str, Any]:
        rates = {key: float(f"{self.defaults[key] * params[key]:.2g}") for key in self.space.rates}
        return rates | {key: values[params[key]] for key, values in self.space.choices.items()}

    def _suggest(self, number: int) -> dict[str, Any]:
        """Draw from TPE, and then at random for as long as the draw repeats an earlier trial."""
        from optuna.samplers import RandomSampler, TPESampler

        distributions = self._distributions()
        tried = [self.trials[earlier].params for earlier in range(number)]
        for attempt in count():
            seed = number + attempt * 2**10
            tpe = TPESampler(seed=seed, n_startup_trials=STARTUP_TRIALS)
            sampler = RandomSampler(seed) if attempt else tpe
            study = _optuna_study(self.visible_to(number), distributions, sampler=sampler)
            params = study.ask(distributions).params
            if number < len(FIRST_LR_FACTORS):
                params |= dict.fromkeys(self.space.rates, FIRST_LR_FACTORS[number])
            if params not in tried:
                break
        return params

    def _distributions(self) -> dict[str, Any]:
        from optuna import distributions

        rate = distributions.FloatDistribution(1 / LR_SPAN, LR_SPAN, log=True)
        found: dict[str, Any] = dict.fromkeys(self.space.rates, rate)
        for name, values in self.space.choices.items():
            is_ordered = all(type(value) in (int, float) for value in values)
            found[name] = (
                distributions.IntDistribution(0, len(values) - 1)
                if is_ordered
                else distributions.CategoricalDistribution(range(len(values)))
            )
        return found


class Pruner(Callback):
    """Collects a trial's validation scores, and stops it by Optuna's median rule."""

    def __init__(self, earlier: Sequence[Trial], epochs: int) -> None:
        from optuna.pruners import MedianPruner

        rule = MedianPruner(PRUNING_TRIALS, math.ceil(PRUNING_WARMUP * epochs))
        self._trial, self._epochs = _optuna_study(earlier, {}, pruner=rule).ask(), epochs
        self.metric = "top1"
        self.curve: list[float] = []

    def on_epoch_end(self, row: dict[str, Any]) -> None:
        from optuna import TrialPruned

        self.metric = "balanced" if "val_balanced" in row else "top1"
        if row["epoch"] and not row["prelude"]:
            self.curve.append(row[f"val_{self.metric}"])
            self._trial.report(self.curve[-1], row["epoch"])
            if row["epoch"] < self._epochs and self._trial.should_prune():
                raise TrialPruned


def run_trial(
    trial: Trial,
    config: RunConfig,
    earlier: Sequence[Trial],
    folder: Path,
    tracked: TrackedRun | None = None,
) -> Trial:
    """Train from the first epoch even after a kill, so that the pruner sees every one."""
    from optuna import TrialPruned

    config, pruner = config.updated(**trial.values), Pruner(earlier, config.optim.epochs)
    shutil.rmtree(folder, ignore_errors=True)
    started = time.perf_counter()
    try:
        run = TrainingJob(
            config, folder, quiet=True, callbacks=[pruner], races=False, tracked=tracked
        ).run()
        kept_epoch = run.metrics["kept_epoch"]
        kept = [row for row in run.history if row["epoch"] == kept_epoch][-1]
        score, loss = kept[f"val_{pruner.metric}"], kept["val_loss"]
        trial = replace(trial, state="complete", score=score, loss=loss)
        trial = replace(trial, versions=run.metrics["versions"], device=run.metrics["device"])
    except TrialPruned:
        trial = replace(trial, state="pruned", score=max(pruner.curve))
    except DivergenceError:
        trial = replace(trial, state="diverged")
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    seconds = time.perf_counter() - started
    return replace(trial, metric=pruner.metric, curve=pruner.curve, seconds=seconds)


def _optuna_study(
    trials: Sequence[Trial], distributions: Mapping[str, Any], **options: Any
) -> "optuna.Study":
    """A study in memory. A diverged trial counts as pruned, which steers the sampler away."""
    import optuna
    from optuna.trial import TrialState, create_trial

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)  # or it announces each new study
    study = optuna.create_study(direction="maximize", **options)
    optuna.logging.set_verbosity(verbosity)
    for trial in trials:
        params = {name: value for name, value in trial.params.items() if name in distributions}
        is_complete = trial.state == "complete"
        frozen = create_trial(
            state=TrialState.COMPLETE if is_complete else TrialState.PRUNED,
            value=trial.score if is_complete else None,
            params=params,
            distributions={name: distributions[name] for name in params},
            intermediate_values=dict(enumerate(trial.curve, start=1)),
        )
        study.add_trial(frozen)
    return study
