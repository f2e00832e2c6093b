"""How fast this machine runs a backbone, and so how long each stage would take."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fieldmark.engine.runtime import Runtime
from fieldmark.heads.selection import MAX_COMPARED_LOGITS
from fieldmark.models.backbone import Backbone
from fieldmark.models.devices import inference_batch_size, split_if_out_of_memory, to_device
from fieldmark.models.net import Net
from fieldmark.models.onednn import fast_linear_layers

_STAGE_SECONDS, _EPOCH_SECONDS = 3.0, 0.3  # for loading weights and writing files

_CPU_FLOPS, _GPU_FLOPS = 3e10, 1e12  # of a laptop
_SOFTMAX_FLOPS = 2000  # what one logit costs in trying all temperatures, as if in a product


class Speed(NamedTuple):
    """Seconds a photo."""

    frozen: float  # through the frozen blocks, if their output can be cached
    forward: float  # through the rest
    step: float  # through the rest and back
    cached_bytes: int = 0  # of one view


def measure_speed(backbone: Backbone, blocks: int, batch_size: int, runtime: Runtime) -> Speed:
    """Time noise through `backbone`, whose top blocks are of no use for training afterwards."""
    to_device(backbone.eval(), runtime.device)
    backbone.freeze(blocks)
    frozen, top = backbone.split(blocks) or (nn.Identity(), backbone)
    side, count = backbone.inputs.size, inference_batch_size(runtime.device)
    images = torch.randn(count, side, side, 3, device=runtime.device).permute(0, 3, 1, 2)
    # On a GPU, or in bf16, the first pass of a shape can take twice as long as the next. A CPU in
    # fp32 loses far less, so two photos are enough to warm it up.
    warm_up = None if runtime.bf16 or runtime.device.type != "cpu" else 2

    def timed(function: Callable[[Tensor], Tensor], inputs: Tensor) -> tuple[float, Tensor]:
        for rows in (inputs[:warm_up], inputs):
            started = time.perf_counter()
            with runtime.autocast():
                output = function(rows)
            output.sum().item()  # waits for the device
        return (time.perf_counter() - started) / len(inputs), output

    def step(inputs: Tensor) -> Tensor:
        features = top(inputs)
        features.mean().backward()
        return features

    with torch.no_grad():
        with nullcontext() if runtime.bf16 else fast_linear_layers(runtime.device):  # as `Encoder`
            to_cache, cached = timed(partial(split_if_out_of_memory, frozen), images)
        forward, _ = timed(partial(split_if_out_of_memory, top), cached.float())
    top.train()
    batch = cached.float()[torch.arange(batch_size, device=runtime.device) % count]
    return Speed(to_cache, forward, timed(step, batch)[0] if blocks else 0.0, 2 * cached[0].numel())


def photos_per_second(net: Net, device: torch.device) -> float:
    """How fast `net` runs here as `predict` runs it, in fp32. Decoding is left out."""
    to_device(net.eval(), device)
    side, count = net.backbone.inputs.size, inference_batch_size(device)
    images = torch.zeros(count, side, side, 3, device=device).permute(0, 3, 1, 2)
    with torch.no_grad(), fast_linear_layers(device):
        for rows in (images[: 2 if device.type == "cpu" else None], images):
            started = time.perf_counter()
            split_if_out_of_memory(net, rows).sum().item()  # waits for the device
    return count / (time.perf_counter() - started)


def lda_seconds(photos: int, features: int, classes: int) -> float:
    """For choosing, fitting and calibrating LDA on two widths, on the CPU."""
    folds, held_out = min(5, 1 + 8000 / photos), max(min(photos, 2000), photos / 5)
    covariances = (folds + 1) * 4 * photos * features**2 + 10 * min(photos, features) * features**2
    fits = (10 * folds + 2) * 8 * classes * features * (features + 256)
    scoring = (10 * min(held_out * classes, MAX_COMPARED_LOGITS) + 3 * held_out * classes) * (
        4 * features + _SOFTMAX_FLOPS
    )
    return (covariances + fits + scoring) / _CPU_FLOPS


def solve_seconds(photos: int, features: int, classes: int, on_gpu: bool = False) -> float:
    """For one whitened logistic head.

    L-BFGS evaluates its objective about 45 times on the device, at 6 N D C operations forward and
    back. The eigendecomposition, on the CPU, takes about 10 D^3.
    """
    iterations = 45 * 6 * photos * features * classes / (_GPU_FLOPS if on_gpu else _CPU_FLOPS)
    return iterations + 10 * features**3 / _CPU_FLOPS


def default_final_epochs(epochs: int) -> int:
    """Of the last fine-tuning, with the validation photos, after one of `epochs`."""
    return max(1, epochs // 3)


@dataclass(frozen=True, kw_only=True)
class CostModel:
    """The seconds that each stage would take on these photos."""

    train: int  # photos
    val: int
    folds: int = 1  # that a fine-tuning is repeated on
    ranks: int = 1  # processes, which train a fold each at the same time
    has_final: bool = True  # whether a last fine-tuning adds the validation photos
    cache_bytes: float = math.inf
    solve: float = 0  # for one logistic head
    lda: float = 0  # for a whole choice among LDA heads

    @property
    def photos(self) -> int:
        return self.train + self.val

    def probe(self, speed: Speed, missing: float) -> float:
        """With LDA alone, and `missing` photos' features not yet in the store."""
        # The mean of the patches needs the whole last block, which the timed pass can skip.
        encoding = 1.08 * (speed.frozen + speed.forward) * missing
        return encoding + self.lda + _STAGE_SECONDS

    def logistic(self) -> float:
        """What trying logistic regression adds to the probe. A large set needs fewer folds."""
        return min(6, 2 + 8000 / self.photos) * self.solve

    def rest_of_tuning(self, epochs_done: int, epoch_seconds: float) -> float:
        """If the first fold runs one more epoch, and each other fold as many."""
        epochs = 1 + (self.folds - 1) * (epochs_done + 1.5) + 0.5 * self.folds
        return epochs * epoch_seconds + self.folds * (5 * self.solve + _STAGE_SECONDS)

    def tuning(self, speed: Speed, views: int, epochs: int, stored: int) -> float:
        """With the last fine-tuning. The store has `stored` photos' first view."""
        frozen, forward, step, view_bytes = speed
        needed = view_bytes * self.photos * views
        if needed > self.cache_bytes:  # the rest is decoded and encoded again at every use
            again = 2 * frozen * (1 - self.cache_bytes / needed)
            forward, step = forward + again, step + again
        epoch = step * self.train + forward * self.val + _EPOCH_SECONDS
        scoring = 2 * forward * self.photos + 5 * self.solve + _STAGE_SECONDS
        seconds = frozen * (self.photos * views - stored) + self.folds * scoring
        seconds += math.ceil(self.folds / self.ranks) * epochs * epoch
        if self.has_final:
            a_photo = default_final_epochs(epochs) * step + forward
            seconds += a_photo * self.photos + self.solve + _STAGE_SECONDS
        return seconds

    def most_epochs(self, speed: Speed, views: int, epochs: range, stored: int, left: float) -> int:
        """The most of `epochs` whose `tuning` fits the seconds that are `left`; 0 if none does."""
        return max((n for n in epochs if self.tuning(speed, views, n, stored) <= left), default=0)

    def final_epochs(self, speed: Speed, epoch_seconds: float, seconds_left: float) -> int:
        """As many as fit, where an epoch without the validation photos took `epoch_seconds`."""
        epoch = epoch_seconds * self.photos / self.train + _EPOCH_SECONDS
        encoding = epoch * speed.forward / max(speed.step, speed.forward)
        return max(0, math.floor((seconds_left - encoding - self.solve - _STAGE_SECONDS) / epoch))
