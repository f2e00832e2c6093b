"""The part of a method that is shipped."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fieldmark.models.backbone import Backbone
from fieldmark.models.members import Member
from fieldmark.parts.front_door import FrontDoor


class Net(nn.Module):
    """A backbone and a linear head, with Concept-Tuning's attention between them if it is used.

    Args:
        backbone: Turns images into features.
        head: Turns features into logits.
        neck: Pools the backbone's feature map, in place of the backbone's own pooling.
        members: The further backbones of an ensemble. Only `auto` adds them, after training.

    Example:
        >>> logits = net.head(net.features(batch.images))  # the same as net(batch.images)
    """

    def __init__(
        self,
        backbone: Backbone,
        head: nn.Linear,
        neck: FrontDoor | None = None,
        members: Iterable[Member] = (),
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.neck = neck
        self.head = head
        self.members = nn.ModuleList(members)

    def features(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) -> (B, D), the head's input."""
        if self.neck is None:
            features = self.backbone(images)
        else:
            features = self.neck(self.backbone.encode(images).map)
        if not self.members:
            return features
        return torch.cat([features, *(member(images) for member in self.members)], dim=1)

    def forward(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) -> the logits (B, C)."""
        return self.head(self.features(images))


def members_of(net: Net) -> list[Member]:
    """An ensemble's further backbones, in the order of their features."""
    return [member for member in net.members if isinstance(member, Member)]


def without_members(net: Net) -> Net:
    """The first backbone with its own columns of the head. It shares their weights with `net`."""
    if not net.members:
        return net
    width = net.head.in_features - sum(member.backbone.dim for member in members_of(net))
    head = nn.Linear(width, net.head.out_features, device="meta")
    head.weight, head.bias = nn.Parameter(net.head.weight[:, :width], False), net.head.bias
    return Net(net.backbone, head, net.neck)
