"""Core-tuning: contrast-regularised tuning."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize, one_hot

from fieldmark.algorithms.base import Batch, Method, Task
from fieldmark.models.net import Net
from fieldmark.options import option
from fieldmark.parts.precision import full_precision


@dataclass(frozen=True, kw_only=True)
class CoreTuningOptions:
    weight: float = option(0.1, "Weight of the contrast loss (eta).", at_least=0)
    mix_weight: float = option(
        1.0, "What a mixed feature counts in the cross-entropy; a real one counts 1.", at_least=0
    )
    negative_share: float = option(
        0.8, "The other class's least share in a hard negative.", at_least=0, at_most=1
    )
    temperature: float = option(0.07, "Temperature of the contrast (tau).", above=0)
    projection: int = option(256, "Size of the embedding that is contrasted.", at_least=1)


@full_precision
def mine(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each row: the index of its hardest positive, its hardest negative, a random negative.

    A row alone in its class is its own positive. With one class the negatives are arbitrary.
    """
    unit = normalize(features.detach())
    cosines = unit @ unit.T
    same = labels[:, None] == labels
    return (
        cosines.masked_fill(~same, torch.inf).argmin(1),
        cosines.masked_fill(same, -torch.inf).argmax(1),
        torch.rand_like(cosines).masked_fill(same, -1).argmax(1),
    )


@full_precision
def hard_pairs(
    features: Tensor, labels: Tensor, classes: int, negative_share: float
) -> tuple[Tensor, Tensor]:
    """B hard positives, then B hard negatives: their features (2B, D) and soft labels (2B, C)."""
    positive, negative, random = mine(features, labels)
    share = torch.rand(2, len(labels), 1, dtype=features.dtype, device=features.device)

    def mix(rows: Tensor) -> Tensor:
        positives = rows[negative].lerp(rows[positive], share[0])
        negatives = rows.lerp(rows[random], share[1].clamp_min(negative_share))
        return torch.cat([positives, negatives])

    return mix(features), mix(one_hot(labels, classes).to(features.dtype))


@full_precision
def focal_contrast(embeddings: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """`embeddings` (3B, E) holds the real rows, their hard positives and their hard negatives."""
    count = len(labels)
    unit = normalize(embeddings)
    itself = torch.eye(count, 3 * count, dtype=torch.bool, device=labels.device)
    positive = itself.roll(count, 1)  # each anchor's own hard positive
    positive[:, :count] = (labels[:, None] == labels) & ~itself[:, :count]
    scores = (unit[:count] @ unit.T / temperature).masked_fill(itself, -torch.inf)
    log_p = scores.log_softmax(1).masked_fill(~positive, 0)
    return ((log_p.expm1() * log_p).sum(1) / positive.sum(1)).mean()


class CoreTuning(Method):
    """Core-tuning: supervised contrast, with hard pairs mixed from the batch's features.

    Zhang et al., "Unleashing the Power of Contrastive Self-Supervised Visual Models via
    Contrast-Regularized Fine-Tuning", arXiv:2102.06605.
    """

    Options = CoreTuningOptions
    space: ClassVar = {"weight": (0.1, 1.0, 10.0)}
    needs_pixels = False

    options: CoreTuningOptions

    def __init__(self, net: Net, options: CoreTuningOptions, task: Task) -> None:
        super().__init__(net, options, task)
        width = net.head.in_features
        self.projector = nn.Sequential(
            nn.Linear(width, width), nn.ReLU(), nn.Linear(width, options.projection)
        )

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        options, labels = self.options, batch.labels
        features = self.net.features(batch.images)
        mixed, soft_labels = hard_pairs(features, labels, self.task.classes, options.negative_share)
        embeddings = self.projector(torch.cat([features, mixed]))
        contrast = focal_contrast(embeddings, labels, options.temperature)

        # A batch of one class has no negatives. A 0/1 factor avoids the device sync of an `if`.
        has_pairs = (labels != labels[0]).any()
        mixed_share = has_pairs * (2 * options.mix_weight / (1 + 2 * options.mix_weight))
        return {
            "ce": (1 - mixed_share) * self.ce(self.net.head(features), labels),
            "mixed": mixed_share * cross_entropy(self.net.head(mixed).float(), soft_labels),
            "contrast": has_pairs * options.weight * contrast,
        }
