"""Every setting of a run, apart from its method's own options."""

from dataclasses import dataclass
from typing import Literal

from fieldmark.engine.optimiser import OptimConfig
from fieldmark.engine.runtime import RuntimeConfig
from fieldmark.options import option


@dataclass(frozen=True, kw_only=True)
class Viewing:
    size: int | None = option(None, "the input's side in pixels; none: the weights' own")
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
    blocks: int | Literal["all"] = option("all", "tune only this many top blocks", at_least=0)
    cached_views: int = option(
        0,
        "encode the frozen blocks once for this many views a photo, the first unaugmented; 0: off",
        at_least=0,
        at_most=100,
    )

    @property
    def fixed_views(self) -> int:
        """`cached_views`, which means nothing unless some blocks are frozen."""
        return 0 if self.blocks == "all" else self.cached_views


@dataclass(frozen=True, kw_only=True)
class Choices:
    data: str = option("", "class folders, a label table, or a benchmark's folder")
    method: str = option("auto", "a name, FILE.py:Class or module:Class")
    backbone: str = option("dinov2-small", "a timm name, dinov2-*, or a weights file")
    architecture: str | None = option(None, "the model that a weights file is for")
    recipe: str | None = option(None, "a named recipe in place of the backbone's own")
    seed: int = option(0, "for the split, the order and the views", at_least=0, below=2**32)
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


@dataclass(frozen=True, kw_only=True)
class Records:
    """What is written beside the model. They do not change it."""

    report: bool = option(True, "write report.html")
    geometry: bool = option(False, "measure the class means after each epoch: one more pass")
    tensorboard: bool = option(False, "log each epoch to RUN/tensorboard")


@dataclass(frozen=True, kw_only=True)
class Settings(Records, RuntimeConfig, Viewing, OptimConfig, Choices):
    def __post_init__(self) -> None:
        if not self.data:
            raise ValueError("Give DATA: class folders, a label table or a benchmark's folder.")
