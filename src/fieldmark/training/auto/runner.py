"""The strategy of `auto`: run the stages of a plan, and keep the best on held-out photos."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fieldmark import progress
from fieldmark.algorithms.probe import Probe
from fieldmark.config.auto import AutoOptions
from fieldmark.config.run_config import RunConfig
from fieldmark.data.dataset import Splits
from fieldmark.data.splits import keep_first, priority_order
from fieldmark.errors import DivergenceError, FieldmarkError
from fieldmark.heads.selection import BEST
from fieldmark.models.devices import is_out_of_memory
from fieldmark.progress import logger
from fieldmark.runs.folder import MODEL, PLAN
from fieldmark.runs.plan import Plan, StageRecord
from fieldmark.training.auto.budget import BudgetScheduler
from fieldmark.training.auto.clock import Clock, OutOfTimeError
from fieldmark.training.auto.cost_model import default_final_epochs
from fieldmark.training.auto.final import continue_tuning
from fieldmark.training.auto.first_stage import choose_backbone, prepare_probe
from fieldmark.training.auto.members import Members
from fieldmark.training.auto.parallel import report_epochs, train_in_parallel
from fieldmark.training.auto.selection import compare_stages, is_flawless, stage_folds
from fieldmark.training.context import RunContext, load_run_backbone, warn_of_licence
from fieldmark.training.frozen import FrozenFeatures
from fieldmark.training.photos import should_balance
from fieldmark.training.results import save_model
from fieldmark.training.stage import FitResult, Stage, fit_stage, uses_solved_head


class Budgeted:
    """A race, a solved head, then the fine-tuning that the budget allows; or those of `steps`."""

    def __init__(
        self,
        context: RunContext,
        config: RunConfig,
        splits: Splits,
        clock: Clock,
        backbones: Sequence[str],
    ) -> None:
        self.context, self.config, self.clock, self.backbones = context, config, clock, backbones
        self.on_main = context.runtime.on_main
        self.options: AutoOptions = config.options
        self.splits = self._all_splits = splits
        self.scheduler: BudgetScheduler | None = None  # None for a plan that is fixed
        self.features: FrozenFeatures | None = None  # the first stage's, once they are encoded
        self._is_parallel: bool | None = None  # None before the first fine-tuning
        self.plan = Plan.from_steps(self.options.steps, self.options.final_epochs)
        self.plan.max_photos, self.plan.use_names = self.options.max_photos, self.options.use_names
        self.plan.use_mirrors = bool(self.options.use_mirrors) and config.transform.flip
        self.plan.members = list(self.options.members) if self.options.ensemble else []
        # Bad input is refused now, before the folder is claimed.
        for each in [self._stage_config(record) for record in self.plan.stages] or [config]:
            context.micro_batches(each)
            if each.method and (each.method.needs or each.backbone != config.backbone):
                load_run_backbone(each)
            if each.method and context.names.are_needed and not uses_solved_head(each):
                raise FieldmarkError(
                    f"The step {each.method_name} cannot learn a class that has no photos. "
                    "Keep only the probe in `steps`, or add photos."
                )
        if context.names.are_needed and self.plan.members:
            raise FieldmarkError("An ensemble needs photos of every class. Drop `members`.")
        if context.names.are_needed and not self.options.use_names:
            raise FieldmarkError("A class without photos needs its name. Drop use_names=false.")
        user_set_blocks = "blocks" in config.explicit or config.model.adapter == "all"
        if user_set_blocks and config.model.blocks == "all" and not self.plan.stages:
            raise FieldmarkError("auto tunes top blocks. Give blocks a number, or name a --method.")

    @property
    def refits(self) -> bool:
        """Whether the model is to learn from the validation photos in the end."""
        return self.options.use_validation and bool(self.splits.val)

    def run(self) -> FitResult:
        self._start()
        members = Members(self.context, self.config, self.splits, self.clock, self.plan)
        best: FitResult | None = None
        history: list[dict[str, Any]] = []
        out_of_fold = None  # the widest: a fine-tuning may score only the validation photos
        # The first stage may add the others, and a loop over a list sees what is appended to it.
        for number, record in enumerate(self.plan.stages, start=1):
            if record.timed_out:
                continue
            logger.info(f"Stage {number}: {record.describe()}")
            is_last_hope = best is None and record is self.plan.stages[-1]
            fit = partial(self._fit, record)
            if result := fit() if is_last_hope else self._attempt(fit, record, best is not None):
                history += result.history
                scored = filter(None, (result.out_of_fold, out_of_fold))
                out_of_fold = max(scored, key=lambda each: len(each.samples), default=None)
                if self._is_better(result, best, record, number):
                    is_new = self.plan.is_open and is_last_hope
                    # A resumed run may have a later stage's model on disk, which is no worse.
                    self._save_model(result, replace_existing=bool(best) or is_new)
                    best, self.plan.selected = result, record.name
            if best and self.plan.is_open and record is self.plan.stages[-1]:
                self._plan_tuning(best, members)
            self._save_plan()
        assert best is not None
        if epochs := self._final_epochs(best):
            logger.info("Final stage: more fine-tuning, with the validation photos too.")
            tune = partial(continue_tuning, self.context, self.splits, best, epochs)
            if final := self._attempt(tune, None, has_model=True):
                best, history = final, history + final.history
            else:
                self.plan.final_epochs = 0
                self._save_plan()
        return replace(self._with_members(best, members), history=history, out_of_fold=out_of_fold)

    def _start(self) -> None:
        """Claim the folder, and settle on the given plan, the stored one or a new one."""
        context, given = self.context, self.plan
        if given.stages:
            load_run_backbone(self.config)  # a failure comes before the folder is claimed
        if self.on_main(context.folder.has_own_plan):
            context.claim()
            stored = self.on_main(lambda: Plan.from_json(context.folder.read(PLAN)))
            # The run's own config.toml gives its steps, but not the race or the stages' names.
            if given.steps in ((), stored.steps):
                self.plan = stored
                logger.info("Resuming the earlier plan.")
                if context.folder.has_more_time and not given.steps:
                    self._extend_plan()
        self._limit_photos()
        if self.splits != self._all_splits:
            logger.warning(f"Note: max_photos keeps it to {self.plan.max_photos:,} of the photos.")
        if not self.plan.stages and not self.plan.backbone and len(self.backbones) > 1:
            self.scheduler = choose_backbone(
                context, self.config, self.splits, self.clock, self.backbones, self.plan
            )
        elif self.options.backbones or self.backbones[0] != self.config.model.backbone:
            self.plan.backbone = self.plan.backbone or self.backbones[0]
        if self.plan.backbone:
            self._adopt(self.plan.backbone)
        if self.plan.is_open or not self.plan.stages:
            self.plan.is_open = True
            self.scheduler = self.scheduler or BudgetScheduler(
                context, self.config, self.splits, self.clock
            )
        context.claim()
        if self.plan.backbone:
            self.on_main(lambda: context.folder.record_winner(self.config.identity))
        if self.scheduler and not self.plan.stages:
            self._save_plan()  # a run that is stopped in the long encoding need not race again
            count = len(self.splits.train) + len(self.splits.val)
            order = priority_order(self._all_splits, self.config.general.seed)[:count]
            self.plan, self.features = prepare_probe(self.scheduler, self.plan, order)
            self._limit_photos()
        self._save_plan()

    def _extend_plan(self) -> None:
        """With a larger budget, the stages that were begun run to their end and more may follow."""
        if self.on_main(lambda: self.context.folder.checkpoints.has("final")):
            return  # that fine-tuning goes on from the stage that was selected
        self.plan.is_open, self.plan.final_epochs = True, self.options.final_epochs
        for record in self.plan.stages:
            record.timed_out = False
            record.settings.pop("stop_after", None)

    def _adopt(self, backbone: str) -> None:
        before, self.config = self.config, self.config.updated(backbone=backbone)
        if before.backbone != self.config.backbone:
            warn_of_licence(self.config)

    def _limit_photos(self) -> None:
        if self.plan.max_photos:
            self.splits = keep_first(
                self._all_splits, self.plan.max_photos, self.config.general.seed
            )

    def _stage_config(self, record: StageRecord) -> RunConfig:
        config = self.config.for_stage(record.method, record.settings)
        if config.method is Probe and "probe_solver" not in config.explicit:
            return config.updated(probe_solver=BEST, probe_l2=None)
        return config

    def _stage(self, record: StageRecord) -> Stage:
        config = self._stage_config(record)
        return Stage(
            name=record.name,
            config=config,
            folds=stage_folds(self.config, self.splits, is_frozen=uses_solved_head(config)),
            solve_head=True,
            refit=self.refits,
            use_names=self.plan.use_names,
            use_mirrors=self.plan.use_mirrors,
            has_time=self.scheduler.has_time_for_epoch if self.scheduler else None,
        )

    def _fit(self, record: StageRecord) -> FitResult:
        stage, started = self._stage(record), time.perf_counter()
        is_tuned = not uses_solved_head(stage.config)
        if is_tuned and self._is_parallel is None:
            planned = (self._stage(each) for each in self.plan.stages if not each.timed_out)
            tuned = [each for each in planned if not uses_solved_head(each.config)]
            self._is_parallel = train_in_parallel(self.context, tuned)
        stage, self.features = replace(stage, features=self.features), None
        result = fit_stage(self.context, stage)
        if is_tuned and self._is_parallel:
            self.on_main(lambda: report_epochs(result.history))
        record.seconds, record.dropped = record.seconds or time.perf_counter() - started, None
        if stop_after := result.config.optim.stop_after:
            record.settings["stop_after"] = stop_after
        return result

    def _attempt(
        self, fit: Callable[[], FitResult | None], record: StageRecord | None, has_model: bool
    ) -> FitResult | None:
        """The stage's result, or None if it fails or outlasts the budget."""
        # A process cannot leave a stage alone, since the others would wait for it for ever.
        is_alone = self.context.runtime.ranks == 1
        watch = [self.clock] if is_alone and has_model and self.scheduler else []
        timed_out = False
        try:
            with progress.using(progress.callbacks, [*progress.callbacks.get(), *watch]):
                return fit()
        except DivergenceError as error:
            reason = f"{str(error).partition('. ')[0]}."  # its advice is for a run that ends there
        except (FieldmarkError, torch.linalg.LinAlgError) as error:
            if not is_alone:
                raise
            reason, timed_out = str(error), isinstance(error, OutOfTimeError)
        except RuntimeError as error:
            if not (is_alone and is_out_of_memory(error)):
                raise
            reason = "The device ran out of memory. A higher --accumulate needs less."
        logger.warning(f"Note: the stage is dropped, and the run goes on without it. {reason}")
        if record:
            record.dropped, record.timed_out = reason, timed_out
        return None

    def _is_better(
        self, result: FitResult, best: FitResult | None, record: StageRecord, number: int
    ) -> bool:
        """Also records and logs the stage's scores."""
        held, balanced = result.held_out, should_balance(self.config.data, self.splits)
        is_better, words = True, []
        if held:
            brier = held.brier(balanced).mean().item()
            record.scores = {"top1": held.top1(), "brier": brier, "count": len(held.labels)}
            words.append(f"{held.top1():.1%} right of {len(held.labels):,} held-out photos")
            if unscored := result.calibration.unscored_classes:
                classes = len(self.splits.classes)
                words[0] += f" of {classes - unscored:,} of the {classes:,} classes"
        if held and (earlier := best and best.held_out):
            is_better, gain = self.on_main(lambda: compare_stages(held, earlier, balanced))
            words[0] += f" ({100 * gain:+.1f} points on the same photos)"
        words.append("saved" if is_better else "no gain, not kept")
        logger.info(f"Stage {number}: {', '.join(words)}.")
        return is_better

    def _save_model(self, result: FitResult, replace_existing: bool) -> None:
        folder = self.context.folder
        if self.on_main(lambda: replace_existing or not folder.has(MODEL)):
            self.on_main(lambda: save_model(folder, result, self.splits.classes))

    def _with_members(self, best: FitResult, members: Members) -> FitResult:
        """Fit the members that there is time for, and average those that help with `best`."""
        plan, results, self.clock.reserved = self.plan, [best], 0
        plan.members = [name for name in plan.members if name != best.config.model.backbone]
        plan.weights, fitted, has_clock = {}, [], not self.options.steps
        if plan.members and best.calibration.tuned_further:
            self._save_model(best, replace_existing=True)

        def fit(name: str) -> FitResult | None:
            if has_clock and not self.on_main(lambda: members.has_time(name, best)):
                logger.info(f"No time is left to add {name}.")
                return None
            return fit_stage(self.context, members.stage(name, best))

        for name in plan.members if best.held_out else ():
            if result := self._attempt(partial(fit, name), None, has_model=True):
                results.append(result)
                fitted.append(name)
        ensemble = members.average(results) if fitted else best
        if has_clock:  # so that the config repeats this very run
            plan.members = fitted
        self._save_plan()
        return ensemble

    def _plan_tuning(self, best: FitResult, members: Members) -> None:
        scheduler = self.scheduler
        assert scheduler is not None
        if not is_flawless(best):
            self.plan.members = self.on_main(lambda: members.reserve_time(best))
        elif not self.options.members:
            self.plan.members = []
        planned = self.on_main(lambda: scheduler.plan_tuning(self.plan, best))
        known = len(self.plan.stages)
        self.plan.stages[known:], self.plan.is_open = planned.stages[known:], False
        self._is_parallel = None

    def _save_plan(self) -> None:
        """The config gets what was decided too, so that it repeats the run without the clock."""
        plan, folder = self.plan, self.context.folder
        options = replace(
            self.options,
            steps=() if plan.is_open else plan.steps,
            final_epochs=plan.final_epochs,
            max_photos=plan.max_photos,
            use_names=plan.use_names,
            use_mirrors=plan.use_mirrors or (None if self.options.use_mirrors is None else False),
            members=self.options.members if plan.is_open else tuple(plan.members),
        )
        self.on_main(lambda: folder.write(PLAN, plan.to_json()))
        self.on_main(lambda: folder.write_config(self.config.to_toml(options)))

    def _final_epochs(self, best: FitResult) -> int:
        method, scheduler = best.config.method, self.scheduler
        if not (self.refits and method and method.warm_start):
            return 0
        if self.plan.final_epochs is None:
            if scheduler:
                self.plan.final_epochs = self.on_main(lambda: scheduler.final_epochs(best))
            elif self.options.steps or len(stage_folds(self.config, self.splits, False)) > 1:
                self.plan.final_epochs = default_final_epochs(best.config.optim.epochs)
            else:  # a resumed plan, which ends as the clock's would
                self.plan.final_epochs = 0
            self._save_plan()
        return self.plan.final_epochs
