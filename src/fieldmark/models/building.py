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
from fieldmark.models.anatomy import probe
from fieldmark.models.backbone import Backbone
from fieldmark.models.names import Architecture, describe
from fieldmark.models.spec import BackboneSpec, InputConfig

SMALLEST, LARGEST = 16, 2048  # input sides, in pixels

# The timm modules whose models take `dynamic_img_size`.
_RESIZABLE_VITS = ("vision_transformer", "vision_transformer_hybrid", "deit", "eva")


def spec_for(architecture: str, size: int | None) -> BackboneSpec:
    if size is None:
        size = describe(architecture).config["input_size"][-1]
    if not isinstance(size, int) or not SMALLEST <= size <= LARGEST:
        raise FieldmarkError(f"The size must be from {SMALLEST} to {LARGEST} pixels, not {size!r}.")
    return BackboneSpec(architecture, size)


def create(spec: BackboneSpec, **arguments: Any) -> tuple[Any, BackboneSpec]:
    """The timm model, and the spec with its size rounded to whole tokens."""
    architecture = describe(spec.architecture)
    settings = {**architecture.arguments, **arguments}
    if _is_resizable_vit(architecture):
        settings |= {"img_size": spec.size, "dynamic_img_size": True}
    elif architecture.config["fixed_input_size"]:
        settings["img_size"] = (spec.size, spec.size)
    # timm's resizing of Swin's tables sets off warnings about torch's internals.
    with _blaming_size(spec, when="img_size" in settings), catch_warnings(action="ignore"):
        model = timm.create_model(architecture.timm_name, **settings)
    token = _token_size(model)
    if token and spec.size % token:
        tokens = min(max(1, (spec.size + token // 2) // token), LARGEST // token)
        return create(replace(spec, size=tokens * token), **arguments)
    if architecture.origin and architecture.origin.same_padding:
        _pad_same(model)
    return model, spec


def assemble(model: Any, spec: BackboneSpec, *, has_classifier: bool = False) -> Backbone:
    """Take the classifier off `model`, and keep it as the source head if it was trained."""
    architecture = describe(spec.architecture)
    config, is_resizable_vit = architecture.config, _is_resizable_vit(architecture)
    classifier = model.get_classifier() if has_classifier else None
    model.reset_classifier(0)

    # A model that is known to take every size gets a tiny picture. For others, this is the test.
    token, size = _token_size(model), spec.size
    if type(model) is ResNet:
        size = 32
    elif token and is_resizable_vit:
        size = 2 * token
    with _blaming_size(spec):
        anatomy = probe(model.eval(), size)

    inputs = InputConfig(
        size=spec.size,
        mean=tuple(map(float, config["mean"])),
        std=tuple(map(float, config["std"])),
        interpolation=config["interpolation"],
    )
    return Backbone(
        model,
        anatomy,
        spec,
        inputs,
        source_head=_as_linear(classifier, anatomy.dim),
        token_size=token,
        any_size=is_resizable_vit or not config["fixed_input_size"],
    ).eval()


@contextmanager
def _blaming_size(spec: BackboneSpec, when: bool = True) -> Iterator[None]:
    try:
        yield
    except (AssertionError, IndexError, RuntimeError, ValueError, ZeroDivisionError) as error:
        own = spec_for(spec.architecture, None).size
        if not when or spec.size == own:
            raise
        raise FieldmarkError(
            f"{spec.architecture} cannot take pictures of {spec.size} px. Use --size {own}."
        ) from error


def _is_resizable_vit(architecture: Architecture) -> bool:
    constructor = timm.model_entrypoint(architecture.timm_name)
    return constructor.__module__.rpartition(".")[2] in _RESIZABLE_VITS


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
