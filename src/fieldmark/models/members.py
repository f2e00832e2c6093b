"""The further backbones of an ensemble, which read the first backbone's input."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from fieldmark.models.backbone import Backbone
from fieldmark.models.loading import build_backbone
from fieldmark.models.names import BackboneSpec, InputConfig


class Resize(nn.Module):
    """Antialiased bilinear resizing, as two matrix products that every runtime computes alike."""

    def __init__(self, size: int, new_size: int) -> None:
        super().__init__()
        identity = torch.eye(size)[None, None]
        matrix = interpolate(identity, (new_size, size), mode="bilinear", antialias=True)
        self.matrix = nn.Buffer(matrix[0, 0], persistent=False)  # (new_size, size)

    def forward(self, images: Tensor) -> Tensor:
        return self.matrix @ images @ self.matrix.T


class Member(nn.Module):
    """A frozen backbone whose features are joined to those of a net's own backbone.

    Args:
        backbone: The member's own.
        given: How the images that it gets were prepared for the net's backbone.
        scale: The factor on its features, which brings their length near the others'.
    """

    def __init__(self, backbone: Backbone, given: InputConfig, scale: float) -> None:
        super().__init__()
        self.backbone, self.scale = backbone, scale
        own = backbone.inputs
        self.resize = nn.Identity() if given.size == own.size else Resize(given.size, own.size)
        means, stds = (
            torch.tensor(pair)[..., None, None]
            for pair in ((given.mean, own.mean), (given.std, own.std))
        )
        self.weight = nn.Buffer(stds[0] / stds[1], persistent=False)
        self.bias = nn.Buffer((means[0] - means[1]) / stds[1], persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) -> (B, backbone.dim)."""
        return self.scale * self.backbone(self.resize(images * self.weight + self.bias))

    def to_json(self) -> dict[str, Any]:
        spec, origin = self.backbone.spec.to_json(), self.backbone.origin
        return {"backbone": spec, "origin": origin, "scale": self.scale}

    @classmethod
    def from_json(cls, stored: dict[str, Any], given: InputConfig) -> Self:
        """With random weights."""
        backbone = build_backbone(BackboneSpec(**stored["backbone"]))
        backbone.origin = dict(stored["origin"])
        return cls(backbone, given, float(stored["scale"]))
