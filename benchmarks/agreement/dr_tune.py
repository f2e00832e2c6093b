"""Our DR-Tune beside that of weeknan/DR-Tune."""

import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.nn.functional import cross_entropy

from benchmarks.agreement.compare import Errors, Reference, compare
from benchmarks.agreement.inputs import CLASSES, build, pooled_backbone, reference_parts
from fieldmark.algorithms.base import Batch
from fieldmark.algorithms.dr_tune import DRTune

MARKER = "model.py"
SIZE, BATCH_SIZE = 32, 8
BANK_SIZE = 64  # their code needs two features of each class, and a whole number of batches

_code: dict[str, Any] = {}


def load(checkout: Path) -> None:
    _code.update(runpy.run_path(str(checkout / MARKER)))


def dr_tune(rotates_always: bool = True) -> Errors:
    """Their one cross-entropy over the batch and the bank is split into our two terms."""
    method, batches = build(DRTune, SIZE, BATCH_SIZE, photos=BANK_SIZE, rotate_every=1)
    net, steps = method.net, iter(range(len(batches)))
    settings = SimpleNamespace(num_classes=CLASSES, K=BANK_SIZE, batch_size=BATCH_SIZE)
    model = _code["base_model"](settings)
    model.downstream_encoder = backbone = pooled_backbone(net.backbone)
    model.pretrain_encoder = pooled_backbone(net.backbone)
    model.train()
    model.pre_feat_queue.copy_(method.bank.rows[:, 0])
    model.down_feat_queue.copy_(method.bank.rows[:, 1])
    model.label_queue.copy_(method.bank.labels)

    def terms(batch: Batch) -> dict[str, Tensor]:
        logits, labels = model(batch.images, batch.labels, 0 if rotates_always else next(steps))
        losses = cross_entropy(logits, labels, reduction="none") / BATCH_SIZE
        return {"ce": losses[:BATCH_SIZE].sum(), "bank": losses[BATCH_SIZE:].sum()}

    reference = Reference(terms=terms, **reference_parts(net, backbone, model.cls_head))
    return compare(method, reference, batches)


METHODS: dict[str, Callable[[], Errors]] = {"dr-tune": dr_tune}
DIFFERENCES: dict[str, Callable[[], Errors]] = {
    "dr-tune rotating on every tenth step": partial(dr_tune, rotates_always=False)
}
