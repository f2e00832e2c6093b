"""Make a backbone from a name, a weights file or a spec, or describe it without loading it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from warnings import catch_warnings

import timm
import torch
from safetensors import SafetensorError
from timm.layers import Conv2dSame
from timm.layers.pool2d_same import MaxPool2dSame
from timm.models import ResNet
from torch import nn

from fieldmark.data.digests import file_status
from fieldmark.errors import FieldmarkError, truncate_list
from fieldmark.models import hub
from fieldmark.models.backbone import Backbone
from fieldmark.models.cards import default_recipe, find_card, short_names
from fieldmark.models.names import (
    HUB,
    LOCAL_DIR,
    Architecture,
    BackboneSpec,
    InputConfig,
    canonical_architecture,
    canonical_name,
    describe,
    is_file_name,
    local_path,
    tagged_names,
    with_prefix,
)
from fieldmark.models.saved import SavedBackbone, as_description_error, find_saved
from fieldmark.models.self_supervised import FORMATS, detect_format
from fieldmark.models.structure import has_attention_blocks, trace_structure
from fieldmark.models.weights import StateDict, adapt_state_dict, read_state_dict

MIN_SIZE, MAX_SIZE = 16, 2048  # input sides, in pixels

# The timm modules whose models take `dynamic_img_size`, and those that take `weight_init="skip"`.
_RESIZABLE_VITS = ("vision_transformer", "vision_transformer_hybrid", "deit", "eva")
_CAN_SKIP_INIT = ("vision_transformer", "vision_transformer_hybrid", "swin_transformer")


@dataclass(frozen=True, kw_only=True)
class BackboneInfo:
    """What is known of a backbone before its weights are loaded."""

    name: str  # as `canonical_name` gives it
    spec: BackboneSpec
    inputs: InputConfig
    recipe: Mapping[str, Any]  # default run settings
    larger: str | None  # the name of the family's next size
    files: tuple[Path, ...]  # the local files that hold it, if it is not a download
    licence: str | None


def load_backbone(
    name: str, *, architecture: str | None = None, size: int | None = None, pretrained: bool = True
) -> Backbone:
    """Load any name that `--backbone` takes, in eval mode. A plain file needs `architecture`."""
    name, spec, saved = _check_request(name, architecture, size, pretrained)
    if not pretrained:
        return _wrap_model(*_create_model(spec))
    if saved:
        backbone = _from_saved(saved, spec)
    elif is_file_name(name):
        backbone = _from_file(Path(name), spec.architecture, size)
    elif repository := describe(name).repository:
        backbone = _from_file(hub.fetch(name, repository, ["model.safetensors"]), name, size)
    else:
        backbone = _from_timm(spec)
    backbone.origin = _origin(name, saved)
    return backbone


def is_downloaded(name: str) -> bool:
    """Whether `load_backbone(name)` finds its weights on this machine. Makes no request."""
    name = canonical_name(name)
    if is_file_name(name) or name.startswith(LOCAL_DIR):
        return True
    if name.startswith(HUB):
        needed = ([hub.CONFIG], hub.WEIGHTS)
        return all(hub.find_cached(name.removeprefix(HUB), each) for each in needed)
    known = describe(name)
    if known.checkpoint_format:  # its weights come only as a file
        return False
    if known.repository:
        return bool(hub.find_cached(known.repository, ["model.safetensors"]))
    if repository := known.config["hf_hub_id"]:
        filename = known.config["hf_hub_filename"]
        return bool(hub.find_cached(repository, [filename] if filename else hub.WEIGHTS))
    # timm leaves the few weights that have only a URL to `torch.hub`.
    filename = Path(urlparse(known.config["url"] or "").path).name
    return Path(torch.hub.get_dir(), "checkpoints", filename).is_file()


def build_backbone(spec: BackboneSpec) -> Backbone:
    """The architecture, for a caller that loads its state dict. Reads no file and no network."""
    name = canonical_architecture(str(spec.architecture))
    plain = replace(spec, architecture=name, size=_make_spec(name, spec.size).size, patches=False)
    backbone = _wrap_model(*_create_model(plain, skip_init=True))
    return (spec.patches and backbone.with_patches()) or backbone


def resolve_backbone(
    name: str, *, architecture: str | None = None, size: int | None = None, pretrained: bool = True
) -> BackboneInfo:
    """Describe what `load_backbone` would give, with no weights downloaded or random draw.

    It raises the same errors, except for a failed download and a size that only a forward pass
    shows to be wrong. Results are cached; a weights file is read again once it has changed.
    """
    file_version = None
    if is_file_name(name) or name.startswith(LOCAL_DIR) or local_path(name).is_dir():
        name = canonical_name(name)
        path = local_path(name)
        files = (path, *(path / each for each in (hub.CONFIG, *hub.WEIGHTS)))
        file_version = tuple(map(file_status, files))
    info = _resolve(name, architecture, size, pretrained, file_version)
    return replace(info, recipe=dict(info.recipe))  # the caller's own copy


@lru_cache(maxsize=256, typed=True)
def _resolve(
    name: str, architecture: str | None, size: int | None, pretrained: bool, file_version: object
) -> BackboneInfo:
    name, spec, saved = _check_request(name, architecture, size, pretrained)
    if saved:
        with torch.device("meta"), as_description_error(name):
            model, spec = _create_model(spec)
        if pretrained and saved.files:
            with torch.device("meta"):
                _fit_saved(saved, spec, saved.read_weights())
    elif pretrained and is_file_name(name):
        weights, detected, classes = _read_file(Path(name), spec.architecture)
        with torch.device("meta"):
            model, spec = _create_model(_make_spec(detected, size), num_classes=classes)
        adapt_state_dict(model, weights, Path(name), detected)
    else:
        with torch.device("meta"):
            model, spec = _create_model(spec)
    # The tag in a file's architecture gives its normalisation, not how the file was trained.
    is_named = architecture is None and saved is None
    trained_as = spec.architecture if is_named else spec.architecture.partition(".")[0]
    recipe = dict(default_recipe(trained_as, has_attention_blocks(model)))
    if saved:
        recipe |= saved.preprocessing
        if spec.size != saved.spec.size:
            recipe.pop("decode_side", None)
    return BackboneInfo(
        name=name,
        spec=spec,
        inputs=spec.inputs,
        recipe=recipe,
        larger=find_card(name).larger.get(name),
        files=saved.files if saved else (Path(name),) if is_file_name(name) else (),
        licence=_origin(name, saved).get("licence") if pretrained else None,
    )


def _origin(name: str, saved: SavedBackbone | None) -> dict[str, Any]:
    if saved or is_file_name(name):
        return dict(saved.origin) if saved else {}
    known = describe(name)
    licence = known.config["license"]
    if repository := known.repository or known.config["hf_hub_id"]:
        return hub.origin(repository, licence)
    return {"repository": known.config["url"], "revision": None, "licence": licence}


def _check_request(
    name: str, architecture: str | None, size: int | None, pretrained: bool
) -> tuple[str, BackboneSpec, SavedBackbone | None]:
    """The canonical name and the requested spec. Refuses what it can before weights are fetched."""
    name = canonical_name(name)
    if saved := find_saved(name):
        own = saved.spec.architecture
        if architecture and canonical_architecture(architecture) != own:
            raise FieldmarkError(f"{name} says that it holds a {own}. Leave --architecture out.")
        size = _make_spec(own, saved.spec.size if size is None else size).size
        return name, replace(saved.spec, size=size), saved
    if is_file_name(name):
        if not architecture:
            raise FieldmarkError(
                f"{name}: a weights file does not say which model it is for. "
                "Add --architecture NAME, such as --architecture resnet50."
            )
        return name, _make_spec(canonical_architecture(architecture), size), None
    if architecture and canonical_architecture(architecture) != name:
        raise FieldmarkError(
            f"--architecture is for a weights file, and {name} is not one. Leave it out."
        )
    spec, known = _make_spec(name, size), describe(name)
    source = known.repository or known.config["hf_hub_id"] or known.config["url"]
    if pretrained and (known.checkpoint_format or not source):
        others = [other for other in tagged_names(name) if describe(other).config["hf_hub_id"]]
        raise FieldmarkError(
            f"{name} has no pretrained weights to download. "
            f"Choose {truncate_list(others, 3) or 'another backbone'}, or give a weights file: "
            f"--backbone FILE --architecture {name}."
        )
    return name, spec, None


def _from_timm(spec: BackboneSpec) -> Backbone:
    name, config = spec.architecture, describe(spec.architecture).config
    if config["hf_hub_id"] and not config["hf_hub_filename"]:
        # timm would ask the hub even for a cached file.
        path = hub.fetch(name, config["hf_hub_id"], hub.WEIGHTS)
        source = {"file": str(path), "custom_load": False}
        try:
            model, spec = _create_model(
                spec, skip_init=True, pretrained=True, pretrained_cfg_overlay=source
            )
        except SafetensorError as error:
            raise FieldmarkError(
                f"The cached weights of {name} are damaged. Delete {path.resolve()} and run again."
            ) from error
    else:
        try:
            with nullcontext() if is_downloaded(name) else hub.timed_download():
                model, spec = _create_model(spec, pretrained=True)
        except OSError as error:
            raise hub.unavailable(name, config["hf_hub_id"] or config["url"], error) from error
    # The two ResMLPs trained by DINO are listed with 1,000 classes, though DINO uses no labels.
    is_supervised = _is_label_set(config["num_classes"]) and not name.endswith("dino")
    return _wrap_model(model, spec, has_classifier=is_supervised)


def _from_file(path: Path, architecture: str, size: int | None) -> Backbone:
    weights, name, classes = _read_file(path, architecture)
    model, spec = _create_model(_make_spec(name, size), skip_init=True, num_classes=classes)
    model.load_state_dict(adapt_state_dict(model, weights, path, name))
    return _wrap_model(model, spec, has_classifier=_is_classifier(name, classes))


def _from_saved(saved: SavedBackbone, spec: BackboneSpec) -> Backbone:
    model, spec, weights = _fit_saved(saved, spec, saved.read_weights())
    model.load_state_dict(weights)
    classes = _head_outputs(weights, spec.architecture)
    return _wrap_model(model, spec, has_classifier=_is_classifier(spec.architecture, classes))


def _fit_saved(
    saved: SavedBackbone, spec: BackboneSpec, weights: StateDict
) -> tuple[Any, BackboneSpec, StateDict]:
    """An uninitialised model, its spec, and `weights` made to fit it."""
    with as_description_error(saved.name):
        if classes := _head_outputs(weights, spec.architecture):
            model, spec = _create_model(spec, skip_init=True, num_classes=classes)
        else:  # as `build_backbone` does; some models lose more layers with `num_classes=0`
            model, spec = _create_model(spec, skip_init=True)
            model.reset_classifier(0)
    remedy = "Download or copy it again."
    return model, spec, adapt_state_dict(model, weights, saved.name, spec.architecture, remedy)


def _is_classifier(name: str, outputs: int) -> bool:
    is_projection = not _is_label_set(outputs) and any(
        describe(other).config["num_classes"] == outputs
        for other in tagged_names(describe(name).timm_name)
    )
    return outputs > 0 and not is_projection


def _read_file(path: Path, name: str) -> tuple[StateDict, str, int]:
    """The weights under timm's keys, `name` with any detected prefix, and the head's outputs."""
    weights = read_state_dict(path, find_card(name).dropped)
    if name not in short_names() and describe(name).checkpoint_format is None:
        if project := detect_format(weights):
            name = with_prefix(project, name)
        else:
            _refuse_unmarked_conversion(path, name)
    architecture = describe(name)
    if architecture.checkpoint_format:
        weights = architecture.checkpoint_format.extract_encoder(weights)
    if remap := find_card(name).remap:
        weights = remap(weights)
    return weights, name, _head_outputs(weights, name)


def _head_outputs(weights: StateDict, name: str) -> int:
    heads = describe(name).config["classifier"]
    head = weights.get(f"{heads[0] if isinstance(heads, tuple | list) else heads}.weight")
    return len(head) if head is not None and head.ndim else 0


def _is_label_set(outputs: int) -> bool:
    """In timm, other head widths (384 to 1,280) are image-text projections."""
    return outputs == 1000 or outputs >= 10_000


def _refuse_unmarked_conversion(path: Path, name: str) -> None:
    for project, candidate in FORMATS.items():
        if path.name == candidate.converted_as:
            raise FieldmarkError(
                f"{path} has the name of converted {project} weights, which would fit {name} but "
                f"give wrong features. Use --architecture {with_prefix(project, name)}, "
                "or rename the file if it is something else."
            )


def _make_spec(architecture: str, size: int | None) -> BackboneSpec:
    """A spec with a checked size; None means the size that the weights expect."""
    if size is None:
        size = describe(architecture).inputs.size
    if not isinstance(size, int) or not MIN_SIZE <= size <= MAX_SIZE:
        raise FieldmarkError(
            f"The size must be from {MIN_SIZE} to {MAX_SIZE} pixels, not {size!r}."
        )
    return BackboneSpec(architecture, size)


def _create_model(
    spec: BackboneSpec, *, skip_init: bool = False, **arguments: Any
) -> tuple[Any, BackboneSpec]:
    """The timm model, and the spec with its size rounded to whole tokens.

    `skip_init` may leave parameters uninitialised, for a caller that loads all of them.
    """
    architecture = describe(spec.architecture)
    settings = {**architecture.arguments, **spec.arguments, **arguments}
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
        return _create_model(replace(spec, size=tokens * token), skip_init=skip_init, **arguments)
    if architecture.checkpoint_format and architecture.checkpoint_format.same_padding:
        _pad_same(model)
    return model, spec


def _wrap_model(model: Any, spec: BackboneSpec, *, has_classifier: bool = False) -> Backbone:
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
    any_size = is_resizable_vit or not architecture.config["fixed_input_size"]
    structure = replace(structure, token_size=token, any_size=any_size)
    return Backbone(model, structure, spec, _as_linear(classifier, structure.dim)).eval()


@contextmanager
def _as_size_error(spec: BackboneSpec, when: bool = True) -> Iterator[None]:
    """Report a failure inside timm as a wrong size, unless the size is the model's own."""
    try:
        yield
    except (AssertionError, IndexError, RuntimeError, ValueError, ZeroDivisionError) as error:
        own = _make_spec(spec.architecture, None).size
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
