"""Concept-Tuning in full: rare features and spuriously correlated ones."""

from collections.abc import Iterable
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
    damped: bool = option(
        True,
        "Start the bottleneck as a projection of the feature and slow its layers; false: ordinary "
        "random layers, as published.",
        legacy=True,
    )
    bottleneck_rate: Literal["auto", "head", "backbone"] = option(
        "auto",
        "The learning rate of the attention and the bottleneck. auto: the backbone's with "
        "damped=true and queue_init=probe; otherwise the head's, as published.",
        legacy="auto",
    )
    predict_from: Literal["bottleneck", "backbone"] = option(
        "bottleneck",
        "What the saved head reads. backbone: the pooled feature, such as a ViT's class token; "
        "the bottleneck then serves only in training.",
        legacy="bottleneck",
    )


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
        neck = FrontDoor(
            net.backbone.map_dim,
            options.bottleneck,
            merge=options.merge,
            position=options.position_attention,
            channel=options.channel_attention,
            damped=options.damped,
        )
        code_head = nn.Linear(options.bottleneck, task.classes)
        # Only `net` is saved, so it takes the layers that predict and the method keeps the others.
        if options.predict_from == "bottleneck":
            self.plain_head, net.neck, net.head = net.head, neck, code_head
        else:
            self.neck, self.code_head = neck, code_head

    def plain_net(self) -> Net:
        return self.net if self.net.neck is None else Net(self.net.backbone, self.plain_head)

    def bottleneck_net(self) -> Net:
        """The backbone with the attention, the bottleneck and the head on its code."""
        if self.net.neck is None:
            return Net(self.net.backbone, self.code_head, self.neck)
        return self.net

    def start_heads(self) -> None:
        super().start_heads()
        self.options.start_head(self.bottleneck_net(), self.task)

    def head_rate_parameters(self) -> Iterable[nn.Parameter]:
        options, neck = self.options, self.bottleneck_net().neck
        assert neck is not None
        rate = options.bottleneck_rate
        if rate == "auto":
            # The code then starts as the pretrained feature, which the head's rate would overwrite.
            rate = "backbone" if options.damped and options.queue_init == "probe" else "head"
        slow = set(neck.parameters()) if rate == "backbone" else set()
        return (parameter for parameter in super().head_rate_parameters() if parameter not in slow)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        bottleneck = self.bottleneck_net()
        assert bottleneck.neck is not None
        features, pooled = self.net.backbone.encode(batch.images)
        logits = self.plain_net().head(pooled)
        mean, deviation = bottleneck.neck.distribution(features)
        code = mean + deviation * torch.randn_like(deviation)
        saved, name, other = self._saved_first(logits, bottleneck.head(code))
        terms = {
            "ce": self.ce(saved, batch.labels),
            f"{name}_ce": cross_entropy(other.float(), batch.labels),
        }
        if self.options.kl_weight:
            spread = deviation.exp() if self.options.ib_kl == "released" else deviation
            terms["kl"] = self.options.kl_weight * bottleneck_kl(mean, spread)
        return terms | self.contrasts(batch, logits)

    def validation_logits(self, images: Tensor) -> dict[str, Tensor]:
        bottleneck = self.bottleneck_net()
        assert bottleneck.neck is not None
        features, pooled = self.net.backbone.encode(images)
        coded = bottleneck.head(bottleneck.neck(features))
        saved, name, other = self._saved_first(self.plain_net().head(pooled), coded)
        return {"net": saved, name: other}

    def _saved_first(self, plain: Tensor, coded: Tensor) -> tuple[Tensor, str, Tensor]:
        """The saved head's logits, then the other head's name and logits."""
        return (plain, "bottleneck", coded) if self.net.neck is None else (coded, "plain", plain)
