"""The names of backbones and architectures, and what they stand for."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import timm

from fieldmark.errors import FieldmarkError, suggest, truncate_list
from fieldmark.models.cards import short_names
from fieldmark.models.self_supervised import DEFAULT_INPUTS, FORMATS, CheckpointFormat

WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".pth.tar", ".ckpt")


@dataclass(frozen=True)
class BackboneSpec:
    """All that is needed to rebuild an architecture."""

    architecture: str  # as `canonical_architecture` gives it
    size: int
    patches: bool = False  # the patch tokens' mean follows the class token in the feature

    @property
    def inputs(self) -> "InputConfig":
        return replace(describe(self.architecture).inputs, size=self.size)


@dataclass(frozen=True, kw_only=True)
class InputConfig:
    """The pictures that a set of weights expects."""

    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: str


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """What a canonical architecture name stands for."""

    timm_name: str
    config: Mapping[str, Any]  # timm's pretrained config: the classifier's name, the source
    inputs: InputConfig  # at the default size
    arguments: Mapping[str, Any]  # for `timm.create_model`
    checkpoint_format: CheckpointFormat | None
    repository: str | None  # on the hub, where the weights are not timm's


def canonical_name(name: str) -> str:
    """Check a backbone's name without loading it: a file's absolute path, or the full name."""
    if not is_file_name(name):
        return canonical_architecture(name)
    path = Path(name).expanduser().absolute()
    if not path.is_file():
        raise FieldmarkError(f"{path}: there is no such weights file. Check the path.")
    return str(path)


def is_file_name(name: str) -> bool:
    return name.lower().endswith(WEIGHTS_SUFFIXES)


def canonical_architecture(name: str) -> str:
    """`dinov2-small`, `resnet50.a1_in1k` or `byol-resnet50`, say. Looks at no file."""
    typed = name.strip().lower().removeprefix("timm/")
    for short, card in short_names().items():
        if typed == short or typed == (card.repository or short).format(name=short).lower():
            return short
    project, _, rest = typed.partition("-")
    if project in FORMATS and rest:
        return with_prefix(project, _timm_name(rest, name))
    return _timm_name(typed, name)


def with_prefix(project: str, timm_name: str) -> str:
    """The architecture of a self-supervised project's checkpoint, such as `byol-resnet50`."""
    return f"{project}-{timm_name.partition('.')[0]}"


def describe(architecture: str) -> Architecture:
    """Look up a canonical architecture name: timm's config, with its card's or format's changes."""
    project, _, rest = architecture.partition("-")
    timm_name, checkpoint_format, repository = architecture, None, None
    inputs: Mapping[str, Any] = {}
    arguments: Mapping[str, Any] = {}
    if card := short_names().get(architecture):
        timm_name, inputs, arguments = card.names[architecture], card.inputs, card.arguments
        repository = card.repository and card.repository.format(name=architecture)
    elif checkpoint_format := FORMATS.get(project):
        timm_name, inputs = rest, {**DEFAULT_INPUTS, **checkpoint_format.inputs}
        arguments = checkpoint_format.arguments.get(timm_name, {})
    config = _config(timm_name)
    timm_inputs = InputConfig(
        size=config["input_size"][-1],
        mean=tuple(map(float, config["mean"])),
        std=tuple(map(float, config["std"])),
        interpolation=config["interpolation"],
    )
    return Architecture(
        timm_name=timm_name,
        config=config,
        inputs=replace(timm_inputs, **inputs),
        arguments=arguments,
        checkpoint_format=checkpoint_format,
        repository=repository,
    )


def tagged_names(timm_name: str) -> list[str]:
    """All of timm's names for weights of this architecture."""
    return timm.list_models(f"{timm_name.partition('.')[0]}.*", include_tags=True)


def _timm_name(typed: str, as_given: str) -> str:
    typed = timm.models.get_deprecated_models().get(typed) or typed
    typed_architecture, _, tag = typed.partition(".")
    architectures = {known.lower(): known for known in timm.list_models()}
    if typed_architecture not in architectures:
        nearest = suggest(typed_architecture, [*short_names(), *architectures])
        raise FieldmarkError(
            f"Unknown backbone '{as_given}'.{nearest} Give a timm name, "
            f"{', '.join(short_names())}, or a weights file ({', '.join(WEIGHTS_SUFFIXES)})."
        )
    architecture = architectures[typed_architecture]
    if not tag:
        tag = _config(architecture)["tag"]
        return f"{architecture}.{tag}" if tag else architecture
    names = {known.lower(): known for known in tagged_names(architecture)}
    if typed not in names:
        remedy = f"It has {truncate_list(list(names), 8)}." if names else "Leave the tag out."
        raise FieldmarkError(
            f"{architecture} has no weights tagged '{tag}'.{suggest(typed, names)} {remedy}"
        )
    return names[typed]


def _config(timm_name: str) -> dict[str, Any]:
    config = timm.get_pretrained_cfg(timm_name) or timm.models.PretrainedCfg()
    return config.to_dict(remove_null=False)
