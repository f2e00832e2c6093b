"""The race: frozen backbones on ever more photos, until one is left or the time for it is used."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from fieldmark.config.auto import TEXT_BACKBONE
from fieldmark.config.run_config import RunConfig
from fieldmark.data.dataset import Sample, Splits
from fieldmark.data.folds import FOLDS, hold_out, stratified_group_folds
from fieldmark.data.splits import priority_order
from fieldmark.errors import FieldmarkError, truncate_list
from fieldmark.evaluation.calibration import calibrate
from fieldmark.evaluation.held_out import HeldOut
from fieldmark.heads.selection import select_frozen_head
from fieldmark.models.cards import find_card
from fieldmark.models.devices import is_out_of_memory
from fieldmark.models.loading import is_downloaded
from fieldmark.models.text import reads_text
from fieldmark.progress import logger
from fieldmark.runs.plan import RaceRecord
from fieldmark.training.auto.budget import BudgetScheduler
from fieldmark.training.auto.clock import Clock
from fieldmark.training.auto.ensemble import promising
from fieldmark.training.auto.ranking import Standing, rank
from fieldmark.training.context import RunContext
from fieldmark.training.photos import should_balance

# In the order in which they enter while there is time. SigLIP 2 differs most from the first.
BACKBONES, GPU_BACKBONES = ("dinov2-small", "siglip2-base", "dinov2-base"), ("dinov2-large",)
_LEAST_COST = 2  # of any other of those, over the first one's
_DOWNLOAD_BUDGET = 300  # seconds; a shorter run races only what is downloaded
_MAX_CLASSES, _FIRST_PHOTOS, _FIRST_PER_CLASS = 50, 64, 3
# Of the budget: the most for the first round, and for all of them if there are more.
_FIRST_SHARE, _TOTAL_SHARE = 0.5, 0.2
_TOO_SLOW = "It could not encode all the photos within the budget."


def backbones_to_race(config: RunConfig, races: bool, on_gpu: bool, needs_text: bool) -> list[str]:
    """The user's list or the usual one; the config's own backbone alone if that is fixed."""
    names, own = list(config.options.backbones), [config.model.backbone]
    if "backbone" in config.pinned_keys() or config.options.steps:
        if names:
            logger.info(f"The backbone is fixed as {own[0]}, so `backbones` are not raced.")
        names = own
    elif not names and races and not config.general.recipe:
        usual = [*BACKBONES, *(GPU_BACKBONES if on_gpu else ())]
        names = [TEXT_BACKBONE] if needs_text else usual
    # This also refuses a mistyped name before any work.
    specs = {name: config.updated(backbone=name).backbone.spec for name in names or own}
    usable = [name for name in specs if not needs_text or reads_text(specs[name].architecture)]
    if not usable:
        raise FieldmarkError(
            f"A class without photos needs a backbone that reads text, which "
            f"{truncate_list([*specs])} does not. Use --backbone {TEXT_BACKBONE}, or add photos."
        )
    return usable


class Race:
    """Every process goes through it; the first one alone reads the clock and solves heads."""

    def __init__(
        self, context: RunContext, config: RunConfig, splits: Splits, clock: Clock
    ) -> None:
        self.context, self.config, self.splits, self.clock = context, config, splits, clock
        self.on_main = context.runtime.on_main
        self.records: dict[str, RaceRecord] = {}
        self._outputs: list[dict[str, HeldOut]] = []  # of each round, on the first process
        usable = splits if config.options.use_validation else replace(splits, val=())
        order = priority_order(usable, config.general.seed)
        self.photos, self.per_class = len(order), len(order) / len(splits.classes)
        # A class that has several photos can be held out, so those come first.
        firsts = {sample.label: sample for sample in reversed(order)}
        repeated = (sample.label for sample in order if sample is not firsts[sample.label])
        chosen = set(list(dict.fromkeys([*repeated, *reversed(firsts)]))[:_MAX_CLASSES])
        self.classes = tuple(name for name in splits.classes if name in chosen)
        self.order = [sample for sample in order if sample.label in chosen]

    def run(
        self, names: Sequence[str], on_first: Callable[[BudgetScheduler], None]
    ) -> BudgetScheduler:
        """Return the winner. `on_first` gets the first backbone that can be loaded."""
        count = max(_FIRST_PHOTOS, _FIRST_PER_CLASS * len(self.classes))
        field = self._first_round(names, self.order[:count], on_first)
        while len(field) > 1:
            samples = self.order[:count]
            standing = self._round(field, samples)
            field = [each for name in standing for each in field if each.name == name]
            count *= 2
            if len(samples) == len(self.order) or not self._can_afford(field, count):
                break
        logger.info(f"Backbone: {field[0].name}.")
        return field[0]

    def partners(self, winner: str) -> list[str]:
        """The rivals that would count in an average with the winner, the most promising first."""
        last = {name: outputs for outputs in self._outputs for name in outputs if name != winner}
        pairs = {name: (outputs[winner], outputs[name]) for name, outputs in last.items()}
        return promising(pairs, should_balance(self.config.data, self.splits))

    def _first_round(
        self,
        names: Sequence[str],
        samples: list[Sample],
        on_first: Callable[[BudgetScheduler], None],
    ) -> list[BudgetScheduler]:
        """The backbones that can be had and afforded, with these photos encoded."""
        field: list[BudgetScheduler] = []
        errors: list[Exception] = []
        for name in names:
            self.records[name] = RaceRecord(backbone=name)
            try:
                reason = self._enter(name, field, samples)
            except FieldmarkError as error:
                errors.append(error)
                reason = str(error)
            except RuntimeError as error:
                # A process cannot give up alone, since the others would wait for it for ever.
                if self.context.runtime.ranks > 1 or not is_out_of_memory(error):
                    raise
                errors.append(error.with_traceback(None))  # which frees its tensors
                reason = "The device ran out of memory."
            if reason:
                self._leave_out(name, reason)
            elif len(self.records) == len(errors) + 1:
                on_first(field[0])
        if not field:
            raise errors[0]
        return field

    def _enter(self, name: str, field: list[BudgetScheduler], samples: list[Sample]) -> str:
        """Add the backbone to the field, or return why not."""
        if reason := self.on_main(lambda: self._why_not_load(name, field)):
            return reason
        config = self.config.updated(backbone=name)
        entrant = BudgetScheduler(self.context, config, self.splits, self.clock)
        if len(field) == 1 and self.on_main(lambda: self._should_replace(field[0], entrant)):
            self._leave_out(field.pop().name, _TOO_SLOW)
        elif field:
            if reason := self.on_main(lambda: self._why_too_slow(entrant, samples)):
                return reason
            for each in (*field, entrant):
                each.features.encode(samples)
        field.append(entrant)
        return ""

    def _leave_out(self, name: str, reason: str) -> None:
        self.records[name].left_out = reason
        logger.info(f"The race leaves out {name}. {reason}")

    def _should_replace(self, first: BudgetScheduler, entrant: BudgetScheduler) -> bool:
        """The first backbone enters untimed. If it cannot finish, any faster one is better."""
        return first.probe_seconds() > max(self.clock.seconds_left(), entrant.probe_seconds())

    def _why_not_load(self, name: str, field: list[BudgetScheduler]) -> str:
        if not field or self.config.options.backbones:
            return ""
        if self.clock.budget < _DOWNLOAD_BUDGET and not is_downloaded(name):
            return "It is not downloaded yet, which takes a budget of 5m or more."
        if _LEAST_COST * field[0].probe_seconds() > self.clock.seconds_left():
            return _TOO_SLOW
        return ""

    def _why_too_slow(self, contestant: BudgetScheduler, samples: list[Sample]) -> str:
        if contestant.probe_seconds() > self.clock.seconds_left():
            return _TOO_SLOW
        if self.clock.elapsed() + _seconds(contestant, samples) > _FIRST_SHARE * self.clock.budget:
            return "The time for the race is used up."
        return ""

    def _can_afford(self, field: list[BudgetScheduler], count: int) -> bool:
        """The winner's photos have to be encoded anyway, so only its rivals' are a cost."""

        def fits() -> bool:
            seconds = sum(_seconds(each, self.order[:count]) for each in field[1:])
            return self.clock.elapsed() + seconds <= _TOTAL_SHARE * self.clock.budget

        return self.on_main(fits)

    def _round(self, field: list[BudgetScheduler], samples: list[Sample]) -> list[str]:
        """Score the field on these photos, and return `rank`'s names."""
        for each in field:
            each.features.encode(samples)
        splits = Splits(self.classes, tuple(samples), (), ())
        held = stratified_group_folds(samples, FOLDS, self.config.general.seed)
        if not held:
            return self.on_main(lambda: [self._by_names(field, splits).name])

        def judge() -> tuple[list[str], dict[str, RaceRecord]]:
            logger.info(f"Race on {len(samples):,} photos, cross-validated:")
            folds = [hold_out(splits, photos) for photos in held]
            self._outputs.append({})
            standings = [self._standing(each, folds) for each in field]
            return rank(standings, len(samples) / self.photos, self.per_class), self.records

        names, self.records = self.on_main(judge)
        return names

    def _standing(self, contestant: BudgetScheduler, folds: Sequence[Splits]) -> Standing:
        features, balanced = contestant.features, should_balance(self.config.data, self.splits)
        folded = features.folds(folds, balanced, self._names(contestant))
        held = select_frozen_head("lda", folded, list(features.by_width)).held_out
        assert held is not None
        standing = Standing(
            name=contestant.name,
            losses=held.brier(balanced),
            seconds=contestant.photo_seconds(),
            epochs=contestant.affordable_epochs(),
            gain=find_card(features.backbone.spec.architecture).tuning_gain,
        )
        self._outputs[-1][standing.name] = held._replace(
            logits=held.logits / calibrate(*held).temperature
        )
        self.records[standing.name].photo_seconds = standing.seconds
        scores = {"top1": held.top1(), "brier": standing.losses.mean().item()}
        self.records[standing.name].rounds.append(scores | {"count": len(held.labels)})
        logger.info(
            f"  {standing.name}: top-1 {held.top1():.1%}, {1 / standing.seconds:,.1f} photos/s, "
            f"time for {standing.epochs} epochs of fine-tuning"
        )
        return standing

    def _by_names(self, field: list[BudgetScheduler], splits: Splits) -> BudgetScheduler:
        """With one photo a class nothing can be held out, but the photos can test the names."""
        for each in field:
            if each.features.folds([splits], False, self._names(each))[0].name_scale:
                return each
        return field[0]

    def _names(self, contestant: BudgetScheduler) -> Tensor | None:
        if not self.config.options.use_names:
            return None
        architecture = contestant.features.backbone.spec.architecture
        return self.context.names.weights(architecture, self.classes)


def _seconds(contestant: BudgetScheduler, samples: Sequence[Sample]) -> float:
    return len(contestant.features.missing(samples)) * contestant.photo_seconds()
