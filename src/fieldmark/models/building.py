"""From a spec to a timm model, and from that to a `Backbone`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from warnings import catch_warnings

import timm
from timm.layers import Conv2dSame
from timm.layers.pool2d_same import MaxPool2dSame
from timm.models import ResNet
from torch import nn

from fieldmark.errors import FieldmarkError
from fieldmark.models.backbone import Backbone
from fieldmark.models.names import Architecture, describe
from fieldmark.models.spec import BackboneSpec
from fieldmark.models.structure import trace_structure

MIN_SIZE, MAX_SIZE = 16, 2048  # input sides, in pixels

# The timm modules whose models take `dynamic_img_size`, and those that take `weight_init="skip"`.
_RESIZABLE_VITS = ("vision_transformer", "vision_transformer_hybrid", "deit", "eva")
_CAN_SKIP_INIT = ("vision_transformer", "vision_transformer_hybrid", "swin_transformer")


def make_spec(architecture: str, size: int | None) -> BackboneSpec:
    """A spec with a checked size; None means the size that the weights expect."""
    if size is None:
        size = describe(architecture).inputs.size
    if not isinstance(size, int) or not MIN_SIZE <= size <= MAX_SIZE:
        raise FieldmarkError(
            f"The size must be from {MIN_SIZE} to {MAX_SIZE} pixels, not {size!r}."
        )
    return BackboneSpec(architecture, size)


def create_model(
    spec: BackboneSpec, *, skip_init: bool = False, **arguments: Any
) -> tuple[Any, BackboneSpec]:
    """The timm model, and the spec with its size rounded to whole tokens.

    `skip_init` may leave parameters uninitialised, for a caller that loads all of them.
    """
    architecture = describe(spec.architecture)
    settings = {**architecture.arguments, **arguments}
    if skip_init and _timm_module(architecture) in _CAN_SKIP_INIT:
        settings["weight_init"] = "skip"
    if _timm_module(architecture) in _RESIZABLE_VITS:
        settings |= {"img_size": spec.size, "dynamic_img_size": True}
    elif architecture.config["fixed_input_size"]:
        settings["img_size"] = (spec.size, spec.size)
    # timm's resizing of Swin's tables sets off warnings about torch's internals.
    with _as_size_error(spec, when="img_size" in settings), catch_warnings(action="ignore"):
        model = timm.create_model(architecture.timm_name, **settings)
    token = _token_size(model)
    if token and spec.size % token:
        tokens = min(max(1, (spec.size + token // 2) // token), MAX_SIZE // token)
        return create_model(replace(spec, size=tokens * token), skip_init=skip_init, **arguments)
    if architecture.checkpoint_format and architecture.checkpoint_format.same_padding:
        _pad_same(model)
    return model, spec


def wrap_model(model: Any, spec: BackboneSpec, *, has_classifier: bool = False) -> Backbone:
    """Take the classifier off `model`, and keep it as the source head if it was trained."""
    architecture = describe(spec.architecture)
    is_resizable_vit = _timm_module(architecture) in _RESIZABLE_VITS
    classifier = model.get_classifier() if has_classifier else None
    model.reset_classifier(0)

    # Tracing at the real size checks that size. Models known to take any are traced at a tiny one.
    token, size = _token_size(model), spec.size
    if type(model) is ResNet:
        size = 32
    elif token and is_resizable_vit:
        size = 2 * token
    with _as_size_error(spec):
        structure = trace_structure(model.eval(), size)

    return Backbone(
        model,
        structure,
        spec,
        replace(architecture.inputs, size=spec.size),
        source_head=_as_linear(classifier, structure.dim),
        token_size=token,
        any_size=is_resizable_vit or not architecture.config["fixed_input_size"],
    ).eval()


@contextmanager
def _as_size_error(spec: BackboneSpec, when: bool = True) -> Iterator[None]:
    """Report a failure inside timm as a wrong size, unless the size is the model's own."""
    try:
        yield
    except (AssertionError, IndexError, RuntimeError, ValueError, ZeroDivisionError) as error:
        own = make_spec(spec.architecture, None).size
        if not when or spec.size == own:
            raise
        raise FieldmarkError(
            f"{spec.architecture} cannot take pictures of {spec.size} px. Use --size {own}."
        ) from error


def _timm_module(architecture: Architecture) -> str:
    return timm.model_entrypoint(architecture.timm_name).__module__.rpartition(".")[2]


def _token_size(model: Any) -> int | None:
    """The patch side of a model that keeps one grid of tokens throughout."""
    embedding = getattr(model, "patch_embed", None)
    if hasattr(model, "num_prefix_tokens") and hasattr(embedding, "feat_ratio"):
        return model.patch_embed.feat_ratio()
    return None


def _pad_same(model: nn.Module) -> None:
    """Pad the strided layers as TensorFlow does. At stride 1 the two ways agree."""
    for name, layer in list(model.named_modules()):
        if type(layer) is nn.MaxPool2d:
            model.set_submodule(name, MaxPool2dSame(layer.kernel_size, layer.stride))
        elif type(layer) is nn.Conv2d and layer.stride != (1, 1) and layer.padding != (0, 0):
            old: Any = layer
            padded = Conv2dSame(
                old.in_channels, old.out_channels, old.kernel_size, old.stride, groups=old.groups
            )
            padded.weight, padded.bias = layer.weight, layer.bias
            model.set_submodule(name, padded)


def _as_linear(classifier: object, dim: int) -> nn.Linear | None:
    """The classifier, if it is one linear map of the pooled feature and was not zeroed."""
    if not isinstance(classifier, nn.Linear | nn.Conv2d):
        return None
    weight = classifier.weight.detach().flatten(1)
    if weight.shape[1] != dim or not weight.any():
        return None
    linear = nn.Linear(dim, len(weight), device="meta")
    linear.weight, linear.bias = nn.Parameter(weight), classifier.bias  # type: ignore[assignment]
    return linear
