"""Other projects' parameter names, turned into timm's."""

import re

import torch

from fieldmark.models.checkpoints import Weights

_TRANSFORMERS_DINOV2 = {
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^encoder\.layer": "blocks",
    r"attention\.output\.dense": "attn.proj",
    r"attention\.attention": "attn",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"^layernorm": "norm",
}


def to_timm(weights: Weights) -> Weights:
    if "embeddings.cls_token" in weights:
        return _from_transformers_dinov2(weights)
    if "blocks.0.ls1.gamma" in weights:  # DINOv2's own files
        return {key: value for key, value in weights.items() if key != "mask_token"}
    return weights


def _from_transformers_dinov2(weights: Weights) -> Weights:
    renamed = {}
    for key, value in weights.items():
        for pattern, replacement in _TRANSFORMERS_DINOV2.items():
            key = re.sub(pattern, replacement, key)
        renamed[key] = value
    renamed.pop("embeddings.mask_token", None)
    for query in [key for key in renamed if ".query." in key]:
        parts = [query.replace("query", part) for part in ("query", "key", "value")]
        if all(part in renamed for part in parts):
            renamed[query.replace("query", "qkv")] = torch.cat([renamed.pop(key) for key in parts])
    return renamed
