"""What `auto` decides by the clock before its first stage: backbone, size, photos and solver."""

from collections.abc import Sequence
from dataclasses import replace

from fieldmark.config.run_config import RunConfig
from fieldmark.data.dataset import Sample, Splits
from fieldmark.data.splits import keep_first
from fieldmark.heads.lda import LDA
from fieldmark.models.net import Net
from fieldmark.models.text import reads_text
from fieldmark.progress import logger
from fieldmark.runs.folder import MODEL
from fieldmark.runs.plan import Plan
from fieldmark.training.auto.budget import BudgetScheduler
from fieldmark.training.auto.clock import Clock
from fieldmark.training.auto.race import Race
from fieldmark.training.context import RunContext, load_run_backbone
from fieldmark.training.frozen import FrozenFeatures
from fieldmark.training.results import save_model
from fieldmark.training.stage import FitResult

_LONG_WAIT = 20  # seconds; if the first stage takes longer, a rough model is saved before it
_ROUGH_PHOTOS = 64  # or one of each class, if that is more
_MIRRORS_PER_CLASS = 8  # with more photos a class, fine-tuning makes better use of the time
_MIRRORS_SHARE = 0.25  # of the time left, at most


def choose_backbone(
    context: RunContext,
    config: RunConfig,
    splits: Splits,
    clock: Clock,
    backbones: Sequence[str],
    plan: Plan,
) -> BudgetScheduler:
    """Race the backbones, record that in `plan`, and return the winner's scheduler."""
    race = Race(context, config, splits, clock)

    def on_first(first: BudgetScheduler) -> None:
        context.claim()
        if race.classes == splits.classes:  # the race needs these photos anyway
            _save_rough_model(first, first.features)

    winner = race.run(backbones, on_first)
    plan.race, plan.backbone = list(race.records.values()), winner.name
    if config.options.ensemble and not plan.members:
        plan.members = context.runtime.on_main(lambda: race.partners(winner.name))
    return winner


def prepare_probe(
    scheduler: BudgetScheduler, plan: Plan, order: Sequence[Sample]
) -> tuple[Plan, FrozenFeatures]:
    """Add the first stage to the plan, and encode as much of `order` as the time allows."""
    context, config, splits = scheduler.context, scheduler.config, scheduler.splits
    on_main, features = context.runtime.on_main, scheduler.features
    plan, seconds = on_main(lambda: scheduler.plan_probe(plan))
    record = plan.stages[0]
    probe = config.for_stage(record.method, record.settings)
    if probe.preprocessing != features.config.preprocessing:
        features = FrozenFeatures(context, probe, load_run_backbone(probe))
    elif not probe.model.blocks:
        features.store_pooled_only()
    if seconds > _LONG_WAIT:
        _save_rough_model(scheduler, features)
    if plan.use_names and reads_text(architecture := features.backbone.spec.architecture):
        plan.use_names = context.names.are_needed or on_main(scheduler.has_time_for_names)
        if plan.use_names:  # now, so that the photos get only the time that is left
            on_main(lambda: context.names.weights(architecture, splits.classes))
        else:
            logger.warning("Note: there is no time to read the class names. Raise --budget.")

    least = max(_ROUGH_PHOTOS, len(splits.classes))
    left, reserve = scheduler.clock.seconds_left, scheduler.lda_seconds
    done = features.encode_while(order, lambda done: done < least or left() > reserve(done))
    if done < len(order):
        plan.max_photos, plan.is_open = done, False
        logger.warning(
            f"Note: to keep the budget, the model learns from {done:,} of the {len(order):,} "
            "photos, taken evenly from the classes. Raise --budget to use them all."
        )
    plan.use_mirrors = done == len(order) and _try_mirrors(scheduler, features, order)
    if config.options.use_mirrors and not plan.use_mirrors:
        logger.warning(
            "Note: the mirror images go unused. They need validation photos, flip=true and time."
        )
    if not on_main(scheduler.has_time_for_logistic):
        record.settings["probe_solver"] = "lda"
    return plan, features


def _try_mirrors(
    scheduler: BudgetScheduler, features: FrozenFeatures, order: Sequence[Sample]
) -> bool:
    """Encode the mirror images if they are worth their time, and return whether all are there."""
    splits, clock = scheduler.splits, scheduler.clock
    if (are_wanted := scheduler.config.options.use_mirrors) is None:
        are_wanted = len(order) <= _MIRRORS_PER_CLASS * len(splits.classes)
    # Without held-out photos, nothing would show that left and right tell classes apart.
    if not (are_wanted and splits.val and scheduler.config.transform.flip):
        return False
    _save_rough_model(scheduler, features)  # stored features give a model without this wait
    spare = _MIRRORS_SHARE * clock.seconds_left()
    if scheduler.context.runtime.on_main(lambda: scheduler.mirror_seconds(features) > spare):
        return False
    end = clock.elapsed() + 2 * spare  # should the machine turn busy
    return features.encode_while(order, lambda _: clock.elapsed() < end, True) == len(order)


def _save_rough_model(scheduler: BudgetScheduler, features: FrozenFeatures) -> None:
    """An uncalibrated head on a few photos, so that a run that is stopped early leaves a model."""
    context, config, splits = scheduler.context, scheduler.config, scheduler.splits
    if context.names.are_needed or context.runtime.on_main(lambda: context.folder.has(MODEL)):
        return
    usable = splits if config.options.use_validation else replace(splits, val=())
    few = keep_first(usable, _ROUGH_PHOTOS, config.general.seed)
    (fold,) = features.folds([few], balanced=True, names=None)
    fold = fold.joined().narrowed(features.backbone.dim)

    def save() -> None:
        net = Net(features.backbone, LDA().to_linear(fold))
        rough = FitResult(
            config=features.config, net=net, prototypes=fold.prototypes, taxonomy=context.taxonomy
        )
        save_model(context.folder, rough, splits.classes)

    context.runtime.on_main(save)
    logger.info(f"Saved a first, rough model from {len(fold.train.labels):,} photos.")
