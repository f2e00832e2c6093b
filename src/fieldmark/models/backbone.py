"""One interface to every timm model."""

from collections.abc import Callable, Collection
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import groupby
from math import sqrt
from typing import Any, NamedTuple, Self

import torch
from timm.models import Eva, ResNet, VisionTransformer
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fieldmark.errors import FieldmarkError
from fieldmark.models.cards import short_names
from fieldmark.models.class_token import class_token_feature, has_shortcut
from fieldmark.models.names import BackboneSpec
from fieldmark.models.structure import ModelStructure, as_map


class Encoded(NamedTuple):
    """What `Backbone.encode` returns."""

    map: Tensor  # (B, map_dim, h, w)
    pooled: Tensor  # (B, dim)


class Backbone(nn.Module):
    """A timm model without its classifier. A method finds it at `net.backbone`.

    Attributes:
        dim: The width of the pooled feature.
        depth: The number of residual or transformer blocks.
        has_map: Whether there is a spatial feature map, which `encode` needs.
        inputs: The `size`, `mean`, `std` and `interpolation` that the weights expect.
        source_head: The classifier from pre-training, or None.
        origin: The `repository`, `revision` and `licence` of the weights; empty if unknown.

    Example:
        >>> features = backbone(images)  # (B, 3, H, W) -> (B, dim)
    """

    source_head: nn.Linear | None  # not a submodule: never saved, moved or trained from here

    def __init__(
        self,
        model: nn.Module,
        structure: ModelStructure,
        spec: BackboneSpec,
        source_head: nn.Linear | None,
    ) -> None:
        super().__init__()
        self.model: Any = model
        self.spec = spec
        self.inputs = spec.inputs
        self.origin: dict[str, Any] = {}
        self.token_size = structure.token_size
        self.any_size = structure.any_size
        self.dim = structure.dim
        self.map_dim = structure.map_dim
        self.has_map = structure.layout is not None
        self.pool_is_map_mean = structure.pool_is_map_mean
        self.is_transformer = structure.is_transformer
        self.depth = len(structure.blocks)
        self.structure = structure
        self._trained: list[str] | None = None  # module names; None until `freeze`
        self.__dict__["source_head"] = source_head

    @property
    def has_batch_norm(self) -> bool:
        return any(isinstance(module, _BatchNorm) for module in self.modules())

    @property
    def can_split(self) -> bool:
        """Whether `split` can cut between blocks."""
        if type(self.model) is Eva:
            # Under timm's names it stays whole, as the checkpoints of stored runs have it.
            return self.spec.architecture in short_names()
        return type(self.model) in (ResNet, VisionTransformer)

    def forward(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) -> (B, dim)."""
        if not self.spec.patches and has_shortcut(self.model):
            return class_token_feature(self.model, images)
        return self._pool(self.model.forward_features(images))

    def with_patches(self) -> "Backbone | None":
        """A view whose feature also has the mean patch token; None without a class token."""
        if self.spec.patches or not self._has_class_token():
            return None
        wide = self._derive(self.model, replace(self.structure, dim=self.dim + self.map_dim))
        wide.spec = replace(self.spec, patches=True)
        return wide

    def encode(self, images: Tensor) -> Encoded:
        """Return the last feature map (B, d, h, w) and the pooled feature (B, dim), from one pass.

        Raises:
            FieldmarkError: If the model has no feature map; see `has_map`.

        Example:
            >>> feature_map, pooled = backbone.encode(images)
        """
        features = self.model.forward_features(images)
        pooled = self._pool(features)
        if self.structure.layout == "NLC" and getattr(self.model, "fc_norm", None) is not None:
            features = self.model.fc_norm(features)  # such a ViT has its final norm after pooling
        return Encoded(self._to_map(images, features)(features), pooled)

    def encode_for_cam(self, images: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor], Tensor]:
        """Encode (B, 3, H, W) `images` for Grad-CAM, even in a frozen backbone.

        Returns:
            A late activation, a function that shapes it or its gradient into (B, d, h, w), and
            the pooled feature, which has a gradient at every position of the activation.

        Example:
            >>> activation, to_map, pooled = backbone.encode_for_cam(images)
            >>> gradient = to_map(torch.autograd.grad(pooled[:, 0].sum(), activation)[0])
        """
        if self._has_class_token():
            # The last block's patch outputs never reach the class token; its inputs do.
            seen: list[Tensor] = []
            last = self.model.get_submodule(self.structure.blocks[-1])
            with last.register_forward_pre_hook(lambda _, args: seen.append(_with_grad(args[0]))):
                features = self.model.forward_features(images)
            activation = seen[0]
        else:
            activation = features = _with_grad(self.model.forward_features(images))
        return activation, self._to_map(images, features), self._pool(features)

    def stages(self) -> list[list[nn.Module]]:
        """Return the blocks in up to four groups: the model's own stages, or else equal parts.

        Example:
            >>> last_block = backbone.stages()[-1][-1]
        """
        names = self.structure.blocks
        groups = [list(group) for _, group in groupby(names, lambda name: name.rpartition(".")[0])]
        if len(groups) == 1:
            groups = [[name] for name in names]
        count = min(4, len(groups))
        stages: list[list[nn.Module]] = [[] for _ in range(count)]
        for index, group in enumerate(groups):
            stages[index * count // len(groups)] += map(self.model.get_submodule, group)
        return stages

    def freeze(self, blocks: int) -> None:
        """Train only the last `blocks` blocks and what follows. The rest stays in eval mode.

        Example:
            >>> backbone.freeze(2)
        """
        _, self._trained = self.structure.cut(blocks)
        self.requires_grad_(False)
        for name in self._trained:
            self.model.get_submodule(name).requires_grad_(True)
        self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        super().train(mode and self._trained is None)
        self.training = mode
        for name in self._trained or ():
            self.model.get_submodule(name).train(mode)
        return self

    def split(self, blocks: int) -> "tuple[nn.Module, Backbone] | None":
        """Cut before the last `blocks` blocks, as `freeze` does, so the prefix can be cached.

        Returns:
            `(prefix, top)`, or None if this model cannot be cut there. Both share their layers
            with this backbone, and `top`'s state dict is a part of this one's, under the same keys.

        Example:
            >>> prefix, top = backbone.split(2)
            >>> features = top(prefix(images))  # equals backbone(images)
        """
        if blocks == 0:
            structure = ModelStructure(
                dim=self.dim, is_transformer=self.is_transformer, token_size=self.token_size
            )
            return self, self._derive(_IdentityModel(), structure)
        if not self.can_split:
            return None
        before, after = self.structure.cut(blocks)
        tail = _without(self.model, before)
        tail._parameters = dict.fromkeys(tail._parameters)  # drops class and position tokens
        if type(tail) is Eva:
            grid = self.model.patch_embed.grid_size
            tail.__dict__["_pos_embed"] = partial(_with_rotary_embedding, self.model.rope, grid)
        kept = self.structure.blocks[-blocks:]
        order = self.structure.order[self.structure.order.index(kept[0]) :]
        top = self._derive(tail, replace(self.structure, blocks=kept, order=order, any_size=False))
        return _Prefix(_without(self.model, after)), top

    def _has_class_token(self) -> bool:
        is_token = getattr(self.model, "global_pool", None) == "token"
        return is_token and self.structure.prefix_tokens > 0

    def _pool(self, features: Tensor) -> Tensor:
        pooled = self.model.forward_head(features)
        if self.spec.patches and self.has_map:
            return torch.cat([pooled, features[:, self.structure.prefix_tokens :].mean(1)], dim=1)
        return pooled

    def _derive(self, model: nn.Module, structure: ModelStructure) -> "Backbone":
        top = Backbone(model, structure, self.spec, self.source_head)
        top.training, top.origin = self.training, self.origin
        return top

    def _to_map(self, images: Tensor, features: Tensor) -> Callable[[Tensor], Tensor]:
        layout = self.structure.layout
        if layout is None:
            raise FieldmarkError(
                f"{self.spec.architecture} gives no feature map. Choose another --backbone."
            )
        grid = (0, 0)
        if layout == "NLC":
            tokens = features.shape[1] - self.structure.prefix_tokens
            aspect = images.shape[2] / images.shape[3] if images.ndim == 4 else 1
            rows = round(sqrt(tokens * aspect))
            grid = (rows, tokens // rows)
        return partial(as_map, layout=layout, grid=grid)


class _Prefix(nn.Module):
    """The frozen part of a split backbone."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model.forward_features(images)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)


class _IdentityModel(nn.Module):
    """The empty top of a fully frozen backbone, with the interface of a timm model."""

    def forward_features(self, pooled: Tensor) -> Tensor:
        return pooled

    forward_head = forward_features


class _Skip(nn.Module):
    """An identity that also takes a block's keyword arguments."""

    def forward(self, features: Tensor, **_: Any) -> Tensor:
        return features


def _with_rotary_embedding(
    rope: Any, grid: tuple[int, int], tokens: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Eva's `_pos_embed` for cached tokens (B, N, D), whose shape no longer shows their grid."""
    return tokens, None if rope is None else rope.get_embed(shape=grid)


def _without(module: nn.Module, names: Collection[str]) -> nn.Module:
    """A view of `module` that skips the named layers and shares the others."""
    view = copy(module)
    view._modules = dict(module._modules)
    for name, child in module.named_children():
        inside = [path.removeprefix(f"{name}.") for path in names if path.startswith(f"{name}.")]
        if name in names:
            view._modules[name] = _Skip()
        elif inside:
            view._modules[name] = _without(child, inside)
    return view


def _with_grad(activation: Tensor) -> Tensor:
    return activation.requires_grad_() if torch.is_grad_enabled() else activation
