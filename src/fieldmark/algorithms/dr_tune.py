"""DR-Tune: distribution regularisation with semantic calibration."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize, one_hot

from fieldmark.algorithms.base import Batch, Method, Task
from fieldmark.models.net import Net
from fieldmark.options import option
from fieldmark.parts.copies import FrozenCopy
from fieldmark.parts.fifo_bank import FifoBank
from fieldmark.parts.precision import full_precision
from fieldmark.parts.procrustes import best_rotation

PREFILL_BATCH = 32


@dataclass(frozen=True, kw_only=True)
class DRTuneOptions:
    weight: float = option(
        1.0, "What a banked feature counts in the head's loss; a photo counts 1.", at_least=0
    )
    bank_size: int = option(2048, "Features banked, at most the training set (Q).", at_least=1)
    rotate_every: int = option(10, "Steps between two fits of the rotation.", at_least=1)


@full_precision
def shift_classes(rotated: Tensor, current: Tensor, labels: Tensor, head_weight: Tensor) -> Tensor:
    """Move each class of `rotated` (Q, D) onto its centre in `current` (Q, D, unit rows).

    That centre favours the rows that lie along the class's row of the head.
    """
    member = one_hot(labels, len(head_weight)).T.to(current.dtype)  # (C, Q)
    confidence = (current * normalize(head_weight)[labels]).sum(1).exp()  # of a cosine: no overflow
    # Dividing by the L1 norm gives a softmax and a mean within each class, and 0 for an absent one.
    shifts = normalize(member * confidence, p=1) @ current - normalize(member, p=1) @ rotated
    return rotated + shifts[labels]


@full_precision
def _unit_pairs(pretrained: Tensor, current: Tensor) -> Tensor:
    """Two (B, D) -> (B, 2, D). An overflow is stored as zeros, or it would break the next SVD."""
    return normalize(torch.stack([pretrained, current.detach()], 1), dim=2).nan_to_num(0)


class DRTune(Method):
    """DR-Tune: also train the head on pretrained features moved into the current feature space.

    Zhou, Chen and Huang, "DR-Tune: Improving Fine-tuning of Pretrained Visual Models by
    Distribution Regularization with Semantic Calibration", ICCV 2023.
    """

    Options = DRTuneOptions
    space: ClassVar = {"weight": (0.1, 1.0)}
    needs_pixels = False

    options: DRTuneOptions
    rotation: Tensor

    def __init__(self, net: Net, options: DRTuneOptions, task: Task) -> None:
        super().__init__(net, options, task)
        self.original = FrozenCopy(net.backbone)
        # A row pairs one photo's pretrained feature with its current one: (2, D).
        self.bank = FifoBank(min(options.bank_size, len(task.train)), 2, net.backbone.dim)
        self.register_buffer("rotation", torch.eye(net.backbone.dim))
        self.step = 0

    @torch.no_grad()
    def setup(self) -> None:
        chosen = torch.randperm(len(self.task.train))[: len(self.bank)].tolist()
        batches = self.task.train.batches(PREFILL_BATCH, chosen)
        features = torch.cat([self.original(batch.images) for batch in batches])
        self.bank.fill(_unit_pairs(features, features), self.task.train.labels[chosen])

    def before_epoch(self, epoch: int) -> None:
        self.step = epoch * self.task.steps_per_epoch

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        features = self.net.features(batch.images)
        labels = self.bank.labels.clone()  # the push below comes before backward
        banked = cross_entropy(self.net.head(self.calibrated(features)).float(), labels)
        self.bank.push(_unit_pairs(self.original(batch.images), features), batch.labels)
        return {
            "ce": self.ce(self.net.head(features), batch.labels),
            "bank": self.options.weight * len(self.bank) / self.task.batch_size * banked,
        }

    @torch.no_grad()
    @full_precision
    def calibrated(self, features: Tensor) -> Tensor:
        """(Q, D): the banked pretrained features, moved to where `features` live."""
        pretrained, current = self.bank.rows.unbind(1)
        rotated = pretrained @ self.rotation.T  # uncentred, since the class shifts absorb the mean
        moved = shift_classes(rotated, current, self.bank.labels, self.net.head.weight)
        return normalize(moved) * features.norm(dim=1).mean()

    def after_step(self) -> None:
        self.step += 1
        if self.step % self.options.rotate_every == 0:
            self.rotation.copy_(best_rotation(*self.bank.rows.unbind(1)))
