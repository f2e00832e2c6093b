"""The first half of Concept-Tuning: rare features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.nn.functional import interpolate, linear

from fieldmark.algorithms.base import Batch, Method, Need, Task
from fieldmark.algorithms.bi_tuning import KeyOptions
from fieldmark.models.net import Net
from fieldmark.options import option
from fieldmark.parts import patches
from fieldmark.parts.contrast import l2_normalise, queue_contrast
from fieldmark.parts.copies import untracked_statistics
from fieldmark.parts.patch_matcher import PatchMatcher

PATCH_VIEW_AREA = 0.5  # the views that patches are cut from show at least half of the photo
MAX_RAMP = 50


@dataclass(frozen=True, kw_only=True)
class RareOptions(KeyOptions):
    image_weight: float = option(1.0, "Weight of the contrast of whole images.", at_least=0)
    patch_weight: float = option(1.0, "Weight of the contrast of patches (alpha).", at_least=0)
    contrast_ramp: int | None = option(
        None,
        "Steps over which both weights rise from 0; 0: no ramp, as published. None: a tenth of "
        "the run, at most 50.",
        at_least=0,
    )
    patches: int = option(9, "Patches cut from each image.", at_least=1, at_most=32)
    patch_size: int = option(
        64, "A patch's side in a 224 px image; it scales with the image.", at_least=1, at_most=224
    )
    channels: Literal["supplement", "spread"] = option(
        "supplement",
        "Cut patches at the channels that least separate a class from its rival, or at bands "
        "spread over all channels, as the released code does.",
    )
    patch_batches: Literal["joint", "separate"] = option(
        "joint",
        "Encode all patches in one pass, or each image's nth patch in the nth pass, as the "
        "released code does. Only batch norm tells them apart.",
        legacy="joint",
    )
    match: Literal["pairs", "emd"] = option(
        "pairs", "A key gives its best matched pairs of patches, or one earth mover's similarity."
    )
    negative_classes: int = option(100, "Wrong classes whose patches are negatives.", at_least=1)
    sinkhorn_epsilon: float = option(0.01, "The transport plan's entropy weight.", at_least=1e-4)
    sinkhorn_iterations: int = option(200, "The most iterations for one plan.", at_least=1)

    def ramp_for(self, task: Task) -> int:
        """By default it ends with the learning rates' usual warm-up, before they start to fall."""
        default = min(MAX_RAMP, task.epochs * task.steps_per_epoch // 10)
        return default if self.contrast_ramp is None else self.contrast_ramp


class ConceptTuningRare(Method):
    """Concept-Tuning's first half: contrast patches that show features pre-training neglected.

    Yang, Huang and Wei, "Concept-wise Fine-tuning Matters in Preventing Negative Transfer",
    ICCV 2023 ("Ours 1").
    """

    Options: ClassVar[type[Any]] = RareOptions
    space: ClassVar[Mapping[str, Sequence[Any]]] = {
        "patch_weight": (0.1, 0.5, 1.0, 2.0),
        "patch_size": (32, 48, 64, 96),
    }
    needs: ClassVar[tuple[Need, ...]] = ("feature-map",)
    options: RareOptions
    steps_taken: Tensor

    def __init__(self, net: Net, options: RareOptions, task: Task) -> None:
        super().__init__(net, options, task)
        self.register_buffer("steps_taken", torch.zeros(()))
        if options.image_weight:
            self.views += (None,)  # key
            self.image_queue = options.queue(task, task.classes)
        if options.patch_weight:
            self.views += (PATCH_VIEW_AREA, PATCH_VIEW_AREA)  # query, key
            self.patch_queue = options.queue(task, options.patches, task.classes)
            self.matcher = PatchMatcher(
                match=options.match,
                temperature=options.temperature,
                negative_classes=options.negative_classes,
                epsilon=options.sinkhorn_epsilon,
                iterations=options.sinkhorn_iterations,
            )
        if options.image_weight or options.patch_weight:
            self.key_encoder = options.key_encoder(net, task)

    def setup(self) -> None:
        if self.options.image_weight or self.options.patch_weight:
            self.start_heads()

    def start_heads(self) -> None:
        """The keys are logits, so they mean something only once the head does."""
        net = self.plain_net()
        self.options.start_head(net, self.task)
        self.key_encoder.module.head.load_state_dict(net.head.state_dict())

    def plain_net(self) -> Net:
        """The backbone with the head on its pooled feature: the query encoder."""
        return self.net

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        logits = self.net(batch.images)
        return {"ce": self.ce(logits, batch.labels), **self.contrasts(batch, logits)}

    def contrasts(self, batch: Batch, logits: Tensor) -> dict[str, Tensor]:
        """The image and patch terms, given the plain head's `logits` for the first view."""
        terms = {}
        if self.options.image_weight:
            terms["image"] = self.options.image_weight * self._image_contrast(batch, logits)
        if self.options.patch_weight:
            terms["patch"] = self.options.patch_weight * self._patch_contrast(batch, logits)
        # The contrasts act on logits and outweigh cross-entropy. At full weight from the first
        # step they would lock in the head's initial logits, so they are ramped up.
        steps = max(1, self.options.ramp_for(self.task))
        ramp = ((self.steps_taken + 1) / steps).clamp_max(1).square()
        return {name: ramp * term for name, term in terms.items()}

    def after_step(self) -> None:
        self.steps_taken += 1
        if self.options.image_weight or self.options.patch_weight:
            self.key_encoder.update(self.plain_net())

    def _image_contrast(self, batch: Batch, logits: Tensor) -> Tensor:
        own = l2_normalise(self.key_encoder(batch.views[1]))
        keys, filled = self.image_queue.read()
        self.image_queue.push(own, batch.labels)
        temperature = self.options.temperature
        return queue_contrast(l2_normalise(logits), own, keys, filled, batch.labels, temperature)

    def _patch_contrast(self, batch: Batch, logits: Tensor) -> Tensor:
        query_net, key_net = self.plain_net(), self.key_encoder.module
        query_view, key_view = batch.views[-2:]
        chooser = query_net if self.options.channels == "supplement" else key_net
        with untracked_statistics(self):
            own = self._embed(key_net, self.cut_patches(key_net, key_view, batch.labels))
            queries = self._embed(query_net, self.cut_patches(chooser, query_view, batch.labels))
        keys, filled = self.patch_queue.read()
        self.patch_queue.push(own, batch.labels)
        return self.matcher.loss(queries, own, keys, filled, batch.labels, logits)

    @torch.no_grad()
    def cut_patches(self, net: Net, images: Tensor, labels: Tensor) -> Tensor:
        """(B, n, 3, s, s): the patches that `net` chooses, at a size that it can encode."""
        options, backbone = self.options, net.backbone
        is_supplement = options.channels == "supplement"
        choose = patches.neutral_channel_maps if is_supplement else patches.spread_channel_maps
        features, gaps = channel_gaps(net, images, labels, rivals=1 if is_supplement else 3)
        maps = choose(features, gaps, options.patches)
        side = patches.patch_side(options.patch_size, images.shape[2], backbone.token_size or 16)
        crops = patches.crop_at_peaks(images, maps, side)
        if backbone.any_size:
            return crops
        resized = interpolate(crops.flatten(0, 1), images.shape[2:], mode="bilinear")
        return resized.unflatten(0, crops.shape[:2])

    def _embed(self, net: Net, crops: Tensor) -> Tensor:
        if self.options.patch_batches == "joint":
            return _unit_logits(net, crops)
        return torch.cat([_unit_logits(net, nth) for nth in crops.split(1, dim=1)], 1)


@torch.no_grad()
def channel_gaps(net: Net, images: Tensor, labels: Tensor, rivals: int) -> tuple[Tensor, Tensor]:
    """The map (B, d, h, w), and each channel's weight (B, d) in the true logit's margins."""
    if net.backbone.map_dim == net.backbone.dim:
        features, pooled = net.backbone.encode(images)
        coefficients = patches.gap_coefficients(net.head(pooled), labels, rivals)
        with torch.autocast(images.device.type, enabled=False):  # small gaps need fp32
            return features, coefficients.to(net.head.weight.dtype) @ net.head.weight
    # A layer lies between pooling and the head, so the head's weights do not refer to channels.
    with torch.enable_grad():
        activation, to_map, pooled = net.backbone.encode_for_cam(images)
        logits = net.head(pooled)
        lead = (patches.gap_coefficients(logits, labels, rivals) * logits).sum()
        (gradient,) = torch.autograd.grad(lead, activation)
    return to_map(activation.detach()), to_map(gradient).float().mean((2, 3))


def _unit_logits(net: Net, crops: Tensor) -> Tensor:
    """(B, n, 3, s, s) -> (B, n, C), unit logits. Their gradient reaches the backbone only."""
    features = net.backbone(crops.flatten(0, 1).contiguous(memory_format=torch.channels_last))
    bias = None if net.head.bias is None else net.head.bias.detach()
    logits = linear(features, net.head.weight.detach(), bias)
    return l2_normalise(logits).unflatten(0, crops.shape[:2])
