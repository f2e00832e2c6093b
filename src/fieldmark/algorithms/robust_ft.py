"""Robust fine-tuning on masked images."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from fieldmark.algorithms.base import Batch, Method, Task
from fieldmark.models.net import Net
from fieldmark.options import option
from fieldmark.parts.copies import FrozenCopy, untracked_statistics
from fieldmark.parts.grad_cam import grad_cam


@dataclass(frozen=True, kw_only=True)
class RobustFTOptions:
    weight: float = option(30.0, "Weight of the feature matching (beta).", at_least=0)
    threshold: float = option(
        0.3, "Cells above this share of the peak relevance are the object.", at_least=0, at_most=1
    )
    mask: Literal["object", "context", "random"] = option(
        "object", "Which cells to replace: the object, the rest, or any."
    )
    fill: Literal["single", "multiple"] = option(
        "single", "Fill from one other photo, or from one for each cell."
    )
    random_share: float = option(
        0.5, "Chance that mask=random replaces a cell.", at_least=0, at_most=1
    )


def refill(images: Tensor, replaced: Tensor, fill: Literal["single", "multiple"]) -> Tensor:
    """Where `replaced` (B, h, w) is true, take the same cells from another photo of the batch."""
    count, _, height, width = images.shape
    _, rows, columns = replaced.shape
    device = images.device
    shape = replaced.shape if fill == "multiple" else (count, 1, 1)
    # Each cell comes from the photo this far on in the batch; 0 keeps the photo's own.
    offsets = torch.randint(1, count, shape, device=device).where(replaced, 0)
    source = (torch.arange(count, device=device)[:, None, None] + offsets) % count
    source = source[:, torch.arange(height, device=device) * rows // height]
    source = source[:, :, torch.arange(width, device=device) * columns // width]  # (B, H, W)
    return images.gather(0, source[:, None].expand_as(images))


class RobustFT(Method):
    """Robust FT: match the pretrained features on photos whose object has been replaced.

    Xiao et al., "Masked Images Are Counterfactual Samples for Robust Fine-tuning", CVPR 2023.
    """

    Options = RobustFTOptions
    space: ClassVar = {"weight": (1.0, 10.0, 30.0), "threshold": (0.3, 0.5, 0.6)}
    needs = ("feature-map",)

    options: RobustFTOptions

    def __init__(self, net: Net, options: RobustFTOptions, task: Task) -> None:
        super().__init__(net, options, task)
        self.original = FrozenCopy(net.backbone)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        activation, to_map, features = self.net.backbone.encode_for_cam(batch.images)
        logits = self.net.head(features)
        ce = self.ce(logits, batch.labels)
        if len(batch.labels) == 1:
            return {"ce": ce, "match": ce.new_zeros(())}

        replaced = self.cells_to_replace(grad_cam(logits, batch.labels, activation, to_map))
        masked = refill(batch.images, replaced, self.options.fill)
        with untracked_statistics(self.net):
            tuned = self.net.backbone(masked)
        match = mse_loss(tuned.float(), self.original(masked).float())
        return {"ce": ce, "match": self.options.weight * match}

    def cells_to_replace(self, relevance: Tensor) -> Tensor:
        if self.options.mask == "random":
            return torch.rand_like(relevance) < self.options.random_share
        is_object = relevance > self.options.threshold
        return is_object if self.options.mask == "object" else ~is_object
