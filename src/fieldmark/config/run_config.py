"""`RunConfig`: every setting of a run, resolved and checked."""

import inspect
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from fieldmark.algorithms.base import Method
from fieldmark.algorithms.probe import Probe
from fieldmark.algorithms.registry import BUILT_IN, find_method, lora_conflict
from fieldmark.config.auto import AUTO, AUTO_DEFAULTS, PLANNED, TEXT_BACKBONE, AutoOptions, is_auto
from fieldmark.config.overrides import SETTINGS, split_overrides
from fieldmark.config.own_transform import load_transform, transform_file, transform_location
from fieldmark.config.recipes import FIXED_OPTIONS, named_recipe
from fieldmark.config.settings import (
    LORA_SETTINGS,
    SECTIONS,
    DataConfig,
    GeneralConfig,
    ModelConfig,
    OutputConfig,
    TransformConfig,
)
from fieldmark.data.class_list import read_classes
from fieldmark.data.digests import FileDigest, json_digest
from fieldmark.data.transforms import Transform
from fieldmark.data.views import Preprocessing, default_decode_side
from fieldmark.engine.logs import TRACKERS
from fieldmark.engine.optimiser import OptimConfig
from fieldmark.engine.runtime import RuntimeConfig
from fieldmark.errors import FieldmarkError
from fieldmark.models.adapters import ADAPTERS
from fieldmark.models.loading import BackboneInfo, resolve_backbone
from fieldmark.models.names import canonical_name
from fieldmark.options import field_names, normalise_name, parse_options
from fieldmark.runs.config_file import config_text
from fieldmark.runs.files import user_path
from fieldmark.runs.identity import PHOTOS_DIGEST, PINNED

# They say where a run happens and what it displays, and have no part in its identity.
_INCIDENTAL = {"data", "classes", "report", *TRACKERS, *field_names(RuntimeConfig)} - {"precision"}
# These act through the photos' digest and the method's options, which the identity holds.
_INCIDENTAL |= {"images", "boxes", "duplicate_search", "method_defaults"}
_RANDAUGMENT = ("randaugment_ops", "randaugment_magnitude")


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """Made by `resolve`, and changed by `updated` alone."""

    general: GeneralConfig
    data: DataConfig
    model: ModelConfig
    optim: OptimConfig
    transform: TransformConfig
    runtime: RuntimeConfig
    output: OutputConfig
    method: type[Method] | None  # None for auto, which runs other methods
    options: Any  # of the method's `Options`, or `AutoOptions`
    backbone: BackboneInfo
    preprocessing: Preprocessing
    own_transform: Transform | None = field(compare=False)  # what the setting `transform` names
    explicit: Mapping[str, Any] = field(compare=False)  # what the user gave, by bare name

    @property
    def method_name(self) -> str:
        """Without the module or the local path of a method of the user's own."""
        return self.general.method.rpartition(":")[2]

    @property
    def fixed_views(self) -> int:
        """`cached_views`, which means nothing unless some blocks are frozen."""
        return 0 if self.model.blocks == "all" else self.transform.cached_views

    @property
    def takes_steps(self) -> bool:
        """False for a probe that is solved, without an optimiser."""
        return self.method is not Probe or self.options.probe_solver == "epochs"

    @property
    def caches_features(self) -> bool:
        """Whether the method may be given the frozen blocks' cached output in place of pixels."""
        if self.method is None:
            return True
        changes_pixels = self.takes_steps and bool(self.transform.pixel_settings)
        return self.fixed_views > 0 and not (self.method.needs_pixels or changes_pixels)

    @cached_property
    def class_list(self) -> dict[str, str]:
        """Each label of the setting `classes`, with its description."""
        return read_classes(self.data.classes)

    def settings(self) -> dict[str, Any]:
        """Every run setting, by its name."""
        return {k: v for section in SECTIONS for k, v in asdict(getattr(self, section)).items()}

    def updated(self, **overrides: Any) -> "RunConfig":
        """Resolved again, as if the user had given these too."""
        return resolve({**self.explicit, **overrides})

    def for_stage(self, method: str, settings: Mapping[str, Any]) -> "RunConfig":
        """A stage of auto: the user's run settings, and over them the stage's own."""
        if is_auto(method):
            raise FieldmarkError("A step of auto cannot be auto. Name another method.")
        shared = {key: value for key, value in self.explicit.items() if key in SETTINGS}
        shared.pop("classes", None)  # the run reads them, and hands its stages the names
        if normalise_name(method) == "probe":
            shared = {k: v for k, v in shared.items() if k not in ("adapter", *LORA_SETTINGS)}
        if self.options.backbones:
            shared.setdefault("backbone", self.model.backbone)
        stage = resolve({**AUTO_DEFAULTS, **shared, "method": method, **settings})
        # At the run's own size if that is enough, so that no photo is decoded a second time.
        side = max(stage.preprocessing.size, self.preprocessing.decode_side)
        return stage if "decode_side" in stage.explicit else stage.updated(decode_side=side)

    def to_toml(self, options: Any = None, is_backbone_chosen: bool = True) -> str:
        """The text of config.toml, with other `options` if they are given."""
        # What auto's stages decide is left out, so that another --budget can plan anew.
        planned = set() if self.method else set(PLANNED) - self.explicit.keys()
        if not is_backbone_chosen and "backbone" not in self.explicit:
            planned |= {"backbone", "interpolation", *self.backbone.recipe} - self.explicit.keys()
        settings = {key: value for key, value in self.settings().items() if key not in planned}
        return config_text(settings, asdict(options or self.options))

    def pinned_keys(self) -> set[str]:
        """The settings that auto would choose, had the user not given them."""
        return self.explicit.keys() & {"backbone", *PLANNED}

    def identity(self, photos: str) -> dict[str, Any]:
        """All that decides the run's result, given `digest_of_splits` of its photos.

        Files count by their content, so they may move.
        """
        values = {k: v for name in SECTIONS for k, v in _non_legacy(getattr(self, name)).items()}
        identity = {key: value for key, value in values.items() if key not in _INCIDENTAL}
        identity |= {f"options.{key}": value for key, value in _non_legacy(self.options).items()}
        identity[PHOTOS_DIGEST] = photos
        if self.class_list:
            identity["digest of the class list"] = json_digest(sorted(self.class_list.items()))
        if identity.pop("taxonomy", None):
            identity["digest of the taxonomy"] = FileDigest(Path(str(self.data.taxonomy))).hex
        if self.backbone.files:
            del identity["backbone"]
            identity["digest of the weights"] = " ".join(map(_digest_of, self.backbone.files))
        if (location := self.transform.transform) and (file := transform_file(location)):
            identity["transform"] = location.rpartition(":")[2]
            identity["digest of the transform's code"] = _digest_of(file)
        source = getattr(inspect.getmodule(self.method), "__file__", None)
        if self.method is None:
            identity[PINNED] = sorted(self.pinned_keys())
        elif self.general.method not in BUILT_IN and source:
            identity["method"] = self.method.__qualname__
            identity["digest of the method's code"] = _digest_of(Path(source))
        return identity

    def fingerprint(self, photos: str) -> str:
        """A digest of the `identity`. Runs and a study's cells with equal ones are the same."""
        # A default of 10 and a given 10.0 are one value.
        return json_digest(json.loads(json.dumps(self.identity(photos)), parse_int=float))

    def __reduce__(self) -> tuple[Any, ...]:
        # A method from the user's own file has to be imported anew in another process.
        return resolve, (dict(self.explicit),)


def resolve(overrides: Mapping[str, Any]) -> RunConfig:
    """Fill in and check the result of `merge_overrides`. It reads no photo and fetches no weights.

    From the weakest to the strongest: the defaults, the recipe, the adapter, the method, the user.
    """
    given = dict(overrides)
    recipe = named_recipe(given.get("recipe"))
    usual = AUTO if "budget" in given or recipe is None else recipe.settings["method"]
    chosen = given.pop("method", usual)
    name, method = (AUTO, None) if is_auto(chosen) else find_method(chosen)
    kind = method.Options if method else AutoOptions

    settings, given_options = split_overrides(given, name, kind)
    is_current = _section(GeneralConfig, settings).method_defaults == "current"
    of_recipe = recipe.values(name, is_current) if recipe else {}
    preset, preset_options = split_overrides(of_recipe, name, kind)
    if "transform" in settings:
        settings["transform"] = transform_location(settings["transform"])
    if method is None and _section(DataConfig, settings).rate:
        preset_options["use_validation"] = False  # those photos would come on top of the rate
    if not is_current:
        preset_options = {**FIXED_OPTIONS.get(name, {}), **preset_options}
    options = parse_options(kind, preset_options | given_options)
    values = {**(method.overrides(options) if method else AUTO_DEFAULTS), **settings}
    sources = _absolute_sources(_section(DataConfig, values), is_auto=method is None)
    settings, values = settings | sources, values | sources
    if method is None:
        names = {key: _distinct_names(getattr(options, key)) for key in ("backbones", "members")}
        options = replace(options, **names)
        given_options |= {key: names[key] for key in names.keys() & given_options.keys()}
        if options.backbones or not settings["data"]:
            values.setdefault("backbone", (*options.backbones, TEXT_BACKBONE)[0])

    model = _section(ModelConfig, preset | values)
    if model.adapter != "lora":
        _refuse_unused(model, LORA_SETTINGS, "adapter=lora")
    elif method and (reason := lora_conflict(method)):
        raise FieldmarkError(
            f"{name} cannot be used with adapter=lora, since it {reason}. Leave out the adapter, "
            "or choose another method."
        )
    backbone = resolve_backbone(
        model.backbone,
        architecture=model.architecture,
        size=model.size,
        pretrained=method is None or method.pretrained,
    )
    if unknown := backbone.recipe.keys() - SETTINGS.keys():
        raise FieldmarkError(f"The recipe of {backbone.name} has '{min(unknown)}', no run setting.")
    of_adapter = ADAPTERS[model.adapter].defaults if model.adapter else {}
    values = {**(preset if recipe else backbone.recipe), **of_adapter, **values}
    if method or "blocks" in settings:  # auto chooses the blocks itself
        _section(ModelConfig, values).make_adapter()  # which refuses a contradiction
    inputs, transform = backbone.inputs, _section(TransformConfig, values)
    if not transform.randaugment:
        _refuse_unused(transform, _RANDAUGMENT, "randaugment=true")
    if method is None and transform.pixel_settings:
        raise FieldmarkError(
            f"auto plans with cached features, which {transform.pixel_settings[0]} rules out. "
            "Name a --method, such as protoreg-lp."
        )
    values |= {
        "method": name,
        "backbone": backbone.name,
        "size": inputs.size,
        "interpolation": transform.interpolation or inputs.interpolation,
        "decode_side": transform.decode_side or default_decode_side(inputs.size),
    }
    if "backbone" in settings:
        settings["backbone"] = backbone.name  # like the data, independent of the working folder
    return RunConfig(
        **{section: _section(kind, values) for section, kind in SECTIONS.items()},
        method=method,
        options=options,
        backbone=backbone,
        preprocessing=_section(Preprocessing, asdict(inputs) | asdict(transform) | values),
        own_transform=load_transform(transform.transform) if transform.transform else None,
        explicit={**settings, **given_options, "method": chosen if chosen is method else name},
    )


def _absolute_sources(given: DataConfig, is_auto: bool) -> dict[str, Any]:
    """The settings that name files, independent of the working folder."""
    if not (given.data or given.classes):
        raise FieldmarkError(
            "Give DATA: class folders, a label table or a benchmark's folder. For a model from "
            "class names alone, give --classes FILE."
        )
    if given.classes and not is_auto:
        raise FieldmarkError("--classes is for --method auto. Leave one of them out.")
    sources = {"data": given.data and str(user_path(given.data).absolute())}
    for name in ("images", "classes", "taxonomy"):
        if (path := getattr(given, name)) and isinstance(path, str):
            sources[name] = str(user_path(path).absolute())
    if given.boxes and given.boxes not in ("auto", "off"):
        sources["boxes"] = str(user_path(given.boxes).absolute())
    return sources


def _refuse_unused(section: Any, names: tuple[str, ...], switch: str) -> None:
    if changed := [name for name in names if name in _non_legacy(section)]:
        raise FieldmarkError(f"{changed[0]} has no effect without {switch}. Add --set {switch}.")


def _distinct_names(backbones: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(canonical_name(name.strip()) for name in backbones))


def _section(kind: type[Any], values: Mapping[str, Any]) -> Any:
    return parse_options(kind, {name: values[name] for name in field_names(kind) if name in values})


def _non_legacy(section: Any) -> dict[str, Any]:
    """The section's values, except for any that equals its field's `legacy` value."""
    values = asdict(section)
    for each in fields(section):
        if "legacy" in each.metadata and values[each.name] == each.metadata["legacy"]:
            del values[each.name]
    return values


def _digest_of(path: Path) -> str:
    status = path.stat()
    return _remembered_digest(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(maxsize=64)  # all the cells of a study name the same weights
def _remembered_digest(path: Path, *status: int) -> str:
    return FileDigest(path).hex
