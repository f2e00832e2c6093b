"""The strategy of `auto`: run the stages of a plan, and keep the best on held-out photos."""

import time
from dataclasses import replace

import torch

from fieldmark.algorithms.probe import Probe
from fieldmark.config.auto import AutoOptions
from fieldmark.config.run_config import RunConfig
from fieldmark.data.dataset import Splits
from fieldmark.data.folds import cross_validation_splits, first_folds
from fieldmark.errors import FieldmarkError
from fieldmark.evaluation.calibration import calibrate
from fieldmark.evaluation.ood import class_means
from fieldmark.features.encoder import Encoder
from fieldmark.heads.base import LabelledFeatures
from fieldmark.heads.selection import BEST, cross_validate
from fieldmark.models.net import Net
from fieldmark.progress import logger
from fieldmark.runs.folder import MODEL, PLAN
from fieldmark.runs.plan import Plan, StageRecord
from fieldmark.training.auto.budget import BudgetScheduler
from fieldmark.training.auto.cost_model import CostModel, default_final_epochs, solve_seconds
from fieldmark.training.auto.selection import calibration_holdout, compare_stages, logit_scale
from fieldmark.training.context import RunContext, load_run_backbone
from fieldmark.training.photos import should_balance
from fieldmark.training.results import save_model
from fieldmark.training.stage import FitResult, Stage, fit_stage, uses_solved_head

# Folds are added until this many photos are held out. Frozen features are shared by all folds;
# fine-tuning must be repeated for each.
_HELD_OUT_FROZEN, _HELD_OUT_TUNED = 2000, 100
_FINAL_LR_FACTOR = 0.5


class Budgeted:
    """A solved head, then as much fine-tuning as the budget allows; or the stages of `steps`."""

    def __init__(
        self, context: RunContext, config: RunConfig, splits: Splits, started: float
    ) -> None:
        self.context, self.config, self.splits, self.started = context, config, splits, started
        self.on_main = context.runtime.on_main
        self.options: AutoOptions = config.options
        self.refits = self.options.use_validation and bool(splits.val)
        seed = config.general.seed
        self.folds = cross_validation_splits(splits, seed) if self.refits else [splits]
        self.scheduler: BudgetScheduler | None = None  # None for a plan that is fixed
        self.plan = Plan.from_steps(self.options.steps, self.options.final_epochs)
        # Bad input is refused now, before the folder is claimed.
        for each in [self._stage(record).config for record in self.plan.stages] or [config]:
            context.micro_batches(each)
            if each.method and (each.method.needs or each.backbone != config.backbone):
                load_run_backbone(each)
        user_set_blocks = "blocks" in config.explicit or config.model.adapter == "all"
        if user_set_blocks and config.model.blocks == "all" and not self.plan.stages:
            raise FieldmarkError("auto tunes top blocks. Give blocks a number, or name a --method.")

    def run(self) -> FitResult:
        self._start()
        best: FitResult | None = None
        history, number = [], 0
        while number < len(self.plan.stages):  # the first stage may add the others
            record, number, started = self.plan.stages[number], number + 1, time.perf_counter()
            logger.info(f"Stage {number}: {record}")
            result = fit_stage(self.context, self._stage(record))
            record.seconds = record.seconds or time.perf_counter() - started
            history += result.history
            if self._is_better(result, best, record, number):
                # A resumed run may have a later stage's model on disk, which is no worse.
                self._save_model(result, replace_existing=best is not None)
                best, self.plan.selected = result, record.name
            if self.plan.is_open:
                self._plan_tuning(result)
            self._save_plan()
        assert best is not None
        if epochs := self._final_epochs(best):
            logger.info("Final stage: more fine-tuning, with the validation photos too.")
            best, more = self._continue_tuning(best, epochs)
            history += more
        return replace(best, history=history)

    def _start(self) -> None:
        """Claim the folder, and settle on the given plan, the stored one or a new one."""
        context, splits = self.context, self.splits
        backbone = load_run_backbone(self.config)
        context.claim()
        if not self.plan.stages and self.on_main(lambda: context.folder.has(PLAN)):
            self.plan = self.on_main(lambda: Plan.from_json(context.folder.read(PLAN)))
            logger.info("Resuming the earlier plan.")
        if self.plan.is_open or not self.plan.stages:
            cost = CostModel(
                train=len(splits.train),
                val=len(splits.val),
                folds=len(first_folds(self.folds, _HELD_OUT_TUNED)),
                use_validation=self.refits,
                cache_bytes=context.features.capacity,
                solve=solve_seconds(len(splits.train), backbone.dim, len(splits.classes)),
            )
            self.scheduler = BudgetScheduler(
                context, self.config, splits, backbone, cost, self.started
            )
            if not self.plan.stages:
                self.plan = self.on_main(self.scheduler.plan_probe)
                self.plan.final_epochs = self.options.final_epochs
        self._save_plan()

    def _stage(self, record: StageRecord) -> Stage:
        config = self.config.for_stage(record.method, record.settings)
        if config.method is Probe and "probe_solver" not in config.explicit:
            config = config.updated(probe_solver=BEST, probe_l2=None)
        held_out = _HELD_OUT_FROZEN if uses_solved_head(config) else _HELD_OUT_TUNED
        folds = first_folds(self.folds, held_out)
        return Stage(
            name=record.name, config=config, folds=folds, solve_head=True, refit=self.refits
        )

    def _is_better(
        self, result: FitResult, best: FitResult | None, record: StageRecord, number: int
    ) -> bool:
        """Also records and logs the stage's scores."""
        held, balanced = result.held_out, should_balance(self.config.data, self.splits)
        is_better, words = True, []
        if held:
            brier = held.brier(balanced).mean().item()
            record.scores = {"top1": held.top1(), "brier": brier, "count": len(held.labels)}
            words.append(f"top-1 {held.top1():.1%} on {len(held.labels):,} held-out photos")
        if held and (earlier := best and best.held_out):
            is_better, gain = self.on_main(lambda: compare_stages(held, earlier, balanced))
            words[0] += f" ({100 * gain:+.1f} points on the same photos)"
        words.append("saved" if is_better else "no clear gain, not kept")
        logger.info(f"Stage {number}: {', '.join(words)}.")
        return is_better

    def _save_model(self, result: FitResult, replace_existing: bool) -> None:
        folder = self.context.folder
        if self.on_main(lambda: replace_existing or not folder.has(MODEL)):
            self.on_main(lambda: save_model(folder, result, self.splits.classes))

    def _plan_tuning(self, probe: FitResult) -> None:
        scheduler = self.scheduler
        assert scheduler is not None
        self.plan = self.on_main(lambda: scheduler.plan_tuning(self.plan, probe))

    def _save_plan(self) -> None:
        """The config gets the steps too, so that it repeats the run without the clock."""
        plan, folder = self.plan, self.context.folder
        steps = () if plan.is_open else plan.steps
        options = replace(self.options, steps=steps, final_epochs=plan.final_epochs)
        self.on_main(lambda: folder.write(PLAN, plan.to_json()))
        self.on_main(lambda: folder.write_config(self.config.to_toml(options)))

    def _final_epochs(self, best: FitResult) -> int:
        method, scheduler = best.config.method, self.scheduler
        if not (self.refits and method and method.warm_start):
            return 0
        if self.plan.final_epochs is None:
            self.plan.final_epochs = default_final_epochs(best.config.optim.epochs)
            if scheduler:
                self.plan.final_epochs = self.on_main(lambda: scheduler.final_epochs(best))
            self._save_plan()
        return self.plan.final_epochs

    def _continue_tuning(
        self, best: FitResult, epochs: int
    ) -> tuple[FitResult, list[dict[str, object]]]:
        """Go on from the best stage's net, in place, on all photos but a calibration hold-out.

        The validation scores and the calibration stay those of the best stage.
        """
        splits, optim = self.splits, best.config.optim
        holdout = calibration_holdout(splits, self.config.general.seed)
        train = tuple(sample for sample in splits.train + splits.val if sample not in holdout)
        rates = {"lr": _FINAL_LR_FACTOR * optim.lr, "head_lr": _FINAL_LR_FACTOR * optim.head_lr}
        stage = Stage(
            name="final",
            config=best.config.updated(epochs=epochs, **rates),
            folds=[replace(splits, train=train, val=())],
            backbone=best.net.backbone,
            head=best.fold.learnt,
        )
        tuned = fit_stage(self.context, stage)
        fold, scale = tuned.fold, 1.0
        if holdout and best.held_out and best.fold.val:
            rows = torch.tensor([splits.val.index(sample) for sample in holdout])
            encoder = Encoder.for_net(
                tuned.net, best.config.preprocessing, self.context.runtime.device
            )
            features = encoder.encode(self.context.paths(holdout))
            fold = replace(fold, val=LabelledFeatures(features, best.fold.val.labels[rows]))
            after = cross_validate(best.solver, [fold]).held_out
            assert after is not None
            temperature = calibrate(*best.held_out).temperature
            scale = logit_scale(
                best.held_out.logits[rows] / temperature, after.logits / temperature
            )
        fold = fold.joined()
        net = Net(tuned.net.backbone, best.solver.to_linear(fold, scale), tuned.net.neck)
        return replace(
            best, net=net, prototypes=class_means(*fold.train, fold.classes)
        ), tuned.history
