"""The part of `auto` that depends on the clock: it times this machine for the planner."""

import math
from functools import cache, lru_cache
from itertools import takewhile
from typing import Any

from fieldmark import progress
from fieldmark.config.run_config import RunConfig
from fieldmark.data.cache import decode_cached
from fieldmark.data.dataset import Splits
from fieldmark.data.threads import prefetch
from fieldmark.errors import FieldmarkError
from fieldmark.models.backbone import Backbone
from fieldmark.models.devices import is_out_of_memory
from fieldmark.progress import logger
from fieldmark.runs.plan import Plan
from fieldmark.training.auto.clock import Clock
from fieldmark.training.auto.cost_model import (
    CostModel,
    Speed,
    lda_seconds,
    measure_speed,
    solve_seconds,
)
from fieldmark.training.auto.planner import (
    PlannedStage,
    Planner,
    make_candidates,
    probe_settings,
    tuning_size,
)
from fieldmark.training.auto.selection import is_flawless, stage_folds
from fieldmark.training.context import RunContext, load_run_backbone
from fieldmark.training.frozen import FrozenFeatures
from fieldmark.training.stage import FitResult

_NOT_WORTH_TIMING = 16  # photos; encoding so few takes less time than timing the machine
_FEW_NAMES = 50  # these are always read
_STALE_SECONDS = 90  # after these, the machine's load may have changed, so it is timed again


class BudgetScheduler:
    """What the budget allows with one backbone. Only the first process asks it."""

    def __init__(
        self, context: RunContext, config: RunConfig, splits: Splits, clock: Clock
    ) -> None:
        self.context, self.config, self.splits, self.clock = context, config, splits, clock
        self.name, self.samples = config.model.backbone, splits.train + splits.val
        self.planned: list[PlannedStage] = []  # the stages last added, with their estimates
        backbone, info = load_run_backbone(config), config.backbone
        self._width = (backbone.with_patches() or backbone).dim
        folds = len(stage_folds(config, splits, is_frozen=False))
        on_gpu = context.runtime.device.type != "cpu"
        self.cost = CostModel(
            train=len(splits.train),
            val=len(splits.val),
            folds=folds,
            ranks=context.runtime.ranks,
            # With enough validation photos, the net that they calibrate is the one to ship.
            has_final=bool(config.options.final_epochs or folds > 1),
            cache_bytes=context.features.capacity,
            solve=solve_seconds(len(splits.train), backbone.dim, len(splits.classes), on_gpu),
            lda=self.lda_seconds(len(self.samples)),
        )
        self._backbone = lru_cache(maxsize=1)(self._load)
        speed = self._speeds = cache(self._measure)
        pinned = {k: v for k, v in config.settings().items() if k in config.pinned_keys()}
        self.planner = Planner(
            candidates=make_candidates(
                info.name, info.larger, info.inputs.size, pinned, backbone.can_split
            ),
            cost=self.cost,
            speed_of=lambda candidate: speed(candidate.backbone, candidate.size, candidate.blocks),
            seconds_left=clock.seconds_left,
            may_shrink="size" not in pinned,
        )
        cheapest = self.planner.candidates[0]
        probe = config.for_stage("probe", probe_settings(cheapest.size, cheapest.blocks))
        self.features = FrozenFeatures(context, probe, backbone)

    def photo_seconds(self) -> float:
        """Through the whole backbone, at its full size."""
        return self._speed().frozen + self._speed().forward

    def probe_seconds(self) -> float:
        """For what is left of the probe."""
        return self.cost.probe(self._speed(), len(self.features.missing(self.samples)))

    def mirror_seconds(self, features: FrozenFeatures) -> float:
        """What the photos' mirror images add to the probe."""
        missing = len(features.missing(self.samples, mirrored=True))
        return (missing and missing * self.photo_seconds()) + self.cost.lda + self.cost.logistic()

    def lda_seconds(self, photos: int) -> float:
        return lda_seconds(max(1, photos), self._width, len(self.splits.classes))

    def affordable_epochs(self) -> int:
        """Of the cheapest fine-tuning, after the probe."""
        if not self.cost.val:
            return 0
        cheapest = self.planner.candidates[0]
        left = self.clock.seconds_left() - self.probe_seconds()
        views, stored = cheapest.cached_views, len(self.samples)
        return self.cost.most_epochs(self._speed(), views, cheapest.epochs, stored, left)

    def plan_probe(self, plan: Plan) -> tuple[Plan, float]:
        """The plan with its first stage, open if fine-tuning may follow, and its seconds."""
        size, seconds = self.config.preprocessing.size, 0.0
        budget = self.config.options.budget
        logger.info(f"Plan for {budget}; scoring the test photos and the report come on top:")
        if (missing := len(self.features.missing(self.samples))) <= _NOT_WORTH_TIMING:
            plan.add("probe", probe_settings(size))
            logger.info(f"  {plan.stages[0].describe()}  (from stored features)")
        else:
            self._add(plan, [probe := self.planner.probe(missing)])
            seconds = probe.seconds
            if probe.settings["size"] < size:
                plan.is_open = False
                logger.info("To fit the time, photos are made smaller. Raise --budget to avoid it.")
        if not self.cost.val:
            plan.is_open = False
            logger.info("With no validation photos to check fine-tuning by, it stops there.")
        elif self.context.names.are_needed:
            plan.is_open = False
            logger.info("Fine-tuning would lose the classes without photos, so it stops there.")
        elif plan.is_open:
            logger.info("  then as much fine-tuning as the rest of the time allows")
        return plan, seconds + self.cost.lda + self.cost.logistic()

    def has_time_for_names(self) -> bool:
        """A name takes about half as long as a photo, and all may take a third of what is left."""
        classes = len(self.splits.classes)
        return (
            classes <= _FEW_NAMES
            or classes * self.photo_seconds() / 2 <= self.clock.seconds_left() / 3
        )

    def has_time_for_logistic(self) -> bool:
        """A solve of a few seconds is always tried, as a class with one photo depends on it."""
        seconds = self.cost.logistic()
        return seconds < 0.05 * self.clock.budget or self.clock.allows(self.cost.lda + seconds)

    def plan_tuning(self, plan: Plan, best: FitResult) -> Plan:
        """The plan with its remaining stages, for the time that those so far have left."""
        plan.is_open = False
        if is_flawless(best):
            logger.info("No held-out photo is wrong, so fine-tuning has nothing to gain.")
            return plan
        if self.clock.elapsed() > _STALE_SECONDS:
            self._speeds.cache_clear()
        stored = self._count_stored()
        if stages := self.planner.tuning(stored):
            if stages[0].settings["cached_views"] != 1 or stored < len(self.samples):
                self._decode()
            stages = self.planner.tuning(stored)  # for the time that is left after it
        # A run that goes on with a larger budget has fine-tuned already.
        done = [tuning_size(each.settings) for each in plan.stages[1:]]
        stages = [each for each in stages if tuning_size(each.settings) > max(done, default=())]
        self._backbone.cache_clear()
        left = progress.duration(max(0, self.clock.seconds_left()))
        logger.info(
            f"Plan for the last {left}:"
            if stages
            else f"No time is left for {'more ' if done else ''}fine-tuning."
        )
        self._add(plan, stages)
        if stages and self.cost.folds > 1:
            logger.info(f"The validation photos are few, so it runs on {self.cost.folds} folds.")
        return plan

    def has_time_for_epoch(self, history: list[dict[str, Any]]) -> bool:
        last = history[-1]
        return self.clock.allows(self.cost.rest_of_tuning(last["epoch"], last["seconds"]))

    def final_epochs(self, tuned: FitResult) -> int:
        """As many as fit at the fine-tuning's true pace, and at most half of its own."""
        if not self.cost.has_final:
            return 0
        times = [row["seconds"] for row in tuned.history if "seconds" in row][-3:]
        pace = sum(times) / len(times)
        speed = self.planned[0].speed if self.planned else self._speed()
        fitting = self.cost.final_epochs(speed, pace, self.clock.seconds_left())
        return min(fitting, math.ceil(tuned.config.optim.epochs / 2))

    def _speed(self) -> Speed:
        speed = self.planner.speed_of(self.planner.candidates[0])
        assert speed is not None  # it has been loaded at this size before
        return speed

    def _add(self, plan: Plan, stages: list[PlannedStage]) -> None:
        self.planned = stages
        for stage in stages:
            plan.add(stage.method, stage.settings)
            logger.info(
                f"  {plan.stages[-1].describe()}  (about {progress.duration(stage.seconds)})"
            )

    def _decode(self) -> None:
        """Decode photos ahead, while there is time, since the cost model leaves decoding out."""
        decoded, side = self.context.decoded, self.config.preprocessing.decode_side
        margin = self.config.preprocessing.box_margin
        paths, digests = self.context.paths(self.samples), self.context.digests(self.samples)
        in_time = takewhile(lambda _: self.clock.seconds_left() > 0, range(len(paths)))
        with progress.bar("Reading photos", len(paths)) as advance:
            for _ in prefetch(
                lambda n: decode_cached(decoded, paths[n], digests[n], side, margin), in_time
            ):
                advance(1)

    def _count_stored(self) -> int:
        """The photos whose first view the store holds for the cheapest candidate."""
        if (parts := self.features.encoder.prefix_and_top) is None:
            return 0
        return len(self.samples) - len(parts[0].missing(self.context.digests(self.samples)))

    def _load(self, name: str, size: int) -> Backbone:
        return load_run_backbone(self.config.for_stage("probe", {"backbone": name, "size": size}))

    def _measure(self, name: str, size: int, blocks: int) -> Speed | None:
        try:
            backbone = self._backbone(name, size)
        except FieldmarkError as error:  # weights that cannot be fetched, or a fixed input size
            logger.warning(f"Note: the plan does without {name} at {size} px: {error}")
            return None
        batch_size = self.config.optim.batch_size // self.config.runtime.accumulate
        try:
            return measure_speed(backbone, blocks, batch_size, self.context.runtime)
        except RuntimeError as error:
            if not (blocks and is_out_of_memory(error)):
                raise
        logger.warning(
            f"Note: the plan does without tuning {blocks} block(s) of {name} at {size} px, since "
            "the device ran out of memory. A higher --accumulate needs less."
        )
        cheapest = self.planner.candidates[0]
        if (name, size) != (cheapest.backbone, cheapest.size):
            return None
        # The probe still needs its pace, and no budget affords an endless step.
        return measure_speed(backbone, 0, batch_size, self.context.runtime)._replace(step=math.inf)
