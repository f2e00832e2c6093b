"""The run settings, in sections. A user gives each by its name alone, which is unique."""

from dataclasses import dataclass
from typing import Any, Literal

from fieldmark.engine.optimiser import OptimConfig
from fieldmark.engine.runtime import RuntimeConfig
from fieldmark.models.adapters import ADAPTERS, Adapter, AllLayers, TopBlocks
from fieldmark.options import option

# They say how DATA is read, and do not apply to a table that fieldmark wrote in its place.
LAYOUT_SETTINGS = ("image_column", "label_column", "images", "class_level")


@dataclass(frozen=True, kw_only=True)
class GeneralConfig:
    """The settings that belong to no section."""

    method: str = option("auto", "a name, FILE.py:Class or module:Class")
    recipe: str | None = option(None, "a named recipe in place of the backbone's own")
    seed: int = option(0, "for the split, the order and the views", at_least=0, below=2**32)


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """Which photos are used, and for what."""

    data: str = option("", "class folders, a label table, or a benchmark's folder")
    classes: str | tuple[str, ...] | None = option(
        None, "class names, or a file of them; these classes need no photos", legacy=None
    )
    shots: int | None = option(None, "labelled photos a class, validation included", at_least=1)
    rate: float | None = option(None, "the share of training photos to keep", above=0, at_most=1)
    val_fraction: float = option(
        0.2, "set aside where DATA has no validation split", at_least=0, below=1
    )
    skip_unreadable: bool = option(False, "go on without photos that cannot be read")
    balance: Literal["auto", "on", "off"] = option(
        "auto", "let every class count alike; auto: if one has five times another's photos"
    )
    score_test: bool = option(True, "false: the test photos are left out of the run")
    image_column: str | None = option(None, "a table's column of photos")
    label_column: str | None = option(None, "a table's column of labels")
    images: str | None = option(None, "the folder of a table's photos", legacy=None)
    class_level: Literal["top", "leaf"] | None = option(
        None, "which of nested folders are the classes; none: top, or a table", legacy=None
    )


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The backbone, and which of its weights are trained."""

    backbone: str = option(
        "dinov2-small", "a short or timm name, hf-hub:OWNER/NAME, a run, or a file"
    )
    architecture: str | None = option(None, "the model that a weights file is for")
    size: int | None = option(None, "the input's side in pixels; none: the weights' own")
    blocks: int | Literal["all"] = option("all", "tune only this many top blocks", at_least=0)
    adapter: str | None = option(
        None, "how weights are tuned; none: as `blocks` says", choices=ADAPTERS, legacy=None
    )

    def make_adapter(self) -> Adapter:
        by_blocks = AllLayers if self.blocks == "all" else TopBlocks
        return (ADAPTERS[self.adapter] if self.adapter else by_blocks)(self.blocks)


@dataclass(frozen=True, kw_only=True)
class TransformConfig:
    """From a photo to the evaluation view and the augmented views."""

    resize: Literal["squash", "short-side"] = option(
        "squash", "the evaluation view: the whole photo made square, or its central square"
    )
    eval_crop: float = option(
        1.0, "the centre's share of that view's side", at_least=0.1, at_most=1
    )
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] | None = option(
        None, "none: the weights' own"
    )
    decode_side: int | None = option(
        None, "photos are decoded to at most this short side; none: 1.5 x size", at_least=16
    )
    crop_area: float = option(
        0.5, "a random crop's smallest share of the photo; 1: no crops", at_least=0.01, at_most=1
    )
    crop_shape: Literal["photo", "square"] = option("photo", "the aspect that crops vary around")
    flip: bool = option(True, "mirror half of the training views")
    cached_views: int = option(
        0,
        "encode the frozen blocks once for this many views a photo, the first unaugmented; 0: off",
        at_least=0,
        at_most=100,
    )


@dataclass(frozen=True, kw_only=True)
class OutputConfig:
    """What is written beside the model."""

    report: bool = option(True, "write report.html")
    geometry: bool = option(False, "measure the class means after each epoch: one more pass")
    tensorboard: bool = option(False, "log each epoch to RUN/tensorboard")


SECTIONS: dict[str, type[Any]] = {
    "general": GeneralConfig,
    "data": DataConfig,
    "model": ModelConfig,
    "optim": OptimConfig,
    "transform": TransformConfig,
    "runtime": RuntimeConfig,
    "output": OutputConfig,
}
