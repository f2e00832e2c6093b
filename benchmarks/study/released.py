"""Concept-Tuning's released code as a `Method`, so that it trains in the study's own setting.

Their classifier, key encoder, queues, patches and losses run at their scripts' default values.
The photos, views, optimiser and schedule are the study's.
"""

import ast
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks.agreement.concept_tuning import MARKER, load, use_our_solver
from fieldmark.algorithms.base import Batch, Method, Task
from fieldmark.algorithms.concept_tuning import ConceptTuning
from fieldmark.algorithms.concept_tuning_rare import PATCH_VIEW_AREA
from fieldmark.models.backbone import Backbone
from fieldmark.models.net import Net
from fieldmark.options import option
from fieldmark.parts.front_door import FrontDoor
from fieldmark.parts.patches import patch_side

STRIDE = 32  # of the feature map, which their code assumes too


@dataclass(frozen=True, kw_only=True)
class ReleasedOptions:
    checkout: str = option("", "A checkout of NTU-LANTERN/Concept-wise_Fine-tuning.")
    patch_weight: float = option(1.0, "Their --beta-anneal.", at_least=0)
    patch_size: int = option(64, "A patch's side in a 224 px image.", at_least=1, at_most=224)
    kl_weight: float = option(5e-3, "Their --infow.", at_least=0)


class ReleasedConceptTuning(Method):
    """The authors' Concept-Tuning, on a CPU.

    They report the better of two heads on the test photos. Here the validation photos choose it,
    and it is copied into `net`, which is what a run scores.
    """

    Options = ReleasedOptions
    space = ConceptTuning.space
    needs = ("feature-map",)

    def __init__(self, net: Net, options: ReleasedOptions, task: Task) -> None:
        super().__init__(net, options, task)
        self.views = (None, None, PATCH_VIEW_AREA, PATCH_VIEW_AREA)
        width, classes = net.backbone.map_dim, task.classes
        side = patch_side(options.patch_size, task.image_size)
        code = import_resized(Path(options.checkout), width, task.image_size, side)
        query, key = (
            code.Classifier(_FeatureMap(backbone), classes)
            for backbone in (net.backbone, deepcopy(net.backbone))
        )
        self.released = code.Contuning(query, key, classes, confusing=classes - 1)
        use_our_solver(self.released)
        net.neck = FrontDoor(width, query.ib_dim, merge="sum", damped=False).requires_grad_(False)
        net.head = nn.Linear(query.ib_dim, classes).requires_grad_(False)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        with patch.object(Tensor, "cuda", lambda tensor: tensor):
            logits, image, patches, coded, kl = self.released(batch.views, batch.labels)
        return {
            "ce": self.ce(logits, batch.labels),
            "bottleneck_ce": cross_entropy(coded, batch.labels),
            "image": image,
            "patch": self.options.patch_weight * patches,
            "kl": self.options.kl_weight * kl,
        }

    def after_epoch(self) -> None:
        maps = self.task.val.encode(self.released.encoder_q.backbone)

        def correct() -> int:
            return int((self.net.head(self.net.neck(maps)).argmax(1) == self.task.val.labels).sum())

        self.copy_plain_head()
        plain = correct()
        self.copy_bottleneck()
        if plain > correct():
            self.copy_plain_head()

    def copy_bottleneck(self) -> None:
        """Make `net` predict as their bottleneck's head does, from the code's mean."""
        query, neck = self.released.encoder_q, self.net.neck
        attention, *_, joined = query.IB_encoder  # its first rows give the mean
        for ours, theirs in (
            (neck.position, attention.sa),
            (neck.channel, attention.sc),
            (self.net.head, query.IB_decoder),
        ):
            for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
                own.copy_(other.view_as(own))
        neck.mean.weight.copy_(joined.weight[: query.ib_dim])
        neck.mean.bias.copy_(joined.bias[: query.ib_dim])

    def copy_plain_head(self) -> None:
        """Make `net` predict as their plain head does: the code's first entries are its logits."""
        plain, neck, head = self.released.encoder_q.head, self.net.neck, self.net.head
        for parameter in (neck.position.gamma, neck.channel.gamma, head.bias):
            parameter.zero_()
        neck.mean.weight[: self.task.classes] = plain.weight / 2  # both branches give the mean
        neck.mean.bias[: self.task.classes] = plain.bias
        nn.init.eye_(head.weight)


def import_resized(checkout: Path, width: int, size: int, side: int) -> ModuleType:
    """Their module, with its constants for ResNet-50 at 224 px changed to suit another network."""
    numbers = {2048: width, 224: size, 7: size // STRIDE, 64: side}
    # Nine bands of 30 channels, 250 apart, place the patches.
    numbers |= {count: max(1, round(count * width / 2048)) for count in (30, 250)}
    load(checkout)
    tree = ast.parse((checkout / MARKER).read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and node.value in numbers:
            node.value = numbers[node.value]
    module = ModuleType("concept_tuning")
    exec(compile(tree, checkout / MARKER, "exec"), vars(module))
    return module


class _FeatureMap(nn.Module):
    """The interface that their classifier expects of a backbone."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone, self.out_features = backbone, backbone.map_dim

    def forward(self, images: Tensor) -> Tensor:
        # Their attention reshapes with `view`, which needs this layout.
        return self.backbone.encode(images).map.to(memory_format=torch.contiguous_format)
