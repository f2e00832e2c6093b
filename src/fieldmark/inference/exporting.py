"""`fieldmark.export`: the classifier as one ONNX file, or its backbone as a folder for timm."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from warnings import catch_warnings

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn.functional import normalize

from fieldmark import progress
from fieldmark.data.views import Preprocessing
from fieldmark.errors import FieldmarkError, require
from fieldmark.evaluation.calibration import COVERAGE, UNKNOWN_RATE, Calibration
from fieldmark.inference.model import load
from fieldmark.inference.model_file import ModelBundle
from fieldmark.models.backbone import Backbone
from fieldmark.models.members import Member
from fieldmark.models.names import describe
from fieldmark.models.net import Net, members_of
from fieldmark.progress import logger
from fieldmark.runs.files import atomic, unwritable, user_path, write_bytes, write_json

ONNX_FORMAT = 1
# "familiarity" is the out-of-distribution score, under the name that deployed programs read.
ONNX_OUTPUTS = ("probabilities", "embedding", "familiarity", "unknown", "candidates")
_OPSET = 18
_MAX_BYTES = 2_100_000_000  # a protocol buffer holds 2 GiB
_TOLERANCE = 2e-3  # of probabilities, and of features scaled to length 1


def export(
    model: str | PathLike[str],
    *,
    onnx: str | PathLike[str] | None = None,
    timm: str | PathLike[str] | None = None,
    coverage: float = COVERAGE,
    unknown_rate: float = UNKNOWN_RATE,
    quiet: bool = False,
) -> list[Path]:
    """Write a model for other runtimes. A file appears only once it has given PyTorch's outputs.

    Args:
        model: A run folder or its model.safetensors.
        onnx: The file for the whole classifier.
        timm: The folder for the backbone, which timm loads.
        coverage: How often the ONNX file's `candidates` should hold the true class.
        unknown_rate: How often it may flag a photo of a known class as `unknown`.
        quiet: Log nothing.

    Returns:
        The paths that were written.

    Example:
        >>> fieldmark.export("runs/moths", onnx="moths.onnx")
    """
    file, folder = (None if path is None else user_path(path) for path in (onnx, timm))
    targets = [path for path in (folder, file) if path]
    if not targets:
        raise FieldmarkError("Say what to write: --onnx FILE, --timm FOLDER, or both.")
    if file:
        require("onnx", "Exporting to ONNX", "onnx", "onnxruntime", "onnxscript")
        if file.exists() and not (file.is_file() and file.suffix.lower() == ".onnx"):
            raise FieldmarkError(f"{file} exists and is not an .onnx file. Give --onnx a new name.")
    if folder and folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise FieldmarkError(f"{folder} exists and is not an empty folder. Give --timm a new name.")
    loaded = load(model, device="cpu", coverage=coverage, unknown_rate=unknown_rate)
    with progress.quiet_logging(quiet):
        if folder:
            _write_timm(folder, loaded.bundle)
            logger.info("timm loads the backbone and gives the same features.")
            if loaded.bundle.net.members:
                logger.warning("Note: it is the first backbone of an ensemble. --onnx has all.")
        if file:
            logger.info("Converting to ONNX.")
            gap = _write_onnx(file, loaded.bundle)
            logger.info(f"ONNX Runtime gives PyTorch's outputs, to within {gap:.0e}.")
            for note in loaded.notes:
                logger.warning(f"Note: {note}")
    return targets


class _Classifier(nn.Module):
    """uint8 (B, size, size, 3) -> ONNX_OUTPUTS."""

    def __init__(self, bundle: ModelBundle) -> None:
        super().__init__()
        self.bundle = bundle
        self.net = _for_one_size(bundle.net)
        self.mean = nn.Buffer(255 * torch.tensor(bundle.preprocessing.mean))
        self.std = nn.Buffer(255 * torch.tensor(bundle.preprocessing.std))

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        features = self.net.features(((pixels.float() - self.mean) / self.std).permute(0, 3, 1, 2))
        logits, calibration = self.net.head(features), self.bundle.calibration
        probabilities = (logits / calibration.temperature).softmax(1)
        ood_score = self.bundle.ood_score(features, logits).float()
        flags = _flags(calibration, probabilities, ood_score)
        return probabilities, normalize(features), ood_score, *flags


def _write_onnx(path: Path, bundle: ModelBundle) -> float:
    """Returns the largest gap between the file's outputs and PyTorch's."""
    name = bundle.net.backbone.spec.architecture
    if sum(tensor.nbytes for tensor in bundle.net.state_dict().values()) > _MAX_BYTES:
        raise FieldmarkError(f"{name} is over 2 GB, too large for one ONNX file. Use --timm.")
    pixels = _synthetic_pixels(bundle.preprocessing, 4)
    with atomic(path) as partial:
        partial.touch()  # fails before the slow conversion if the place cannot be written
        try:
            partial.write_bytes(_convert_to_onnx(bundle, pixels[:2]).SerializeToString())
        except torch.onnx.OnnxExporterError as error:
            raise FieldmarkError(
                f"PyTorch cannot convert {name} to ONNX ({type(error).__name__}). "
                "Use --timm, or train with another --backbone."
            ) from error
        gap = _onnx_gap(partial, bundle, pixels)
        if gap > _TOLERANCE:
            raise FieldmarkError(
                f"As ONNX, {name} differs from PyTorch by {gap:.2g}, so {path} was not written. "
                "Upgrade torch, onnxscript and onnxruntime, or train with another --backbone."
            )
    return gap


def _convert_to_onnx(bundle: ModelBundle, example: Tensor) -> Any:
    with _without_warnings():
        program = torch.onnx.export(
            _Classifier(bundle).eval(),
            (example,),
            input_names=["pixels"],
            output_names=ONNX_OUTPUTS,
            dynamic_shapes=({0: "batch"},),
            opset_version=_OPSET,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    header = {
        "format": ONNX_FORMAT,
        "classes": bundle.classes,
        "preprocessing": asdict(bundle.preprocessing),
        "coverage": bundle.calibration.coverage,
        "unknown_rate": bundle.calibration.unknown_rate,
        "notes": bundle.calibration.notes(),
    }
    program.model.metadata_props["fieldmark"] = json.dumps(header)
    return program.model_proto


@torch.no_grad()
def _onnx_gap(path: Path, bundle: ModelBundle, pixels: Tensor) -> float:
    """The file's largest gap from the model as `predict` runs it, at two new batch sizes."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # on by default, and read at import
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    gaps: list[float] = []
    for batch in (pixels[:1], pixels[1:]):
        found = list(map(torch.from_numpy, session.run(ONNX_OUTPUTS, {"pixels": batch.numpy()})))
        features = bundle.net.features(bundle.preprocessing.normalise(batch))
        logits = bundle.net.head(features)
        expected = (
            bundle.calibration.probabilities(logits),
            normalize(features),
            bundle.ood_score(features, logits),
            # From the file's own scores: rounding may put one on the other side of a threshold.
            *_flags(bundle.calibration, found[0], found[2]),
        )
        gaps += map(_largest_gap, expected, found)
    return max(gaps)


def _flags(
    calibration: Calibration, probabilities: Tensor, ood_score: Tensor
) -> tuple[Tensor, Tensor]:
    """unknown (B,) and candidates (B, C)."""
    ranked = probabilities.sort(descending=True).values
    counts = calibration.candidate_counts(ranked)[:, None]
    last = ranked.gather(1, (counts - 1).clamp_min(0))
    return calibration.is_unknown(ood_score), (probabilities >= last) & (counts > 0)


def _for_one_size(net: Net) -> Net:
    """A ViT is rebuilt for one input size, or the graph would resample its position embedding."""
    inputs = net.backbone.inputs
    members = (Member(_at_own_size(each.backbone), inputs, each.scale) for each in members_of(net))
    return Net(_at_own_size(net.backbone), net.head, net.neck, members)


def _at_own_size(backbone: Backbone) -> Backbone:
    if not getattr(backbone.model, "dynamic_img_size", False):
        return backbone
    name, arguments = _timm_arguments(backbone)
    with torch.random.fork_rng(devices=[]):
        model: Any = timm.create_model(name, **arguments)
    model.reset_classifier(0)
    model.load_state_dict(backbone.model.state_dict(), assign=True)
    rebuilt = copy(backbone)
    rebuilt._modules = {"model": model}
    return rebuilt


@contextmanager
def _without_warnings() -> Iterator[None]:
    """The exporter warns of its own internals; the check that follows says if the file is good."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _timm_arguments(backbone: Backbone) -> tuple[str, dict[str, Any]]:
    """The name and the arguments that build this backbone for its one input size."""
    architecture = describe(backbone.spec.architecture)
    arguments = {**architecture.arguments, **backbone.spec.arguments}
    if getattr(backbone.model, "dynamic_img_size", False):
        arguments |= {"img_size": backbone.spec.size, "dynamic_img_size": False}
    elif architecture.config["fixed_input_size"]:
        arguments["img_size"] = (backbone.spec.size,) * 2
    return architecture.timm_name.partition(".")[0], arguments


def _write_timm(folder: Path, bundle: ModelBundle) -> None:
    backbone = bundle.net.backbone
    weights = {name: tensor.contiguous() for name, tensor in backbone.model.state_dict().items()}
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".partial-", dir=folder.parent) as scratch:
            partial = Path(scratch)
            write_json(partial / "config.json", _timm_config(bundle))
            write_bytes(partial / "model.safetensors", save(weights, {"format": "pt"}))
            _verify_timm(partial, bundle)
            folder.mkdir(exist_ok=True)
            for file in sorted(partial.iterdir(), reverse=True):  # the config last
                file.replace(folder / file.name)
    except OSError as error:
        raise unwritable(folder, error) from error


def _timm_config(bundle: ModelBundle) -> dict[str, Any]:
    backbone, inputs = bundle.net.backbone, bundle.preprocessing
    name, arguments = _timm_arguments(backbone)
    source = describe(backbone.spec.architecture).config
    return {
        "architecture": name,
        "num_classes": 0,
        "model_args": arguments,
        "pretrained_cfg": {
            "input_size": (3, inputs.size, inputs.size),
            "fixed_input_size": "img_size" in arguments,
            "interpolation": inputs.interpolation,
            "crop_pct": inputs.eval_crop,
            "crop_mode": "squash" if inputs.resize == "squash" else "center",
            "mean": inputs.mean,
            "std": inputs.std,
            **{key: source.get(key) for key in ("first_conv", "classifier")},
            "license": backbone.origin.get("licence", source["license"]),
        },
    }


@torch.no_grad()
def _verify_timm(folder: Path, bundle: ModelBundle) -> None:
    backbone, inputs = bundle.net.backbone, bundle.preprocessing
    images = inputs.normalise(_synthetic_pixels(inputs, 2))
    refusal = FieldmarkError(
        f"timm's own {_timm_arguments(backbone)[0]} does not give the features of "
        f"{backbone.spec.architecture}, so nothing was written. Use --onnx instead."
    )
    try:
        with torch.random.fork_rng(devices=[]):
            loaded = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    except (RuntimeError, LookupError) as error:  # its layers differ
        raise refusal from error
    if _largest_gap(normalize(backbone.model(images)), normalize(loaded(images))) > _TOLERANCE:
        raise refusal


def _synthetic_pixels(inputs: Preprocessing, count: int) -> Tensor:
    """uint8 (count, size, size, 3): coloured blobs, finer from one picture to the next."""
    rng = np.random.default_rng(0)
    grids = (rng.integers(0, 256, (side, side, 3), np.uint8) for side in 3 + 5 * np.arange(count))
    return torch.from_numpy(np.stack([inputs.view(Image.fromarray(grid)) for grid in grids]))


def _largest_gap(ours: Tensor, theirs: Tensor) -> float:
    """Infinite where the shapes differ or a value is not a number."""
    if ours.shape != theirs.shape:
        return torch.inf
    return (ours.double() - theirs.double()).abs().nan_to_num(torch.inf).max().item()
