"""`fit_stage`: one method on one or more folds, from a backbone to a scored net."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from fieldmark import progress
from fieldmark.algorithms.probe import Probe
from fieldmark.config.run_config import RunConfig
from fieldmark.data.dataset import Sample, Splits
from fieldmark.engine.loader import Loader
from fieldmark.engine.loop import LoopState
from fieldmark.evaluation.held_out import HeldOut
from fieldmark.evaluation.ood import class_means
from fieldmark.heads.base import FoldFeatures, HeadSolver, LabelledFeatures, LearntHead
from fieldmark.heads.selection import cross_validate, select_frozen_head, select_tuned_head
from fieldmark.models.backbone import Backbone
from fieldmark.models.net import Net
from fieldmark.progress import logger
from fieldmark.training.context import RunContext, load_run_backbone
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


@dataclass(frozen=True, kw_only=True)
class FitResult:
    """What a stage made."""

    config: RunConfig
    net: Net
    prototypes: torch.Tensor  # (C, D), the class means of the head's input
    solver: HeadSolver  # what made the net's head
    fold: FoldFeatures  # the first fold's features
    held_out: HeldOut | None  # every fold's, starting with the first fold's
    history: list[dict[str, Any]]
    kept_epoch: int


def uses_solved_head(config: RunConfig) -> bool:
    """Whether it is a probe with one of `fieldmark.heads`, which needs no training loop."""
    return config.method is Probe and config.options.uses_solved_head


def fit_stage(context: RunContext, stage: Stage) -> FitResult:
    """Fit the stage on each of its folds, and choose its head on their held-out photos."""
    config, on_main = stage.config, context.runtime.on_main
    for callback in progress.callbacks.get():
        callback.on_stage_start(stage.name, config.method_name)
    backbone = stage.backbone or load_run_backbone(config)
    if uses_solved_head(config):
        # A ViT's head may read the mean of the patches beside the class token.
        by_width = {each.dim: each for each in (backbone, backbone.with_patches()) if each}
        folds = _encode_folds(context, stage, by_width[max(by_width)])
        name = config.options.probe_solver
        solver, width, held_out = on_main(lambda: select_frozen_head(name, folds, list(by_width)))
        backbone, neck, state = by_width[width], None, LoopState()
    else:
        trainer, state, folds = _train_folds(context, stage, backbone)
        neck = trainer.net.neck
        if stage.solve_head:
            solver, width, held_out = on_main(lambda: select_tuned_head(folds))
        else:
            solver, width, held_out = cross_validate(LearntHead(), folds)
    if uses_solved_head(config) or stage.solve_head:
        logger.info(f"Head: {solver}, on {width:,} features.")
    fold = folds[0].narrowed(width)
    final = fold.joined() if stage.refit else fold
    layer = fold.learnt if fold.learnt and not stage.solve_head else solver.to_linear(final)
    return FitResult(
        config=config,
        net=Net(backbone, layer, neck),
        prototypes=class_means(*final.train, fold.classes),
        solver=solver,
        fold=fold,
        held_out=held_out,
        history=state.history,
        kept_epoch=state.kept_epoch,
    )


def _encode_folds(context: RunContext, stage: Stage, backbone: Backbone) -> list[FoldFeatures]:
    """The frozen features are encoded once, and shared by all folds."""
    config, splits, runtime = stage.config, stage.folds[0], context.runtime
    context.claim()
    logger.info(
        f"Solving for a head on the frozen {config.model.backbone} at "
        f"{config.preprocessing.size} px, on {runtime}."
    )
    encoder = context.encoder(config, backbone)
    parts = context.split_backbone(config, backbone) if config.model.blocks else None
    if parts and parts[0].stores:  # the same pass then stores what a later fine-tuning reads
        encoder = replace(encoder, prefix_and_top=parts)
    samples = splits.train + splits.val
    features = runtime.sharded(encoder.encode, context.paths(samples)).cpu()
    row_of = {sample: row for row, sample in enumerate(samples)}
    number_of = {name: number for number, name in enumerate(splits.classes)}

    def take(chosen: Sequence[Sample]) -> LabelledFeatures:
        labels = torch.tensor([number_of[sample.label] for sample in chosen])
        return LabelledFeatures(features[[row_of[sample] for sample in chosen]], labels)

    shared: dict[str, Any] = {
        "classes": len(number_of),
        "balanced": should_balance(config.data, splits),
    }
    return [
        FoldFeatures(train=take(fold.train), val=take(fold.val) if fold.val else None, **shared)
        for fold in stage.folds
    ]


def _train_folds(
    context: RunContext, stage: Stage, backbone: Backbone
) -> tuple[Trainer, LoopState, list[FoldFeatures]]:
    """The first fold's trainer and state, and every fold's features after its own training."""
    first = Trainer(context, stage.config, stage.folds[0], backbone, stage.head)
    context.claim()
    first.log_setup()
    state = first.fit(stage.name)
    folds = [_tuned_features(first)]
    for number, splits in enumerate(stage.folds[1:], start=2):
        trainer = Trainer(context, stage.config, splits, load_run_backbone(stage.config))
        trainer.fit(f"{stage.name}-fold-{number}")
        folds.append(_tuned_features(trainer))
    return first, state, folds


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
    )
