"""How fast this machine runs a backbone."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fieldmark.engine.runtime import Runtime
from fieldmark.models.backbone import Backbone
from fieldmark.models.devices import inference_batch_size, to_device


class Speed(NamedTuple):
    """Seconds a photo."""

    prefix: float  # through the frozen blocks, if their output can be cached
    forward: float  # through the rest
    step: float  # through the rest and back
    cached_bytes: int = 0  # of one view


def measure(backbone: Backbone, blocks: int, batch_size: int, runtime: Runtime) -> Speed:
    """Time noise through `backbone`, which is of no use for training afterwards."""
    to_device(backbone.eval(), runtime.device)
    backbone.freeze(blocks)
    prefix, top = backbone.split(blocks) or (nn.Identity(), backbone)
    side, count = backbone.inputs.size, inference_batch_size(runtime.device)
    images = torch.randn(count, side, side, 3, device=runtime.device).permute(0, 3, 1, 2)
    # On a GPU, or in bf16, the first pass of a shape can take twice as long as the next. A CPU in
    # fp32 loses far less, and a whole pass to warm it would be dear in a short budget.
    prepares_shapes = runtime.bf16 or runtime.device.type != "cpu"

    def timed(function: Callable[[Tensor], Tensor], inputs: Tensor) -> tuple[float, Tensor]:
        for rows in (inputs if prepares_shapes else inputs[:2], inputs):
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
        to_cache, cached = timed(prefix, images)
        forward, _ = timed(top, cached.float())
    top.train()
    batch = cached.float()[torch.arange(batch_size, device=runtime.device) % count]
    learning = timed(step, batch)[0] if blocks else 0.0
    return Speed(to_cache, forward, learning, 2 * cached[0].numel())


def solve_seconds(photos: int, features: int, classes: int) -> float:
    """Roughly, for one whitening and logistic fit on a laptop's CPU."""
    return (270 * photos * features * classes + 10 * features**3) / 3e10
