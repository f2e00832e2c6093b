"""The table of backbone families. To add one, see "Add a backbone family" in docs/backbones.md."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from fieldmark.models.weights import StateDict

# The run settings for weights whose family has no recipe.
TRANSFORMER_RECIPE = {"lr": 3e-5, "head_lr": 1e-3}
CNN_RECIPE = {"lr": 1e-4, "head_lr": 3e-3}


@dataclass(frozen=True, kw_only=True)
class BackboneCard:
    """What fieldmark knows about a family of weights, beyond timm's pretrained config."""

    names: Mapping[str, str] = field(default_factory=dict)  # short name -> timm name
    # These five apply to the short names only.
    repository: str | None = None  # the hub repository of `{name}`; None: timm's weights
    inputs: Mapping[str, Any] = field(default_factory=dict)  # overrides of `InputConfig` fields
    arguments: Mapping[str, Any] = field(default_factory=dict)  # for `timm.create_model`
    larger: Mapping[str, str] = field(default_factory=dict)  # name -> what `auto` may move up to
    text_tokens: int = 0  # the input length of the SigLIP text tower in `repository`; 0: none

    pattern: str | None = None  # a regular expression for timm names that belong to the family
    dropped: str | None = None  # a regular expression for a weights file's keys to leave unread
    remap: Callable[[StateDict], StateDict] | None = None  # a weights file's keys -> timm's
    recipe: Mapping[str, Any] | None = None  # default run settings
    tuning_gain: float = 0.35  # the share of the held-out Brier score that fine-tuning removes
    recipe_is_for_cnns: bool = False  # members with attention blocks get TRANSFORMER_RECIPE instead


def _rename(weights: StateDict, renames: Mapping[str, str]) -> StateDict:
    """Apply each regular expression in turn, then join query, key and value into timm's `qkv`."""
    renamed = {}
    for key, value in weights.items():
        for pattern, replacement in renames.items():
            key = re.sub(pattern, replacement, key)
        renamed[key] = value
    for query in [key for key in renamed if ".q_proj." in key]:
        parts = [query.replace("q_proj", part) for part in ("q_proj", "k_proj", "v_proj")]
        if all(part in renamed for part in parts):
            renamed[query.replace("q_proj", "qkv")] = torch.cat([renamed.pop(key) for key in parts])
    return renamed


def _remap_dinov2(weights: StateDict) -> StateDict:
    """Take the keys of transformers' `Dinov2Model`, and of the authors' own files."""
    renames = {
        r"^embeddings\.(cls_token|mask_token)": r"\1",
        r"^embeddings\.position_embeddings": "pos_embed",
        r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
        r"^encoder\.layer": "blocks",
        r"attention\.output\.dense": "attn.proj",
        r"attention\.attention\.([qkv])(uery|ey|alue)": r"attn.\1_proj",
        r"attention\.([qkv]_proj)": r"attn.\1",  # these two since transformers 5
        r"attention\.o_proj": "attn.proj",
        r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
        r"^layernorm": "norm",
    }
    renamed = _rename(weights, renames)
    renamed.pop("mask_token", None)
    return renamed


def _remap_siglip(weights: StateDict) -> StateDict:
    """Take the keys of transformers' `SiglipModel` and `SiglipVisionModel`."""
    renames = {
        r"^vision_model\.": "",
        r"^embeddings\.patch_embedding": "patch_embed.proj",
        r"^embeddings\.position_embedding\.weight": "pos_embed",
        r"^encoder\.layers": "blocks",
        r"self_attn": "attn",
        r"out_proj": "proj",
        r"layer_norm(\d)": r"norm\1",
        r"^post_layernorm": "norm",
        r"^head\.probe": "attn_pool.latent",
        r"^head\.attention": "attn_pool",
        r"^head\.layernorm": "attn_pool.norm",
        r"^head\.mlp": "attn_pool.mlp",
    }
    renamed = _rename(weights, renames)
    if "pos_embed" in renamed and renamed["pos_embed"].ndim == 2:
        renamed["pos_embed"] = renamed["pos_embed"][None]
    for kind in ("weight", "bias"):
        if (joined := renamed.pop(f"attn_pool.in_proj_{kind}", None)) is not None:
            query, key_and_value = joined.tensor_split([len(joined) // 3])
            renamed |= {f"attn_pool.q.{kind}": query, f"attn_pool.kv.{kind}": key_and_value}
    return renamed


_TOP_BLOCKS = {"blocks": 2, "cached_views": 2, "epochs": 8, "head_lr": 1e-3}

CARDS = {
    "dinov2": BackboneCard(
        names={
            "dinov2-small": "vit_small_patch14_dinov2.lvd142m",
            "dinov2-base": "vit_base_patch14_dinov2.lvd142m",
            "dinov2-large": "vit_large_patch14_dinov2.lvd142m",
        },
        repository="facebook/{name}",
        inputs={"size": 224},
        larger={"dinov2-small": "dinov2-base"},
        pattern="dinov2",
        remap=_remap_dinov2,
        recipe=_TOP_BLOCKS | {"lr": 2e-4},
    ),
    # No pattern: timm's own names keep its average pooling and the recipe that stored runs have.
    "dinov3": BackboneCard(
        names={
            "dinov3-small": "vit_small_patch16_dinov3.lvd1689m",
            "dinov3-base": "vit_base_patch16_dinov3.lvd1689m",
            "dinov3-large": "vit_large_patch16_dinov3.lvd1689m",
        },
        arguments={"global_pool": "token"},
        larger={"dinov3-small": "dinov3-base"},
        recipe=_TOP_BLOCKS | {"lr": 2e-4},
    ),
    "siglip2": BackboneCard(
        names={"siglip2-base": "vit_base_patch16_siglip_224.v2_webli"},
        repository="google/{name}-patch16-224",
        # The authors' resampling and activation. timm has bicubic and the exact GELU.
        inputs={"interpolation": "bilinear"},
        arguments={"act_layer": "gelu_tanh"},
        text_tokens=64,
        dropped=r"text_model\.|logit_(scale|bias)$",
        remap=_remap_siglip,
        recipe=_TOP_BLOCKS | {"lr": 5e-5},
        tuning_gain=0.15,
    ),
    # Weights from timm's training procedures A1 to A3 have several times the norm of
    # torchvision's, so they need larger learning rates.
    "timm-a1-a3": BackboneCard(
        pattern=r"\.a(1h?|2|3)_", recipe={"lr": 1e-3, "head_lr": 1e-2}, recipe_is_for_cnns=True
    ),
}


def short_names() -> dict[str, BackboneCard]:
    """Every short name, with its family's card."""
    return {name: card for card in CARDS.values() for name in card.names}


def find_card(name: str) -> BackboneCard:
    """The card that lists `name`, else the first whose pattern is in it, else an empty one."""
    matching = (card for card in CARDS.values() if card.pattern and re.search(card.pattern, name))
    return short_names().get(name) or next(matching, BackboneCard())


def default_recipe(name: str, is_transformer: bool) -> Mapping[str, Any]:
    """The default run settings for the weights called `name`."""
    card = find_card(name)
    if card.recipe is None or (card.recipe_is_for_cnns and is_transformer):
        return TRANSFORMER_RECIPE if is_transformer else CNN_RECIPE
    return card.recipe
