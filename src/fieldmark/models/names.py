"""The names of backbones and architectures, and what they stand for."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from inspect import signature
from pathlib import Path
from typing import Any, Self

import timm

from fieldmark.errors import FieldmarkError, suggest, truncate_list
from fieldmark.models.cards import short_names
from fieldmark.models.self_supervised import DEFAULT_INPUTS, FORMATS, CheckpointFormat

WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".pth.tar", ".ckpt")
HUB, LOCAL_DIR = "hf-hub:", "local-dir:"  # timm's prefixes for a repository and for a folder


@dataclass(frozen=True)
class BackboneSpec:
    """All that is needed to rebuild an architecture."""

    architecture: str  # as `canonical_architecture` gives it
    size: int
    patches: bool = False  # whether the feature is the class token joined with the mean patch
    # Where a repository or a run differs from the architecture's own:
    arguments: Mapping[str, Any] = field(default_factory=dict, hash=False)  # for timm
    input_overrides: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        # They come from files, and those of `create_model` itself would have it open others.
        for key in self.arguments:
            if key in signature(timm.create_model).parameters or key.startswith("pretrained"):
                raise FieldmarkError(f"'{key}' is not an argument of an architecture.")

    @property
    def inputs(self) -> "InputConfig":
        own = describe(self.architecture).inputs
        return replace(own, size=self.size, **_input_fields(self.input_overrides))

    def with_inputs(self, stated: Mapping[str, Any]) -> Self:
        """With the mean, deviation and interpolation in `stated`, where it has others."""
        own, given = describe(self.architecture).inputs, _input_fields(stated)
        return replace(self, input_overrides={k: v for k, v in given.items() if v != vars(own)[k]})

    def to_json(self) -> dict[str, Any]:
        """Without empty overrides, which older readers do not know."""
        return {key: value for key, value in vars(self).items() if value != {}}


def _input_fields(stated: Mapping[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {
        key: tuple(map(float, stated[key])) for key in ("mean", "std") if key in stated
    }
    if any(len(channels) != 3 for channels in fields.values()):
        raise ValueError("its pictures do not have three channels")
    if "interpolation" in stated:
        fields["interpolation"] = stated["interpolation"]
    return fields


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
    """Check a backbone's name without loading it: the full name, or an absolute path."""
    if name.startswith((HUB, "hf_hub:")):
        return _hub_name(name)
    path = local_path(name)
    if name.startswith(LOCAL_DIR):
        return f"{LOCAL_DIR}{path}"
    if not is_file_name(name):
        try:
            return canonical_architecture(name)
        except FieldmarkError:  # a name comes before a folder that is called the same
            if not (name and path.is_dir()):
                raise
        return _folder_name(path)
    if not path.is_file():
        raise FieldmarkError(f"{path}: there is no such weights file. Check the path.")
    return str(path)


def local_path(name: str) -> Path:
    """Where `name` is, if it is a file or a folder."""
    path = Path(name.removeprefix(LOCAL_DIR))
    with suppress(RuntimeError):  # "~name" of no user
        path = path.expanduser()
    return path.absolute()


def is_file_name(name: str) -> bool:
    return name.lower().endswith(WEIGHTS_SUFFIXES) and not name.startswith((HUB, LOCAL_DIR))


def _hub_name(name: str) -> str:
    """The name that fieldmark or timm has for this repository, if one of them has any."""
    repository = name.partition(":")[2].strip()
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", repository):
        raise FieldmarkError(f"'{name}' names no repository. Give {HUB}OWNER/NAME.")
    for short, card in short_names().items():
        if card.repository and card.repository.format(name=short) == repository:
            return short
    owner, _, model = repository.partition("/")
    is_registered = owner == "timm" and model in timm.list_pretrained()
    return model if is_registered else HUB + repository


def _folder_name(folder: Path) -> str:
    if (folder / "config.json").is_file():
        return f"{LOCAL_DIR}{folder}"
    if not (folder / "model.safetensors").is_file():
        raise FieldmarkError(
            f"{folder} holds no model.safetensors. Give --backbone the folder of a finished run."
        )
    return str(folder / "model.safetensors")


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
            f"{', '.join(short_names())}, {HUB}OWNER/NAME, a run folder, "
            f"or a weights file ({', '.join(WEIGHTS_SUFFIXES)})."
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
