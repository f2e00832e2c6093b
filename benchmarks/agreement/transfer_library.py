"""Our baselines beside those of thuml/Transfer-Learning-Library."""

import math
import sys
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.functional import batch_norm, cross_entropy, kl_div

from benchmarks.agreement.compare import SGD, Errors, Reference, compare
from benchmarks.agreement.inputs import (
    CLASSES,
    PUBLISHED_KEYS,
    MapBackbone,
    build,
    reference_parts,
)
from fieldmark.algorithms.base import Batch, Method
from fieldmark.algorithms.bi_tuning import BiTuning
from fieldmark.algorithms.bss import BSS
from fieldmark.algorithms.co_tuning import CoTuning
from fieldmark.algorithms.delta import Delta
from fieldmark.algorithms.l2_sp import L2SP
from fieldmark.algorithms.stochnorm import StochNorm

MARKER = "tllib/regularization/bi_tuning.py"
SIZE, BATCH_SIZE = 32, 48  # DELTA's published weight belongs to this batch size


def load(checkout: Path) -> None:
    """Make the modules importable without their packages' `__init__`, which imports far more."""
    for name in ("tllib", "tllib.modules", "tllib.normalization", "tllib.regularization"):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(checkout.joinpath(*name.split(".")))]


def bi_tuning(enqueue_first: bool = True) -> Errors:
    method, batches = build(BiTuning, SIZE, 8, enqueue_first=enqueue_first, **PUBLISHED_KEYS)
    theirs = import_module("tllib.regularization.bi_tuning")
    query, key = (theirs.Classifier(MapBackbone(method.net.backbone), CLASSES) for _ in range(2))
    parts = _parts(method, query, (method.projector, query.projector))
    module = theirs.BiTuning(query, key, CLASSES).train()
    module.queue_z.copy_(method.projection_queue.keys.permute(2, 0, 1))
    module.queue_h.copy_(method.feature_queue.keys.permute(2, 0, 1))

    def terms(batch: Batch) -> dict[str, Tensor]:
        logits, by_projector, by_classifier, targets = module(*batch.views, batch.labels)
        entropy = math.log(module.K + 1)  # of the targets: a KL divergence leaves it out
        return {
            "ce": cross_entropy(logits, batch.labels),
            "projector": kl_div(by_projector, targets, reduction="batchmean") + entropy,
            "classifier": kl_div(by_classifier, targets, reduction="batchmean") + entropy,
        }

    return compare(method, Reference(terms=terms, **parts), batches)


def co_tuning() -> Errors:
    method, batches = build(CoTuning, SIZE, 8, weight=2.3)
    theirs = import_module("tllib.regularization.co_tuning")
    backbone, photos = MapBackbone(method.net.backbone), method.task.train
    model = theirs.Classifier(backbone, CLASSES, deepcopy(method.source_head))
    source = torch.nn.Sequential(backbone, model.pool_layer, model.head_source)
    relation = theirs.Relationship([(photos.images, photos.labels)], source, "cpu")
    model.head = model.head_target
    parts = _parts(method, model, (method.source_head, model.head_source))

    def terms(batch: Batch) -> dict[str, Tensor]:
        source_logits, logits = model(batch.images)
        targets = torch.from_numpy(relation[batch.labels.numpy()])
        return {
            "ce": cross_entropy(logits, batch.labels),
            "source": 2.3 * theirs.CoTuningLoss()(source_logits, targets),
        }

    return compare(method, Reference(terms=terms, **parts), batches)


def bss() -> Errors:
    method, batches = build(BSS, SIZE, 8)
    model = _classifier(method)
    shrinkage = import_module("tllib.regularization.bss").BatchSpectralShrinkage(1)

    def terms(batch: Batch) -> dict[str, Tensor]:
        logits, features = model(batch.images)
        return {"ce": cross_entropy(logits, batch.labels), "shrinkage": 1e-3 * shrinkage(features)}

    return compare(method, Reference(terms=terms, **_parts(method, model)), batches)


def l2_sp() -> Errors:
    method, batches = build(L2SP, SIZE, 8)
    theirs, model = import_module("tllib.regularization.delta"), _classifier(method)
    distance = theirs.SPRegularization(MapBackbone(method.net.backbone), model.backbone)

    def terms(batch: Batch) -> dict[str, Tensor]:
        return {
            "ce": cross_entropy(model(batch.images)[0], batch.labels),
            "start": 0.01 * distance(),
            "head": 0.01 * theirs.L2Regularization(model.head)(),
        }

    return compare(method, Reference(terms=terms, weight_decay=0, **_parts(method, model)), batches)


def delta() -> Errors:
    """Both sides get the same uneven channel weights: their scoring is part of a script."""
    method, batches = build(Delta, 2 * SIZE, BATCH_SIZE, attention="uniform")
    attention = [torch.randn(width).softmax(0) for width in method.widths]
    method.attention.copy_(torch.cat(attention))
    theirs, model = import_module("tllib.regularization.delta"), _classifier(method)
    original = _classifier(method).requires_grad_(False).eval()
    layers = [f"backbone.model.layer{stage}.0.conv3" for stage in range(1, 5)]
    frozen, tuned = (theirs.IntermediateLayerGetter(each, layers) for each in (original, model))
    distance = theirs.AttentionBehavioralRegularization(attention)

    def terms(batch: Batch) -> dict[str, Tensor]:
        maps, (logits, _) = tuned(batch.images)
        return {
            "ce": cross_entropy(logits, batch.labels),
            "maps": 0.01 * distance(frozen(batch.images)[0], maps),
            "head": 0.01 * theirs.L2Regularization(model.head)(),
        }

    return compare(method, Reference(terms=terms, weight_decay=0, **_parts(method, model)), batches)


def stochnorm(copy_statistics: bool = True) -> Errors:
    """Without `copy_statistics`, their backward pass reads statistics that have since moved."""
    method, batches = build(StochNorm, SIZE, 8)
    theirs = import_module("tllib.normalization.stochnorm")
    model = theirs.convert_model(_classifier(method), 0.5)

    def binomial(n: int, p: float, size: int) -> Any:
        return (torch.rand(size) < p).double().numpy()  # the draws that our side makes

    def on_copies(x: Tensor, mean: Tensor, variance: Tensor, *rest: Any) -> Tensor:
        if copy_statistics and not rest[2]:  # weight, bias, training
            mean, variance = mean.clone(), variance.clone()
        return batch_norm(x, mean, variance, *rest)

    def terms(batch: Batch) -> dict[str, Tensor]:
        return {"ce": cross_entropy(model(batch.images)[0], batch.labels)}

    numpy = SimpleNamespace(random=SimpleNamespace(binomial=binomial))
    with patch.multiple(theirs, np=numpy, F=SimpleNamespace(batch_norm=on_copies)):
        return compare(method, Reference(terms=terms, **_parts(method, model)), batches)


def _classifier(method: Method) -> Any:
    kind = import_module("tllib.modules.classifier").Classifier
    return kind(MapBackbone(method.net.backbone), CLASSES)


def _parts(method: Method, model: Any, *more: tuple[Any, Any]) -> dict[str, Any]:
    """`reference_parts`, with the rate groups that their `model` makes itself."""
    parts = reference_parts(method.net, model.backbone, model.head, *more)
    return parts | {"groups": model.train().get_parameters(SGD.head_lr)}


METHODS: dict[str, Callable[[], Errors]] = {
    "bi-tuning": bi_tuning,
    "co-tuning": co_tuning,
    "bss": bss,
    "l2-sp": l2_sp,
    "delta": delta,
    "stochnorm": stochnorm,
}
# Each leaves one known difference in, to measure it.
DIFFERENCES: dict[str, Callable[[], Errors]] = {
    "bi-tuning enqueue_first=false": partial(bi_tuning, enqueue_first=False),
    "stochnorm with their backward pass": partial(stochnorm, copy_statistics=False),
}
