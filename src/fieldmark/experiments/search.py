"""Optuna over one method's space, in an order that no timing can change.

Trial n is suggested from, and pruned against, trials 0 to n - `parallel` alone. Those are on disk
before it starts, so it is the same trial in this process, on a cluster, and after a kill.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any, Literal

from fieldmark.algorithms.probe import Probe
from fieldmark.config.run_config import resolve
from fieldmark.experiments.cells import bare
from fieldmark.experiments.store import Store

if TYPE_CHECKING:
    import optuna

PARALLEL = 4
RATE_SPAN = 10  # the rates are searched from a tenth to ten times the recipe's
OPENING_RATES = (1, 1 / 3, 3, 1 / 10, 10)  # by trial: a few random draws can all land close by
RANDOM_TRIALS = 5  # seen, before TPE takes over
PRUNING_TRIALS = 2  # complete, before any is pruned
PRUNING_WARMUP = 1 / 3  # of the epochs


@dataclass(frozen=True, kw_only=True)
class Trial:
    number: int
    values: dict[str, Any]  # what differs from the defaults
    point: dict[str, Any]  # the same for Optuna: a rate's factor, an option's place in its list
    state: Literal["waiting", "complete", "pruned", "diverged"] = "waiting"
    metric: str = "top1"  # or balanced, where that is what picks the run's epochs
    score: float | None = None  # on the validation photos, as are the next two
    loss: float | None = None
    curve: list[float] = field(default_factory=list)  # the score by epoch
    seconds: float = 0.0


@dataclass(frozen=True)
class Space:
    rates: tuple[str, ...]
    choices: Mapping[str, Sequence[Any]]

    @property
    def names(self) -> list[str]:
        return [*self.rates, *self.choices]

    @property
    def size(self) -> float:
        return math.inf if self.rates else math.prod(map(len, self.choices.values()))


def space_of(given: Mapping[str, Any], nonzero: Sequence[str] = ()) -> Space:
    """The rates that take effect and the method's own space, less what the user has fixed."""
    resolved = resolve(given)
    method = resolved.method
    if method is None or (method is Probe and resolved.options.names_a_head):
        return Space((), {})
    fixed = {bare(key) for key in given} | method.overrides(resolved.options).keys()
    if resolved.model.blocks == 0 or not method.pretrained:
        fixed.add("lr")
    if method is Probe and resolved.options.probe_solver == "exact":
        fixed |= {"lr", "head_lr"}
    elif method is Probe:
        fixed.add("probe_l2")
    return Space(
        tuple(rate for rate in ("lr", "head_lr") if rate not in fixed),
        {
            name: [value for value in values if value != 0 or name not in nonzero]
            for name, values in method.space.items()
            if name.lower() not in fixed
        },
    )


class Search:
    def __init__(
        self,
        name: str,
        given: Mapping[str, Any],
        budget: int,
        parallel: int,
        store: Store,
        nonzero: Sequence[str] = (),
    ) -> None:
        self.name = name
        self.given = given
        self.resolved = resolve(given)
        self.parallel = parallel
        self.space = space_of(given, nonzero)
        # The defaults are one more point, unless the space holds them.
        defaults = self._default_point()
        points = self.space.size + (len(defaults) < len(self.space.names))
        self.budget = int(min(budget, points))
        self.error: str | None = None  # of a trial that has to be run again
        self.trials: dict[int, Trial] = {}
        for number in range(self.budget):
            if record := store.read(self.file(number)):
                self.trials[number] = Trial(**record)

    def file(self, number: int) -> str:
        return f"trials/{self.name}/{number:03}.json"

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

    def known_to(self, number: int) -> list[Trial]:
        return [trial for trial in self.finished if trial.number <= number - self.parallel]

    def ask(self) -> Trial | None:
        """The next trial, once all that it may learn from are finished."""
        number = next((n for n in range(self.budget) if n not in self.trials), None)
        if number is None or self.error:
            return None
        if len(self.known_to(number)) <= number - self.parallel:
            return None
        if number == 0:
            trial = Trial(number=0, values={}, point=self._default_point())
        else:
            point = self._suggest(number)
            trial = Trial(number=number, values=self._values(point), point=point)
        self.trials[number] = trial
        return trial

    def tell(self, trial: Trial, store: Store) -> None:
        store.write(self.file(trial.number), asdict(trial))
        self.trials[trial.number] = trial

    def _default_point(self) -> dict[str, Any]:
        resolved = resolve(self.given)
        defaults = resolved.settings() | asdict(resolved.options)
        return dict.fromkeys(self.space.rates, 1.0) | {
            name: values.index(defaults[name])
            for name, values in self.space.choices.items()
            if name in defaults and defaults[name] in values
        }

    def _values(self, point: Mapping[str, Any]) -> dict[str, Any]:
        recipe = self.resolved.settings()
        rates = {name: float(f"{recipe[name] * point[name]:.2g}") for name in self.space.rates}
        return rates | {name: values[point[name]] for name, values in self.space.choices.items()}

    def _suggest(self, number: int) -> dict[str, Any]:
        import optuna

        distributions = self._distributions()
        history = [_frozen(trial, distributions) for trial in self.known_to(number)]
        tried = [self.trials[earlier].point for earlier in range(number)]
        for attempt in count():
            seed = number + attempt * 2**10
            sampler: optuna.samplers.BaseSampler = (
                optuna.samplers.RandomSampler(seed)
                if attempt
                else optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS)
            )
            with _silenced():
                study = optuna.create_study(direction="maximize", sampler=sampler)
                study.add_trials(history)
                point = study.ask(distributions).params
            if number < len(OPENING_RATES):
                point |= dict.fromkeys(self.space.rates, OPENING_RATES[number])
            if point not in tried:
                break
        return point

    def _distributions(self) -> dict[str, Any]:
        from optuna import distributions

        rate = distributions.FloatDistribution(1 / RATE_SPAN, RATE_SPAN, log=True)
        found: dict[str, Any] = dict.fromkeys(self.space.rates, rate)
        for name, values in self.space.choices.items():
            is_ordered = all(type(value) in (int, float) for value in values)
            found[name] = (
                distributions.IntDistribution(0, len(values) - 1)
                if is_ordered
                else distributions.CategoricalDistribution(range(len(values)))
            )
        return found


def pruner(known: Sequence[Trial], epochs: int) -> Callable[[int, float], bool]:
    """Tell it each epoch's validation score; it says whether to stop. Optuna's median rule."""
    import optuna

    rule = optuna.pruners.MedianPruner(PRUNING_TRIALS, math.ceil(PRUNING_WARMUP * epochs))
    with _silenced():
        study = optuna.create_study(direction="maximize", pruner=rule)
    study.add_trials([_frozen(trial, {}) for trial in known])
    running = study.ask()

    def should_stop(epoch: int, score: float) -> bool:
        running.report(score, epoch)
        return epoch < epochs and running.should_prune()

    return should_stop


def _frozen(trial: Trial, distributions: Mapping[str, Any]) -> "optuna.trial.FrozenTrial":
    """A diverged trial counts as pruned at once, which steers the sampler away from it."""
    from optuna.trial import TrialState, create_trial

    point = {name: value for name, value in trial.point.items() if name in distributions}
    is_complete = trial.state == "complete"
    return create_trial(
        state=TrialState.COMPLETE if is_complete else TrialState.PRUNED,
        value=trial.score if is_complete else None,
        params=point,
        distributions={name: distributions[name] for name in point},
        intermediate_values=dict(enumerate(trial.curve, start=1)),
    )


@contextmanager
def _silenced() -> Iterator[None]:
    import optuna

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)
