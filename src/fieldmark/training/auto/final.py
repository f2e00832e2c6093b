"""The last fine-tuning of `auto`, which adds the validation photos."""

from copy import deepcopy
from dataclasses import replace

import torch

from fieldmark.data.dataset import Splits
from fieldmark.features.encoder import Encoder
from fieldmark.heads.base import LabelledFeatures
from fieldmark.heads.selection import cross_validate
from fieldmark.models.net import Net
from fieldmark.training.auto.selection import calibration_holdout, logit_scale
from fieldmark.training.context import RunContext
from fieldmark.training.stage import FitResult, Stage, fit_stage

_LR_FACTOR = 0.5


def continue_tuning(context: RunContext, splits: Splits, best: FitResult, epochs: int) -> FitResult:
    """Go on from a copy of the best stage's net, on all photos but a calibration hold-out.

    The validation scores and the calibration stay those of the best stage; the history is new.
    """
    assert best.solver is not None
    optim = best.config.optim
    holdout = calibration_holdout(splits, best.config.general.seed)
    train = tuple(sample for sample in splits.train + splits.val if sample not in holdout)
    rates = {"lr": _LR_FACTOR * optim.lr, "head_lr": _LR_FACTOR * optim.head_lr}
    stage = Stage(
        name="final",
        config=best.config.updated(epochs=epochs, stop_after=None, **rates),
        folds=[replace(splits, train=train, val=())],
        backbone=deepcopy(best.net.backbone),
        head=deepcopy(best.folds[0].learnt),
    )
    tuned = fit_stage(context, stage)
    fold, scale = tuned.folds[0], 1.0
    if holdout and best.held_out and (val := best.folds[0].val):
        rows = torch.tensor([splits.val.index(sample) for sample in holdout])
        encoder = Encoder.for_net(tuned.net, best.config.preprocessing, context.runtime.device)
        features = encoder.encode(context.paths(holdout))
        fold = replace(fold, val=LabelledFeatures(features, val.labels[rows]))
        after = cross_validate(best.solver, [fold]).held_out
        assert after is not None
        temperature = best.calibration.temperature
        scale = logit_scale(best.held_out.logits[rows] / temperature, after.logits / temperature)
    fold = fold.joined()
    return replace(
        best,
        net=Net(tuned.net.backbone, best.solver.to_linear(fold, scale), tuned.net.neck),
        prototypes=fold.prototypes,
        calibration=replace(best.calibration, tuned_further=True),
        history=tuned.history,
    )
