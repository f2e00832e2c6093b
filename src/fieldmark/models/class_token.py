"""A ViT's class-token feature, without the rows of the last block that nothing reads."""

from typing import Any

import torch
from timm.layers import Attention
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention


def has_shortcut(model: Any) -> bool:
    """Whether `class_token_feature` is valid now; a method may hook or replace a layer later."""
    if type(model) is not VisionTransformer or model.global_pool != "token":
        return False
    block: Any = model.blocks[-1]
    return (
        type(block) is Block
        and type(block.attn) is Attention
        and type(block.attn.qkv) is nn.Linear
        and type(block.attn.k_norm) is nn.Identity
        and getattr(block.attn, "gate", None) is None
        and not any(
            module._forward_hooks or module._forward_pre_hooks
            for module in (model.blocks, model.norm, *block.modules())
        )
    )


def class_token_feature(model: Any, images: Tensor) -> Tensor:
    """Equals `model(images)` where `has_shortcut(model)`."""
    tokens = model.norm_pre(model.patch_drop(model._pos_embed(model.patch_embed(images))))
    *blocks, last = model.blocks
    for block in blocks:
        tokens = block(tokens)
    row = tokens[:, :1] + last.drop_path1(last.ls1(_first_row(last.attn, last.norm1(tokens))))
    row = row + last.drop_path2(last.ls2(last.mlp(last.norm2(row))))
    return model.forward_head(model.norm(row))


def _first_row(attention: Any, tokens: Tensor) -> Tensor:
    """(B, N, D) -> (B, 1, D), the first token's attention output.

    With one query, no token needs projecting: q.(Kx) = (K'q).x, and a weighted mean of the Vx is V
    times that mean of the x. The key bias shifts all scores alike, which the softmax cancels.
    """
    heads = attention.num_heads
    to_query, to_key, to_value = attention.qkv.weight.chunk(3)
    bias = attention.qkv.bias
    query_bias, _, value_bias = (None, None, None) if bias is None else bias.chunk(3)

    query = linear(tokens[:, 0], to_query, query_bias).unflatten(1, (heads, -1))  # (B, H, d)
    query = torch.einsum("bhd,hdc->bhc", query, to_key.unflatten(0, (heads, -1)))  # (B, H, D)
    tokens = tokens[:, None].to(query.dtype)
    query = query[:, None].contiguous()
    means = scaled_dot_product_attention(query, tokens, tokens, scale=attention.scale)[:, 0]
    row = torch.einsum("bhc,hdc->bhd", means, to_value.unflatten(0, (heads, -1))).flatten(1)
    if value_bias is not None:
        row = row + value_bias
    return attention.proj_drop(attention.proj(attention.norm(row[:, None])))
