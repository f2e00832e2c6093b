"""The whole classifier as one ONNX file, from pixels to calibrated answers."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import asdict
from pathlib import Path
from typing import Any
from warnings import catch_warnings

import timm
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from fieldmark.errors import FieldmarkError
from fieldmark.evaluation.calibration import Calibration
from fieldmark.inference.model_file import ModelBundle
from fieldmark.inference.parity import TOLERANCE, drawn_pixels, largest_gap
from fieldmark.inference.timm_folder import timm_arguments
from fieldmark.models.net import Net
from fieldmark.runs.files import atomic

FORMAT = 1
OUTPUTS = ("probabilities", "embedding", "familiarity", "unknown", "candidates")
_OPSET = 18
_MAX_BYTES = 2_100_000_000  # a protocol buffer holds 2 GiB


class _Classifier(nn.Module):
    """uint8 (B, size, size, 3) -> OUTPUTS."""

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


def write_onnx(path: Path, bundle: ModelBundle) -> float:
    """Returns the largest gap between the file's outputs and PyTorch's."""
    name = bundle.net.backbone.spec.architecture
    if sum(tensor.nbytes for tensor in bundle.net.state_dict().values()) > _MAX_BYTES:
        raise FieldmarkError(f"{name} is over 2 GB, too large for one ONNX file. Use --timm.")
    pixels = drawn_pixels(bundle.preprocessing, 4)
    with atomic(path) as partial:
        partial.touch()  # a place that cannot be written is refused before the long work
        try:
            partial.write_bytes(_convert(bundle, pixels[:2]).SerializeToString())
        except torch.onnx.OnnxExporterError as error:
            raise FieldmarkError(
                f"PyTorch cannot convert {name} to ONNX ({type(error).__name__}). "
                "Use --timm, or train with another --backbone."
            ) from error
        gap = _gap(partial, bundle, pixels)
        if gap > TOLERANCE:
            raise FieldmarkError(
                f"As ONNX, {name} differs from PyTorch by {gap:.2g}, so {path} was not written. "
                "Upgrade torch, onnxscript and onnxruntime, or train with another --backbone."
            )
    return gap


def _convert(bundle: ModelBundle, example: Tensor) -> Any:
    with _without_warnings():
        program = torch.onnx.export(
            _Classifier(bundle).eval(),
            (example,),
            input_names=["pixels"],
            output_names=OUTPUTS,
            dynamic_shapes=({0: "batch"},),
            opset_version=_OPSET,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    header = {
        "format": FORMAT,
        "classes": bundle.classes,
        "preprocessing": asdict(bundle.preprocessing),
        "coverage": bundle.calibration.coverage,
        "unknown_rate": bundle.calibration.unknown_rate,
        "notes": bundle.calibration.notes(),
    }
    program.model.metadata_props["fieldmark"] = json.dumps(header)
    return program.model_proto


@torch.no_grad()
def _gap(path: Path, bundle: ModelBundle, pixels: Tensor) -> float:
    """Against the model as `predict` runs it, at batch sizes other than the example's."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # on by default, and read at import
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    gaps: list[float] = []
    for batch in (pixels[:1], pixels[1:]):
        found = list(map(torch.from_numpy, session.run(OUTPUTS, {"pixels": batch.numpy()})))
        features = bundle.net.features(bundle.preprocessing.normalise(batch))
        logits = bundle.net.head(features)
        expected = (
            bundle.calibration.probabilities(logits),
            normalize(features),
            bundle.ood_score(features, logits),
            # From the file's own scores: rounding may put one on the other side of a threshold.
            *_flags(bundle.calibration, found[0], found[2]),
        )
        gaps += map(largest_gap, expected, found)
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
    """While it is exported, a ViT that takes any size resamples its position embedding."""
    if not getattr(net.backbone.model, "dynamic_img_size", False):
        return net
    name, arguments = timm_arguments(net.backbone)
    with torch.random.fork_rng(devices=[]):
        model: Any = timm.create_model(name, **arguments)
    model.reset_classifier(0)
    model.load_state_dict(net.backbone.model.state_dict(), assign=True)
    backbone = copy(net.backbone)
    backbone._modules = {"model": model}
    return Net(backbone, net.head, net.neck)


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
