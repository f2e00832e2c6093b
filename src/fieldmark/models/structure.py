"""Find a timm model's blocks and feature map by watching one forward pass."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from math import isqrt
from typing import Any, Literal

import torch
from torch import Tensor, nn

Layout = Literal["NCHW", "NHWC", "NLC"]

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_NOT_A_BLOCK = re.compile(
    "stem|embed|head|sample|merg|pool|pos|cpe|rpe|pre_logits|classifier|final"
)


@dataclass(frozen=True, kw_only=True)
class ModelStructure:
    """The layers and output shapes of a timm model."""

    dim: int  # of the pooled feature
    order: tuple[str, ...] = ()  # the names of all modules that run, in the order they start
    blocks: tuple[str, ...] = ()
    layout: Layout | None = None  # of `forward_features`' output; None if that holds no map
    map_dim: int = 0
    prefix_tokens: int = 0
    pool_is_map_mean: bool = False
    is_transformer: bool = False
    token_size: int | None = None  # a ViT's patch side, in pixels
    any_size: bool = False  # takes other sizes; a ViT, multiples of `token_size`

    def cut(self, blocks: int) -> tuple[list[str], list[str]]:
        """The outermost modules before the last `blocks` blocks, and those from there on."""
        if blocks == 0 or not self.blocks:
            return _outermost(self.order), []
        first = self.blocks[-blocks:][0]
        at = self.order.index(first)
        before = tuple(name for name in self.order[:at] if not first.startswith(f"{name}."))
        return _outermost(before), _outermost(self.order[at:])


def as_map(features: Tensor, layout: Layout, grid: tuple[int, int]) -> Tensor:
    """-> (B, d, h, w). Only tokens need `grid`; their prefix tokens are dropped."""
    if layout == "NLC":
        features = features[:, -grid[0] * grid[1] :].unflatten(1, grid)
    return features if layout == "NCHW" else features.permute(0, 3, 1, 2)


@torch.no_grad()
def trace_structure(model: Any, size: int) -> ModelStructure:
    """Run one blank picture through `model`, which has no classifier and is in eval mode."""
    names = {module: name for name, module in model.named_modules() if name}
    started: dict[str, None] = {}
    with ExitStack() as hooks:
        for module in names:
            hooks.enter_context(
                module.register_forward_pre_hook(lambda m, _: started.setdefault(names[m]))
            )
        features = model.forward_features(torch.zeros(1, 3, size, size))
        if isinstance(features, Tensor):
            # Pool noise: on a constant map, every kind of pooling would look like the mean.
            features = torch.randn(features.shape, generator=torch.Generator().manual_seed(0))
        in_body = set(started)
        pooled = model.forward_head(features)

    found = in_body.intersection(_blocks(model)) or {
        name for module, name in names.items() if name in in_body and type(module) is nn.Conv2d
    }
    blocks = tuple(name for name in started if name in found)
    layout, prefix_tokens = _layout(model, features)
    map_dim, is_mean = 0, False
    if layout:
        side = isqrt(features.shape[1] - prefix_tokens)
        mean = as_map(features, layout, (side, side)).mean((2, 3))
        map_dim = mean.shape[1]
        is_mean = mean.shape == pooled.shape and torch.allclose(mean, pooled, atol=1e-5)
    return ModelStructure(
        dim=pooled.shape[1],
        order=tuple(started),
        blocks=blocks,
        layout=layout,
        map_dim=map_dim,
        prefix_tokens=prefix_tokens,
        pool_is_map_mean=is_mean,
        is_transformer=has_attention_blocks(model),
    )


def has_attention_blocks(model: nn.Module) -> bool:
    """Whether `model` counts as a transformer. Needs no forward pass, and so no real weights."""
    blocks = map(model.get_submodule, _blocks(model))
    return any(hasattr(module, "num_heads") for block in blocks for module in block.modules())


def _blocks(module: nn.Module, path: str = "") -> Iterator[str]:
    """The outermost modules that hold weighted layers and are not a sequence of such modules."""
    for name, child in module.named_children():
        if _NOT_A_BLOCK.search(name):
            continue
        is_stage = hasattr(child, "blocks") or "Stage" in type(child).__name__
        if is_stage or isinstance(child, _CONTAINERS):
            yield from _blocks(child, f"{path}{name}.")
        elif any(weight.ndim > 1 for layer in child.children() for weight in layer.parameters()):
            yield path + name


def _layout(model: Any, features: object) -> tuple[Layout | None, int]:
    """How the map is stored in `features`, and how many tokens come before it."""
    if not isinstance(features, Tensor):
        return None, 0
    if features.ndim == 4:
        declared = getattr(model, "output_fmt", None) == "NHWC"
        evident = features.shape[1] != model.num_features == features.shape[3]
        return "NHWC" if declared or evident else "NCHW", 0
    if features.ndim == 3 and (tokens := features.shape[1]) > 2:
        prefix = getattr(model, "num_prefix_tokens", tokens - isqrt(tokens) ** 2)
        if isqrt(tokens - prefix) ** 2 == tokens - prefix:
            return "NLC", prefix
    return None, 0


def _outermost(names: tuple[str, ...]) -> list[str]:
    """Those not inside another. A module starts before its children, so one pass is enough."""
    kept: list[str] = []
    for name in names:
        if not any(name.startswith(f"{outer}.") for outer in reversed(kept)):
            kept.append(name)
    return kept
