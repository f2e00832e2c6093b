"""Co-Tuning."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot

from fieldmark.algorithms.base import Batch, Method, Task
from fieldmark.errors import FieldmarkError
from fieldmark.models.net import Net
from fieldmark.options import option
from fieldmark.parts.precision import full_precision

CHUNK = 1024  # photos whose source logits are held at once; there may be 21,000 source classes
PUBLISHED_WEIGHT = 2.3


@dataclass(frozen=True, kw_only=True)
class CoTuningOptions:
    weight: float | None = option(
        None,
        "Weight of the source classifier's loss (lambda). None: 2.3, divided by how many times "
        "longer its weight rows are than the new head's.",
        at_least=0,
    )


@torch.no_grad()
def default_weight(head: nn.Linear, source_head: nn.Linear) -> float:
    """A head's gradient on the feature grows with its rows, so a large source head would rule."""
    new, source = (layer.weight.norm(dim=1).mean().item() for layer in (head, source_head))
    return PUBLISHED_WEIGHT * new / source if source > new else PUBLISHED_WEIGHT


@full_precision
def class_relation(
    features: Tensor, labels: Tensor, source_head: nn.Linear, classes: int
) -> Tensor:
    """(C, S): the source classifier's mean prediction over the photos of each class."""
    sums = features.new_zeros(classes, source_head.out_features)
    for rows, row_labels in zip(features.split(CHUNK), labels.split(CHUNK), strict=True):
        sums += one_hot(row_labels, classes).T.to(sums.dtype) @ source_head(rows).softmax(1)
    return sums / labels.bincount(minlength=classes).clamp_min(1)[:, None]


class CoTuning(Method):
    """Co-Tuning: keep training the pretrained classifier too, on soft labels for each class.

    You et al., "Co-Tuning for Transfer Learning", NeurIPS 2020.
    """

    Options = CoTuningOptions
    space: ClassVar = {"weight": (0.5, 1.0, 2.3)}
    needs = ("source-head",)
    needs_pixels = False

    options: CoTuningOptions
    relation: Tensor

    def __init__(self, net: Net, options: CoTuningOptions, task: Task) -> None:
        super().__init__(net, options, task)
        if net.backbone.source_head is None:
            raise FieldmarkError(
                "co-tuning needs the classifier that the backbone was pretrained with, and these "
                "weights have none. Choose a backbone trained with labels, or another method."
            )
        self.source_head = copy.deepcopy(net.backbone.source_head).requires_grad_(True)
        self.register_buffer("relation", torch.zeros(task.classes, self.source_head.out_features))
        # The new head is seeded, so a resumed run finds the same weight.
        given = options.weight
        self.weight = default_weight(net.head, self.source_head) if given is None else given

    @torch.no_grad()
    def setup(self) -> None:
        photos = self.task.train
        features = photos.encode(self.net.backbone)
        self.relation.copy_(
            class_relation(features, photos.labels, self.source_head, self.task.classes)
        )

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        features = self.net.features(batch.images)
        source = cross_entropy(self.source_head(features).float(), self.relation[batch.labels])
        return {
            "ce": self.ce(self.net.head(features), batch.labels),
            "source": self.weight * source,
        }

    def head_rate_parameters(self) -> Iterable[nn.Parameter]:
        return self.net.head.parameters()  # the source head is pretrained, like the backbone
