"""The part of a method that is shipped."""

from torch import Tensor, nn

from fieldmark.models.backbone import Backbone
from fieldmark.parts.front_door import FrontDoor


class Net(nn.Module):
    """A backbone and a linear head, with Concept-Tuning's attention between them if it is used.

    Args:
        backbone: Turns images into features.
        head: Turns features into logits.
        neck: Pools the backbone's feature map, in place of the backbone's own pooling.

    Example:
        >>> logits = net.head(net.features(batch.images))  # the same as net(batch.images)
    """

    def __init__(self, backbone: Backbone, head: nn.Linear, neck: FrontDoor | None = None) -> None:
        super().__init__()
        self.backbone = backbone
        self.neck = neck
        self.head = head

    def features(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) -> (B, D), the head's input."""
        if self.neck is None:
            return self.backbone(images)
        return self.neck(self.backbone.encode(images).map)

    def forward(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) -> the logits (B, C)."""
        return self.head(self.features(images))
