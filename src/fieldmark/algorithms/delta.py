"""DELTA: keep the responses of the useful channels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear

from fieldmark.algorithms.base import Batch, Method, Task
from fieldmark.errors import FieldmarkError
from fieldmark.heads.logistic import fit_logistic
from fieldmark.models.backbone import Backbone
from fieldmark.models.net import Net
from fieldmark.options import option
from fieldmark.parts.copies import FrozenCopy, half_squared_norm
from fieldmark.parts.precision import full_precision
from fieldmark.parts.ranks import all_reduce_sum

PUBLISHED_BATCH = 48  # the published weight belongs to a sum over this many photos
SCORING_BATCH = 32
PROBE_L2 = 0.1


@dataclass(frozen=True, kw_only=True)
class DeltaOptions:
    weight: float = option(0.01, "Weight of the feature maps' distance (alpha).", at_least=0)
    head_weight: float = option(0.01, "Pull of the head towards zero (beta).", at_least=0)
    attention: Literal["taylor", "ablate", "uniform"] = option(
        "taylor", "How channels are weighted: by gradient, by zeroing each in turn, or equally."
    )
    attention_photos: int = option(320, "Training photos that score the channels.", at_least=1)
    attention_temperature: float = option(5.0, "Higher gives more even weights.", above=0)


def watched_layers(backbone: Backbone) -> list[nn.Module]:
    """Each tuned stage's last convolution in a batch-norm network; otherwise its last block."""
    is_batch_norm_cnn = backbone.has_batch_norm and not backbone.is_transformer
    layers = []
    for *_, block in backbone.stages():
        if not any(weight.requires_grad for weight in block.parameters()):
            continue
        # Only the block's own children: a shortcut or a squeeze-excite gate lies deeper.
        convolutions = [child for child in block.children() if isinstance(child, nn.Conv2d)]
        layers.append(convolutions[-1] if convolutions and is_batch_norm_cnn else block)
    return layers


@contextmanager
def _hooked(
    layers: Sequence[nn.Module], hook: Callable[[int, Tensor], Tensor | None]
) -> Iterator[None]:
    def call(index: int, layer: nn.Module, inputs: Any, output: Tensor) -> Tensor | None:
        return hook(index, output)

    with ExitStack() as handles:
        for index, layer in enumerate(layers):
            handles.enter_context(layer.register_forward_hook(partial(call, index)))
        yield


def _channel_axis(backbone: Backbone, output: Tensor) -> int:
    """Tokens are (B, N, d). Photos are square, so maps are (B, d, s, s) or (B, s, s, d)."""
    if output.ndim == 3 or output.shape[2] != output.shape[3]:
        return -1
    could_be_either = output.shape[1] == output.shape[2]
    return -1 if could_be_either and getattr(backbone.model, "output_fmt", None) == "NHWC" else 1


def responses(
    backbone: Backbone, layers: Sequence[nn.Module], images: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """The pooled feature, and each layer's output with its channels last."""
    outputs: list[Tensor] = []

    def keep(index: int, output: Tensor) -> None:
        if not isinstance(output, Tensor) or output.ndim not in (3, 4):
            raise FieldmarkError(
                f"The blocks of {backbone.spec.architecture} do not each give one feature map, "
                "which delta needs. Choose another backbone or method."
            )
        # A clone, since the next operation may work in place.
        outputs.append(output.clone().movedim(_channel_axis(backbone, output), -1))

    with _hooked(layers, keep):
        return backbone(images), outputs


@full_precision
def response_distance(tuned: Tensor, original: Tensor, attention: Tensor) -> Tensor:
    """One layer's share of Omega, as a batch mean. Channels are last; `attention` sums to 1."""
    by_channel = (tuned - original).square().mean(tuple(range(tuned.ndim - 1)))
    return len(attention) / 2 * (attention @ by_channel)


def attention_from(scores: Tensor, temperature: float) -> Tensor:
    spread = scores.std(correction=0).clamp_min(torch.finfo(scores.dtype).tiny)
    return (scores - scores.mean()).div(spread * temperature).softmax(0)


class Delta(Method):
    """DELTA: keep the feature maps near a frozen copy's, most of all in the useful channels.

    Li et al., "DELTA: Deep Learning Transfer using Feature Map with Attention for Convolutional
    Networks", ICLR 2019.
    """

    Options = DeltaOptions
    space: ClassVar = {"weight": (1e-4, 1e-3, 1e-2)}
    weight_decay = False
    needs_pixels = True  # `stages()` of a split backbone would group the blocks differently

    options: DeltaOptions
    attention: Tensor  # the layers' weights, end to end

    def __init__(self, net: Net, options: DeltaOptions, task: Task) -> None:
        super().__init__(net, options, task)
        self.original = FrozenCopy(net.backbone)
        self.layers = watched_layers(net.backbone)
        copies = dict(zip(net.backbone.modules(), self.original.module.modules(), strict=True))
        self.original_layers = [copies[layer] for layer in self.layers]
        if not self.layers:
            raise FieldmarkError(
                "delta found no trainable stage in this backbone, so it would keep nothing. "
                "Tune at least one block, or choose another backbone or method."
            )
        blank = torch.zeros(1, 3, task.image_size, task.image_size)
        _, outputs = responses(self.original.module, self.original_layers, blank)
        self.widths = [output.shape[-1] for output in outputs]
        self.register_buffer("attention", torch.cat([torch.ones(d) / d for d in self.widths]))

    def setup(self) -> None:
        if self.options.attention == "uniform":
            return
        photos = self.task.train
        features = photos.encode(self.original)
        probe = fit_logistic(features, photos.labels, self.task.classes, PROBE_L2)
        chosen = torch.randperm(len(photos))[: self.options.attention_photos].tolist()
        importance = torch.zeros_like(self.attention)
        for batch in photos.batches(SCORING_BATCH, chosen):
            importance += self.channel_importance(batch, *probe)
        # Ranks may differ by rounding. Summing makes them agree; `attention_from` ignores scale.
        scores = all_reduce_sum(importance).split(self.widths)
        temperature = self.options.attention_temperature
        self.attention.copy_(torch.cat([attention_from(score, temperature) for score in scores]))

    def channel_importance(self, batch: Batch, weight: Tensor, bias: Tensor) -> Tensor:
        """For each channel, how much a probe's summed cross-entropy rises when it is zeroed."""

        def loss(gates: Tensor) -> Tensor:
            def gate(index: int, output: Tensor) -> Tensor:
                axis = _channel_axis(self.original.module, output)
                gated = output.movedim(axis, -1) * gates.split(self.widths)[index]
                return gated.movedim(-1, axis)

            with _hooked(self.original_layers, gate):
                logits = linear(self.original(batch.images).float(), weight, bias)
            return cross_entropy(logits, batch.labels, reduction="sum")

        gates = torch.ones_like(self.attention)
        if self.options.attention == "taylor":
            with torch.enable_grad():  # a gate's gradient is its channel's sum of F * dCE/dF
                return -torch.autograd.grad(loss(gates.requires_grad_()), gates)[0]
        channels = torch.arange(len(gates), device=gates.device)
        ablated = [loss(gates.masked_fill(channels == zeroed, 0)) for zeroed in channels]
        return torch.stack(ablated) - loss(gates)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        features, tuned = responses(self.net.backbone, self.layers, batch.images)
        _, original = responses(self.original.module, self.original_layers, batch.images)
        distances = map(response_distance, tuned, original, self.attention.split(self.widths))
        return {
            "ce": self.ce(self.net.head(features), batch.labels),
            "maps": self.options.weight * PUBLISHED_BATCH * torch.stack([*distances]).sum(),
            "head": self.options.head_weight * half_squared_norm(self.net.head.parameters()),
        }
