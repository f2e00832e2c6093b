"""The part of `auto` that depends on the clock: it times this machine for the planner."""

import math
import time
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import takewhile

from fieldmark import progress
from fieldmark.config.run_config import RunConfig
from fieldmark.data.cache import decode_cached
from fieldmark.data.dataset import Splits
from fieldmark.data.threads import prefetch
from fieldmark.errors import FieldmarkError
from fieldmark.models.backbone import Backbone
from fieldmark.progress import logger
from fieldmark.runs.plan import Plan
from fieldmark.training.auto.cost_model import CostModel, Speed, measure_speed
from fieldmark.training.auto.planner import PlannedStage, Planner, make_candidates, probe_settings
from fieldmark.training.context import RunContext, load_run_backbone
from fieldmark.training.stage import FitResult

_BUDGET_SHARE = 0.96  # the rest is for start-up and a machine that slows down
_NOT_WORTH_TIMING = 16  # photos; encoding so few takes less time than timing the machine


class BudgetScheduler:
    """Adds to a plan the stages that the budget allows. Only the first process uses it."""

    def __init__(
        self,
        context: RunContext,
        config: RunConfig,
        splits: Splits,
        backbone: Backbone,
        cost: CostModel,
        started: float,
    ) -> None:
        self.context, self.config, self.cost = context, config, cost
        self.deadline = started + _BUDGET_SHARE * config.options.seconds
        self.encoder = context.encoder(config, backbone)
        samples = splits.train + splits.val
        self.paths, self.digests = context.paths(samples), context.digests(samples)
        self.planned: list[PlannedStage] = []  # the stages last added, with their estimates
        self._backbone = lru_cache(maxsize=1)(self._load)
        speed = cache(self._measure)
        pinned = {k: v for k, v in config.settings().items() if k in config.pinned_keys()}
        info = config.backbone
        self.planner = Planner(
            candidates=make_candidates(
                info.name, info.larger, info.inputs.size, pinned, backbone.can_split
            ),
            cost=cost,
            speed_of=lambda candidate: speed(candidate.backbone, candidate.size, candidate.blocks),
            seconds_left=self.seconds_left,
            may_shrink="size" not in pinned,
            may_concept_tune=backbone.has_map and "epochs" not in pinned,
        )

    def seconds_left(self) -> float:
        return self.deadline - time.perf_counter()

    def plan_probe(self) -> Plan:
        """A plan of one stage, which stays open if fine-tuning may follow."""
        plan, size = Plan(is_open=True), self.config.preprocessing.size
        budget = self.config.options.budget
        logger.info(f"Plan for {budget}; scoring the test photos and the report come on top:")
        if len(missing := self.encoder.missing(self.digests)) <= _NOT_WORTH_TIMING:
            plan.add("probe", probe_settings(size))
            logger.info(f"  {plan.stages[0]}  (from stored features)")
        else:
            self._decode(missing)
            self._add(plan, [probe := self.planner.probe(len(missing))])
            if probe.settings["size"] < size:
                plan.is_open = False
                logger.info("To fit the time, photos are made smaller. Raise --budget to avoid it.")
            if probe.seconds > self.seconds_left():
                logger.warning("Even the probe is likely to take longer than the budget.")
        if not self.cost.val:
            plan.is_open = False
            logger.info("With no validation photos to check fine-tuning by, it stops at the probe.")
        elif plan.is_open:
            logger.info("  then as much fine-tuning as the rest of the time allows")
        return plan

    def plan_tuning(self, plan: Plan, probe: FitResult) -> Plan:
        """The plan with its remaining stages, now that the probe has shown the true pace."""
        plan.is_open, seconds = False, plan.stages[0].seconds
        if probe.held_out and probe.held_out.top1() == 1:
            logger.info("No held-out photo is wrong, so fine-tuning has nothing to gain.")
            return plan
        slowness = max(0.85, seconds / self.planned[0].seconds) if self.planned and seconds else 1
        stored = self._count_stored()
        if stages := self.planner.tuning(stored, slowness):
            self._decode(range(len(self.paths)))
            stages = self.planner.tuning(stored, slowness)  # for the time that is left after it
        self._backbone.cache_clear()
        left = progress.duration(max(0, self.seconds_left()))
        logger.info(f"Plan for the last {left}:" if stages else "No time is left for fine-tuning.")
        self._add(plan, stages)
        if stages and self.cost.folds > 1:
            logger.info(f"The validation photos are few, so it runs on {self.cost.folds} folds.")
        return plan

    def final_epochs(self, tuned: FitResult) -> int:
        """As many as fit at the fine-tuning's true pace, and at most half of its own."""
        times = [row["seconds"] for row in tuned.history if "seconds" in row][-3:]
        pace, speed = sum(times) / len(times), self.planned[0].speed
        fitting = self.cost.final_epochs(speed, pace, self.seconds_left())
        return min(fitting, math.ceil(tuned.config.optim.epochs / 2))

    def _add(self, plan: Plan, stages: list[PlannedStage]) -> None:
        self.planned = stages
        for stage in stages:
            plan.add(stage.method, stage.settings)
            logger.info(f"  {plan.stages[-1]}  (about {progress.duration(stage.seconds)})")

    def _decode(self, photos: Sequence[int]) -> None:
        """Decode photos ahead, while there is time, since the cost model leaves decoding out."""
        decoded, side = self.context.decoded, self.config.preprocessing.decode_side
        in_time = takewhile(lambda _: self.seconds_left() > 0, photos)
        with progress.bar("Reading photos", len(photos)) as advance:
            for _ in prefetch(
                lambda n: decode_cached(decoded, self.paths[n], self.digests[n], side), in_time
            ):
                advance(1)

    def _count_stored(self) -> int:
        """The photos whose first view the store holds for the cheapest candidate."""
        cheapest = self.planner.candidates[0]
        config = self.config.for_stage("probe", probe_settings(cheapest.size, cheapest.blocks))
        parts = self.context.split_backbone(
            config, self._backbone(cheapest.backbone, cheapest.size)
        )
        return len(self.digests) - len(parts[0].missing(self.digests)) if parts else 0

    def _load(self, name: str, size: int) -> Backbone:
        return load_run_backbone(self.config.for_stage("probe", {"backbone": name, "size": size}))

    def _measure(self, name: str, size: int, blocks: int) -> Speed | None:
        try:
            backbone = self._backbone(name, size)
        except FieldmarkError as error:  # weights that cannot be fetched, or a fixed input size
            logger.warning(f"Note: the plan does without {name} at {size} px: {error}")
            return None
        batch_size = self.config.optim.batch_size // self.config.runtime.accumulate
        return measure_speed(backbone, blocks, batch_size, self.context.runtime)
