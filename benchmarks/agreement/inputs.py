"""The small network and the pictures that both sides get."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import timm
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from benchmarks.agreement.compare import SGD
from fieldmark.algorithms.base import Batch, Method, Task
from fieldmark.models.backbone import Backbone
from fieldmark.models.names import BackboneSpec
from fieldmark.models.net import Net
from fieldmark.models.structure import trace_structure
from fieldmark.options import parse_options

M = TypeVar("M", bound=Method)

CLASSES, SOURCE_CLASSES, STEPS = 6, 10, 3
WIDTH = 2048  # Concept-Tuning's code takes no other
# One block a stage, and thin except for the last block's output.
_RESNET = {"layers": (1, 1, 1, 1), "channels": (8, 8, 8, WIDTH // 4), "base_width": 16}
# The values of the authors' scripts.
PUBLISHED_KEYS = {"keys": 40, "key_momentum": 0.999, "queue_init": "random", "temperature": 0.07}


@dataclass(frozen=True)
class Pictures:
    """As much of `Photos` as the compared methods use."""

    images: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def encode(self, function: Any) -> Tensor:
        return function(self.images)

    def batches(self, size: int, indices: list[int]) -> Iterator[Batch]:
        for rows in torch.tensor(indices).split(size):
            yield Batch((self.images[rows],), self.labels[rows])


class MapBackbone(nn.Module):
    """A copy of our backbone, with the interface that two of the sources expect."""

    out_features = WIDTH

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.model = deepcopy(backbone.model)

    def forward(self, images: Tensor) -> Tensor:
        return self.model.forward_features(images)


def pooled_backbone(backbone: Backbone) -> nn.Module:
    """A copy of our backbone that returns the map's mean."""
    return nn.Sequential(MapBackbone(backbone), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def draw(count: int, size: int) -> Tensor:
    """Random blots of colour, since white noise would make all patches look alike."""
    return interpolate(torch.randn(count, 3, 12, 12), size, mode="bicubic")


@cache
def _resnet() -> Any:
    torch.manual_seed(0)
    model = timm.create_model(
        "resnet50", num_classes=SOURCE_CLASSES, zero_init_last=False, **_RESNET
    )
    with torch.no_grad():
        for _ in range(20):  # running statistics that fit the pictures, as pretrained ones would
            model(draw(8, 64))
    return model


def build(
    kind: type[M], size: int, batch_size: int, photos: int = 2 * CLASSES, **options: Any
) -> tuple[M, list[Batch]]:
    """Our method on seeded random weights, and a batch for each step."""
    model = deepcopy(_resnet())
    torch.manual_seed(1)
    source_head = model.get_classifier()
    model.reset_classifier(0)
    structure = trace_structure(model.eval(), 32)
    backbone = Backbone(model, structure, BackboneSpec("resnet50", size), source_head)
    backbone.any_size = True
    pictures = Pictures(draw(photos, 64), torch.arange(photos) % CLASSES)
    task = Task(
        classes=CLASSES,
        train=pictures,
        val=pictures,
        image_size=size,
        batch_size=batch_size,
        epochs=1,
        steps_per_epoch=STEPS,
    )
    net = Net(backbone, nn.Linear(WIDTH, CLASSES))
    method = kind(net, parse_options(kind.Options, options), task)
    with torch.no_grad():
        method.eval().setup()
    batches = [
        Batch(
            tuple(draw(batch_size, size) for _ in method.views),
            torch.randint(CLASSES, (batch_size,)),
        )
        for _ in range(STEPS)
    ]
    return method, batches


@torch.no_grad()
def copy_weights(*modules: tuple[nn.Module, nn.Module]) -> list[tuple[Tensor, Tensor]]:
    """Copy the parameters of each pair's first module, which is ours, to its second; pair them."""
    pairs = [
        pair
        for ours, theirs in modules
        for pair in zip(ours.parameters(), theirs.parameters(), strict=True)
    ]
    for ours, theirs in pairs:
        theirs.copy_(ours.view_as(theirs))
    return pairs


def running_statistics(ours: nn.Module, theirs: nn.Module) -> list[tuple[Tensor, Tensor]]:
    sides = (
        [b for name, b in each.named_buffers() if "running" in name] for each in (ours, theirs)
    )
    return list(zip(*sides, strict=True))


def reference_parts(
    net: Net, backbone: nn.Module, head: nn.Module, *more: tuple[nn.Module, nn.Module]
) -> dict[str, Any]:
    """The fields of a `Reference` for their backbone and head, which get our weights."""
    return {
        "groups": [
            {"params": backbone.parameters(), "lr": SGD.lr},
            {"params": head.parameters(), "lr": SGD.head_lr},
        ],
        "weights": copy_weights((net.backbone, backbone), (net.head, head), *more),
        "statistics": running_statistics(net.backbone, backbone),
    }
