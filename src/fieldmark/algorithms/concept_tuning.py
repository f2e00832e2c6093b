"""Concept-Tuning in full: rare features and spuriously correlated ones."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fieldmark.algorithms.base import Batch, Task
from fieldmark.algorithms.concept_tuning_rare import ConceptTuningRare, RareOptions
from fieldmark.models.net import Net
from fieldmark.options import option
from fieldmark.parts.front_door import FrontDoor, bottleneck_kl


@dataclass(frozen=True, kw_only=True)
class ConceptTuningOptions(RareOptions):
    kl_weight: float = option(5e-3, "Weight of the bottleneck's KL term (beta).", at_least=0)
    ib_kl: Literal["released", "exact"] = option(
        "released", "The KL's deviation: exp(sigma), as in the released code, or sigma."
    )
    bottleneck: int = option(512, "The size of the bottleneck's code.", at_least=1)
    merge: Literal["concat", "sum"] = option(
        "concat", "Join the attentions by concatenation and an MLP, or by a sum and one layer."
    )
    position_attention: bool = option(True, "Attend over the map's positions.")
    channel_attention: bool = option(True, "Attend over the map's channels.")


class ConceptTuning(ConceptTuningRare):
    """Concept-Tuning: contrast rare patches, and predict through an attention bottleneck.

    Yang, Huang and Wei, "Concept-wise Fine-tuning Matters in Preventing Negative Transfer",
    ICCV 2023 ("Ours 2").
    """

    Options = ConceptTuningOptions
    space: ClassVar = {**ConceptTuningRare.space, "kl_weight": (1e-3, 5e-3, 1e-2)}
    options: ConceptTuningOptions

    def __init__(self, net: Net, options: ConceptTuningOptions, task: Task) -> None:
        super().__init__(net, options, task)  # the key encoder copies `net` before it has a neck
        self.plain_head = net.head
        net.neck = FrontDoor(
            net.backbone.map_dim,
            options.bottleneck,
            merge=options.merge,
            position=options.position_attention,
            channel=options.channel_attention,
        )
        net.head = nn.Linear(options.bottleneck, task.classes)

    def plain_net(self) -> Net:
        return Net(self.net.backbone, self.plain_head)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        assert self.net.neck is not None
        features, pooled = self.net.backbone.encode(batch.images)
        logits = self.plain_head(pooled)
        mean, deviation = self.net.neck.distribution(features)
        code = mean + deviation * torch.randn_like(deviation)
        terms = {
            "ce": self.ce(self.net.head(code), batch.labels),
            "plain_ce": cross_entropy(logits.float(), batch.labels),
        }
        if self.options.kl_weight:
            spread = deviation.exp() if self.options.ib_kl == "released" else deviation
            terms["kl"] = self.options.kl_weight * bottleneck_kl(mean, spread)
        return terms | self.contrasts(batch, logits)

    def validation_logits(self, images: Tensor) -> dict[str, Tensor]:
        assert self.net.neck is not None
        features, pooled = self.net.backbone.encode(images)
        return {"net": self.net.head(self.net.neck(features)), "plain": self.plain_head(pooled)}
