"""`fit_stage`: one method on one or more folds, from a backbone to a scored net."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from fieldmark import progress
from fieldmark.algorithms.probe import Probe
from fieldmark.config.run_config import RunConfig
from fieldmark.data.dataset import CHOSEN, RANDOM, Sample, Splits
from fieldmark.data.taxonomy import Taxonomy
from fieldmark.engine.loader import Loader
from fieldmark.engine.loop import LoopState
from fieldmark.evaluation.calibration import MIN_RANDOM, Calibration, calibrate
from fieldmark.evaluation.held_out import HeldOut
from fieldmark.heads.base import FoldFeatures, HeadSolver, LabelledFeatures, LearntHead
from fieldmark.heads.selection import (
    cross_validate,
    do_mirrors_harm,
    select_frozen_head,
    select_tuned_head,
)
from fieldmark.models.backbone import Backbone
from fieldmark.models.net import Net
from fieldmark.progress import logger
from fieldmark.training.context import RunContext, load_run_backbone
from fieldmark.training.frozen import FrozenFeatures
from fieldmark.training.photos import should_balance
from fieldmark.training.trainer import Trainer


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One method with its settings and its photos."""

    name: str  # of its checkpoint, and of its rows in the history
    config: RunConfig
    folds: Sequence[Splits]  # the net is the first one's; the others add held-out photos
    solve_head: bool = False  # after fine-tuning, let solved heads compete with the learnt one
    refit: bool = False  # solve the chosen head again, with the validation photos
    backbone: Backbone | None = None  # for the first fold, in place of newly loaded weights
    head: nn.Linear | None = None  # a trained head; training then continues from it
    features: FrozenFeatures | None = None  # for a solved head, if some are encoded already
    use_names: bool = False  # as a prior of a head that is solved on frozen features
    use_mirrors: bool = False  # such a head also learns from the mirror images, unless they harm
    # Whether the first fold may run another epoch, given its history. The others follow it.
    has_time: Callable[[list[dict[str, Any]]], bool] | None = None

    def fold_name(self, index: int) -> str:
        return f"{self.name}-fold-{index + 1}" if index else self.name


class OutOfFold(NamedTuple):
    """Training and validation photos, each scored by a model that was not fitted on it."""

    samples: Sequence[Sample]
    logits: torch.Tensor  # (N, C), calibrated


@dataclass(frozen=True, kw_only=True)
class FitResult:
    """What a stage made. A head from names alone has nothing but its net."""

    config: RunConfig  # with `stop_after`, if the time ran out
    net: Net
    prototypes: torch.Tensor | None = None  # (C, D), the class means of the head's input
    solver: HeadSolver | None = None  # what made the net's head
    folds: Sequence[FoldFeatures] = ()  # the head's input; the net is the first fold's
    held_out: HeldOut | None = None  # every fold's, starting with the first fold's
    history: list[dict[str, Any]] = field(default_factory=list)
    kept_epoch: int = 0
    calibration: Calibration = field(default_factory=Calibration)
    out_of_fold: OutOfFold | None = None
    taxonomy: Taxonomy | None = None
    on_boxes: bool = False  # some training photos have boxes


def uses_solved_head(config: RunConfig) -> bool:
    """Whether it is a probe with one of `fieldmark.heads`, which needs no training loop."""
    return config.method is Probe and config.options.uses_solved_head


def fit_stage(context: RunContext, stage: Stage) -> FitResult:
    """Fit the stage on each of its folds, and choose its head on their held-out photos."""
    config, on_main = stage.config, context.runtime.on_main
    for callback in progress.callbacks.get():
        callback.on_stage_start(stage.name, config.method_name)
    if uses_solved_head(config):
        features = stage.features or FrozenFeatures(context, config, load_run_backbone(config))
        folds = _frozen_folds(context, stage, features)
        name, by_width = config.options.probe_solver, features.by_width
        solver, width, held_out = on_main(lambda: select_frozen_head(name, folds, list(by_width)))
        backbone, neck, state = by_width[width], None, LoopState()
    else:
        backbone = stage.backbone or load_run_backbone(config)
        config, trainer, state, folds = _train_folds(context, stage, backbone)
        neck = trainer.net.neck
        if stage.solve_head:
            solver, width, held_out = on_main(lambda: select_tuned_head(folds))
        else:
            solver, width, held_out = cross_validate(LearntHead(), folds)
    folds = [each.narrowed(width) for each in folds]
    fold = folds[0]
    final = fold.joined() if stage.refit else fold
    if uses_solved_head(config) or stage.solve_head:
        logger.info(f"Head: {solver}, on {width:,} features.{_describe_names(final)}")
    layer = fold.learnt if fold.learnt and not stage.solve_head else solver.to_linear(final)
    held = [sample for each in stage.folds for sample in each.val]
    sampling = [sample.sampling for sample in held]
    calibration = calibrate(*held_out, sampling) if held_out else Calibration()
    if sampling.count(RANDOM) >= MIN_RANDOM:
        samples = (*stage.folds[0].train, *held)
        calibration = replace(calibration, after_chosen=any(s.sampling == CHOSEN for s in samples))
    return FitResult(
        config=config,
        net=Net(backbone, layer, neck),
        prototypes=final.prototypes,
        solver=solver,
        folds=[replace(each, mirrors=None) for each in folds],  # and without cached covariances
        held_out=held_out,
        history=state.history,
        kept_epoch=state.kept_epoch,
        calibration=calibration,
        taxonomy=context.taxonomy,
        on_boxes=any(sample.box for sample in stage.folds[0].train),
        out_of_fold=OutOfFold(held, held_out.logits / calibration.temperature)
        if held_out
        else None,
    )


def _frozen_folds(
    context: RunContext, stage: Stage, features: FrozenFeatures
) -> list[FoldFeatures]:
    config, splits, names = stage.config, stage.folds[0], None
    if stage.use_names:
        architecture = features.backbone.spec.architecture
        names = context.runtime.on_main(lambda: context.names.weights(architecture, splits.classes))
    context.claim()
    logger.info(
        f"Solving for a head on the frozen {config.model.backbone} at "
        f"{config.preprocessing.size} px, on {context.runtime}."
    )
    balanced = should_balance(config.data, splits)
    folds = features.folds(stage.folds, balanced, names, stage.use_mirrors)
    if stage.use_mirrors and context.runtime.on_main(lambda: do_mirrors_harm(folds)):
        logger.info("The photos' mirror images do harm here, and go unused.")
        return [replace(fold, mirrors=None) for fold in folds]
    if stage.use_mirrors:
        logger.info("It learns from mirror images too; --set flip=false if left and right matter.")
    return folds


def _describe_names(fold: FoldFeatures) -> str:
    if fold.names is None:
        return ""
    if fold.name_scale:
        return " The photos bear out the class names, which serve as a prior."
    if fold.has_photos.all():
        return " The class names tell too little here, and go unused."
    return " The photos do not bear out the class names, so classes without photos may do badly."


def _train_folds(
    context: RunContext, stage: Stage, backbone: Backbone
) -> tuple[RunConfig, Trainer, LoopState, list[FoldFeatures]]:
    """The config as it ran, the first fold's trainer and state, and every fold's tuned features."""
    config = stage.config
    first = Trainer(context, config, stage.folds[0], backbone, stage.head)
    context.claim()
    first.log_setup()
    state = first.fit(stage.name, stage.has_time)
    if stage.has_time and state.epochs < min(
        first.method.epochs, config.optim.stop_after or math.inf
    ):
        logger.info(f"The time is running out, so the fine-tuning ends after epoch {state.epochs}.")
        config = config.updated(stop_after=state.epochs)
    folds = [_tuned_features(first)]
    for index, splits in enumerate(stage.folds[1:], start=1):
        trainer = Trainer(context, config, splits, load_run_backbone(config))
        trainer.fit(stage.fold_name(index))
        folds.append(_tuned_features(trainer))
    return config, first, state, folds


def _tuned_features(trainer: Trainer) -> FoldFeatures:
    net, task, loop = trainer.method.net, trainer.method.task, trainer.loop

    def encode(loader: Loader) -> LabelledFeatures:
        return LabelledFeatures(loader.encode(net.features).cpu(), loader.labels.cpu())

    return FoldFeatures(
        train=encode(loop.train),
        val=encode(loop.val) if len(loop.val) else None,
        classes=task.classes,
        balanced=task.balanced,
        learnt=net.head,
        device=trainer.context.runtime.device,
    )
