"""The run settings, in sections. A user gives each by its name alone, which is unique."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from fieldmark.data.boxes import MARGIN
from fieldmark.engine.logs import TRACKERS
from fieldmark.engine.optimiser import OptimConfig
from fieldmark.engine.runtime import RuntimeConfig
from fieldmark.models.adapters import ADAPTERS, Adapter, AllLayers, LoRA, TopBlocks
from fieldmark.options import option

# They say how DATA is read, and do not apply to a table that fieldmark wrote in its place.
LAYOUT_SETTINGS = ("image_column", "label_column", "images", "class_level", "boxes")


@dataclass(frozen=True, kw_only=True)
class GeneralConfig:
    """The settings that belong to no section."""

    method: str = option("auto", "a name, FILE.py:Class or module:Class")
    recipe: str | None = option(None, "a named recipe in place of the backbone's own")
    seed: int = option(0, "for the split, the order and the views", at_least=0, below=2**32)
    method_defaults: Literal["current", "0.1.0"] = option(
        "current", "0.1.0: the options that methods had in that release", legacy="0.1.0"
    )


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """Which photos are used, and for what."""

    data: str = option("", "class folders, a label table, or a benchmark's folder")
    classes: str | tuple[str, ...] | None = option(
        None, "class names, or a file of them; these classes need no photos", legacy=None
    )
    taxonomy: str | None = option(
        None, "a table of each label's coarser levels, finest first", legacy=None
    )
    shots: int | None = option(None, "labelled photos a class, validation included", at_least=1)
    rate: float | None = option(None, "the share of training photos to keep", above=0, at_most=1)
    val_fraction: float = option(
        0.2, "set aside where DATA has no validation split", at_least=0, below=1
    )
    duplicate_search: Literal["detail", "thumbnail"] = option(
        "detail", "how copies are grouped; thumbnail: as in release 0.1.0", legacy="thumbnail"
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
    boxes: str | None = option(
        None, "a file of boxes, or off for whole photos; none: DATA's own", legacy="off"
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
    lora_rank: int = option(8, "the rank of LoRA's updates", at_least=1, at_most=1024, legacy=8)
    lora_alpha: float = option(
        8.0, "LoRA's updates are scaled by this over the rank", above=0, below=math.inf, legacy=8
    )

    def make_adapter(self) -> Adapter:
        if self.adapter == "lora":
            return LoRA(self.blocks, self.lora_rank, self.lora_alpha)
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
    box_margin: float = option(
        MARGIN,
        "the share of a box's width and height that is added on each side",
        at_least=0,
        at_most=1,
        legacy=0.05,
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
    randaugment: bool = option(False, "apply RandAugment to each training view", legacy=False)
    randaugment_ops: int = option(2, "its operations on a view", at_least=1, at_most=14, legacy=2)
    randaugment_magnitude: int = option(9, "their strength", at_least=0, at_most=30, legacy=9)
    transform: str | None = option(
        None, "your own, from PIL image to PIL image: FILE.py:NAME or module:NAME", legacy=None
    )
    mixup: float = option(0.0, "Mixup's alpha; 0: off", at_least=0, at_most=100, legacy=0)

    @property
    def pixel_settings(self) -> list[str]:
        """The settings in force that change the pixels at every step, and so defeat the cache."""
        return [name for name in ("randaugment", "transform", "mixup") if getattr(self, name)]


@dataclass(frozen=True, kw_only=True)
class OutputConfig:
    """What is written beside the model."""

    report: bool = option(True, "write report.html")
    geometry: bool = option(False, "measure the class means after each epoch: one more pass")
    tensorboard: bool = option(False, "log each epoch to RUN/tensorboard")
    mlflow: bool = option(False, "log to RUN/mlflow.db, or to MLFLOW_TRACKING_URI", legacy=False)
    wandb: bool = option(False, "log to RUN/wandb, offline unless WANDB_MODE is set", legacy=False)

    @property
    def trackers(self) -> list[str]:
        return [name for name in TRACKERS if getattr(self, name)]


LORA_SETTINGS = ("lora_rank", "lora_alpha")
SECTIONS: dict[str, type[Any]] = {
    "general": GeneralConfig,
    "data": DataConfig,
    "model": ModelConfig,
    "optim": OptimConfig,
    "transform": TransformConfig,
    "runtime": RuntimeConfig,
    "output": OutputConfig,
}
