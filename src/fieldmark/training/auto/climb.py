"""Run the steps of a plan, and keep what validates best."""

import time
from dataclasses import asdict, replace
from functools import cache, lru_cache, partial
from typing import Any

from torch import Tensor

from fieldmark import progress
from fieldmark.algorithms.auto import Auto, AutoOptions
from fieldmark.algorithms.probe import Probe
from fieldmark.data.dataset import Splits
from fieldmark.engine.loop import seed_torch
from fieldmark.errors import FieldmarkError
from fieldmark.models.backbone import Backbone
from fieldmark.options import field_names
from fieldmark.parts.balance import class_weights
from fieldmark.progress import logger
from fieldmark.runs.config_file import config_text
from fieldmark.runs.folder import PLAN, RunFolder
from fieldmark.training.assembly import Workshop
from fieldmark.training.auto.heads import brier
from fieldmark.training.auto.ladder import PLANNED, Rung, read_step
from fieldmark.training.auto.plan import Job, Plan, final_epochs, make_plan
from fieldmark.training.auto.speed import Speed, measure, solve_seconds
from fieldmark.training.auto.steps import Step, Steps
from fieldmark.training.backbone import choose_backbone
from fieldmark.training.photos import is_balanced
from fieldmark.training.request import Request, Resolved
from fieldmark.training.results import Finished, HeldOut, ship

_AIM = 0.96  # of the budget: the rest is for start-up and a machine that slows down
_FEW = 200  # held-out photos


class Climb:
    def __init__(
        self,
        request: Request,
        resolved: Resolved,
        splits: Splits,
        workshop: Workshop,
        folder: RunFolder,
        started: float,
    ) -> None:
        self.request = request
        self.settings = settings = resolved.settings
        self.options: AutoOptions = resolved.options  # the plan is written into it as it is made
        if settings.rate and not any(key.endswith("use_validation") for key in request.given):
            self.options = replace(
                self.options, use_validation=False
            )  # or it would exceed the rate
        self.splits = splits
        self.runtime = workshop.runtime
        self.folder = folder
        self.deadline = started + _AIM * self.options.seconds
        self.plan: Plan | None = None  # only while the clock has a say
        self.balanced = is_balanced(settings, splits)
        self.steps = Steps(
            workshop, splits, settings.seed, self.balanced, self.options.use_validation
        )
        for step in self.options.steps:
            if self._request(read_step(step)).resolve().method is Auto:
                raise FieldmarkError("A step of auto cannot be auto. Name another method.")
        if "blocks" in request.given and settings.blocks == "all" and not self.options.steps:
            raise FieldmarkError("auto tunes top blocks. Give blocks a number, or name a --method.")

    def config(self) -> str:
        """What the steps decide stands in them alone, so that another --budget can plan anew."""
        open_keys = set(PLANNED) - self.request.given.keys()
        settings = {k: v for k, v in asdict(self.settings).items() if k not in open_keys}
        return config_text(settings, asdict(self.options))

    def run(self) -> Finished:
        if not self.options.steps:
            self.options, self.plan = self.runtime.on_main(self._plan)
        self._record()
        kept: Step | None = None
        history: list[dict[str, Any]] = []
        number = 0
        while number < len(self.options.steps):  # the first step may change the others
            text, number, started = self.options.steps[number], number + 1, time.perf_counter()
            logger.info(f"Step {number}: {text}")
            step = self._take(text, f"step-{number}")
            history += step.finished.history
            kept = self._better(kept, step, number)
            if number == 1 and self.plan:
                self._revise(self.plan, step, time.perf_counter() - started)
        assert kept is not None
        finished = kept.finished
        if self.steps.can_continue(kept) and (epochs := self._final_epochs(finished)):
            logger.info("Last step: tuning on, with the validation photos too.")
            finished, more = self.steps.continued(kept, epochs)
            history += more
        return replace(finished, history=history)

    def _take(self, text: str, stage: str) -> Step:
        request = self._request(read_step(text))
        load = partial(self._load, request)
        if request.resolve().method is Probe:
            return self.steps.frozen(*load())
        return self.steps.tuned(load, stage)

    def _load(self, request: Request) -> tuple[Backbone, Resolved]:
        seed_torch(self.settings.seed)
        with progress.quiet_logging():
            return choose_backbone(request)

    def _request(self, step: dict[str, Any]) -> Request:
        ours = {
            prefix + name
            for name in field_names(AutoOptions)
            for prefix in ("", "options.", "auto.")
        }
        given = {key: value for key, value in self.request.given.items() if key not in ours}
        given = {**Auto.overrides(self.options), **given, "method": "probe", **step}
        # The photos are decoded already, and a second time could cost more than the step.
        size = replace(self.request, given=given).resolve().settings.size
        side = max(size or 0, self.settings.decode_side or 0)
        return replace(self.request, given={"decode_side": side, **given})

    def _plan(self) -> tuple[AutoOptions, Plan | None]:
        if (self.folder.path / PLAN).exists():
            logger.info("Resuming the earlier plan, without the clock.")
            stored = self.folder.read(PLAN)
            steps, epochs = tuple(stored["steps"]), stored.get("final_epochs")
            return replace(self.options, steps=steps, final_epochs=epochs), None

        @lru_cache(maxsize=1)
        def backbone(name: str, size: int) -> Backbone:
            return self._load(self._request({"backbone": name, "size": size}))[0]

        @cache
        def speed(name: str, size: int, blocks: int) -> Speed:
            batch = self.settings.batch_size // self.settings.accumulate
            return measure(backbone(name, size), blocks, batch, self.runtime)

        def speed_of(rung: Rung) -> Speed | None:
            try:
                return speed(*rung.prefix)
            except FieldmarkError as error:  # weights that cannot be fetched, or a fixed size
                logger.warning(
                    f"Note: the plan does without {rung.backbone} at {rung.size} px: {error}"
                )
                return None

        values, given = asdict(self.settings), self.request.given
        first, splits = backbone(values["backbone"], values["size"]), self.splits
        job = Job(
            backbone=values["backbone"],
            size=values["size"],
            pinned={key: values[key] for key in ("backbone", *PLANNED) if key in given},
            train=len(self.splits.train),
            val=len(self.splits.val),
            folds=len(self.steps.tuning_folds),
            use_validation=self.options.use_validation,
            has_map=first.has_map,
            cache_bytes=self.steps.workshop.features.capacity,
            solve_seconds=solve_seconds(len(splits.train), first.dim, len(splits.classes)),
        )
        plan = make_plan(job, speed_of, self._left)
        logger.info(plan.describe(self.options.budget, self._left()))
        return replace(self.options, steps=plan.steps()), plan

    def _left(self) -> float:
        return self.deadline - time.perf_counter()

    def _revise(self, plan: Plan, probe: Step, seconds: float) -> None:
        held = probe.finished.held_out
        self.plan = self.runtime.on_main(lambda: plan.revised(seconds, self._left()))
        steps = self.plan.steps()
        if len(self.options.steps) > 1 and held and held.top1() == 1:
            logger.info("No held-out photo is wrong, so tuning has nothing to gain.")
            steps = steps[:1]
        elif len(steps) == 1 < len(self.options.steps):
            logger.info("The probe took longer than planned, which leaves no time for tuning.")
        self._record(steps=steps)

    def _final_epochs(self, kept: Finished) -> int:
        """With the clock, as many as are left at the tuning's true pace."""
        if self.options.final_epochs is not None:
            return self.options.final_epochs
        epochs = final_epochs(kept.resolved.settings.epochs)
        if plan := self.plan:
            paces = [row["seconds"] for row in kept.history if "seconds" in row][-3:]
            pace = sum(paces) / len(paces)
            epochs = self.runtime.on_main(lambda: plan.final_epochs_within(self._left(), pace))
        self._record(final_epochs=epochs)
        return epochs

    def _record(self, **decided: Any) -> None:
        self.options = options = replace(self.options, **decided)

        def write() -> None:
            self.folder.write(PLAN, {"steps": options.steps, "final_epochs": options.final_epochs})
            self.folder.write_config(self.config())

        self.runtime.on_main(write)

    def _better(self, kept: Step | None, new: Step, number: int) -> Step:
        """The model on disk is always the best so far."""
        held, earlier = new.finished.held_out, kept and kept.finished.held_out
        is_better, score = True, ""
        if held:
            score = f"top-1 {held.top1():.1%} on {len(held.labels):,} held-out photos, "
        if held and earlier:
            is_better, gain = self.runtime.on_main(lambda: compare(held, earlier, self.balanced))
            score = f"{score.rstrip(', ')} ({100 * gain:+.1f} points on the same photos), "

        def save() -> None:
            if kept or not self.folder.has_model():  # a resumed run may have a later step's there
                ship(self.folder, new.finished, self.splits)

        if is_better:
            self.runtime.on_main(save)
        logger.info(f"Step {number}: {score}{'saved' if is_better else 'no clear gain, not kept'}.")
        return kept if kept and not is_better else new


def compare(new: HeldOut, old: HeldOut, balanced: bool) -> tuple[bool, float]:
    """Whether `new` is better, and its gain in top-1, on the photos that both start with.

    The measure is the error rate plus the Brier score. On few photos, a gain must exceed its
    standard error.
    """
    count = min(len(new.labels), len(old.labels))
    new, old = (HeldOut(*(part[:count] for part in each)) for each in (new, old))
    gains = _losses(old, balanced) - _losses(new, balanced)
    margin = gains.std(correction=0) / count**0.5 if count < _FEW else 0
    return bool(gains.mean() > margin), new.top1() - old.top1()


def _losses(held: HeldOut, balanced: bool) -> Tensor:
    weights = class_weights(held.labels) * len(held.labels) if balanced else 1
    return brier(held, balanced) + weights * (held.logits.argmax(1) != held.labels)
