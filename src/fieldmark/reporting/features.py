"""Features that a run did not save: its model, or the pretrained one, sees the photos again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fieldmark import progress
from fieldmark.data.photos import UnreadablePhoto, decode
from fieldmark.data.threads import batched, prefetch
from fieldmark.data.views import Pixels, Preprocessing
from fieldmark.errors import FieldmarkError
from fieldmark.evaluation.arrays import sample_rows
from fieldmark.evaluation.cka import cka_matrix
from fieldmark.evaluation.geometry import prototype_geometry
from fieldmark.inference.model_file import ModelBundle, read_model
from fieldmark.models.backbone import Backbone
from fieldmark.models.devices import choose_device, inference_batch_size
from fieldmark.models.loading import load_backbone
from fieldmark.models.names import is_file_name
from fieldmark.runs.folder import MODEL
from fieldmark.runs.outputs import RunOutputs
from fieldmark.runs.run import Run, RunPath

_MIN_A_CLASS = 5  # for a class mean and a principal component


def run_features(outputs: RunOutputs, device: str = "auto") -> Tensor:
    """(N, D), the head's input for these photos: as saved, or else computed."""
    saved = outputs.features
    if saved is not None:
        return saved
    return _head_inputs(read_model(outputs.folder), _photos(outputs), device)


def pretrained_features(outputs: RunOutputs, device: str = "auto") -> Tensor:
    """(N, D): the same photos through the backbone as it was before tuning."""
    bundle = read_model(outputs.folder)
    backbone = _pretrained(outputs.folder, bundle)
    return torch.cat(list(_passes(backbone, backbone, bundle, _photos(outputs), device)))


def run_geometry(run: RunPath, most: int = 2000, device: str = "auto") -> dict[str, float]:
    """`prototype_geometry` of the finished model, from about `most` photos of each split."""
    folder = Run.open(run).folder
    bundle = read_model(folder)
    picks = sample_rows(len(bundle.classes), max(2, most // _MIN_A_CLASS)).tolist()
    arrays = []
    for split in ("train", "val"):
        by_class = Run(folder).split.by_class(split)
        groups = [by_class.get(bundle.classes[pick], []) for pick in picks]
        chosen = [
            (photos[row], label)
            for label, photos in enumerate(groups)
            for row in sample_rows(len(photos), max(1, most // len(groups))).tolist()
        ]
        features = _head_inputs(bundle, [path for path, _ in chosen], device)
        arrays += [features, torch.tensor([label for _, label in chosen])]
    return prototype_geometry(*arrays)


def layer_cka(
    run: RunPath, other: RunPath | None = None, photos: int = 128, device: str = "auto"
) -> Tensor:
    """(A, B): CKA of `run`'s blocks with `other`'s, or else with its pretrained backbone's.

    Both models see the same seeded sample of `run`'s held-out photos.
    """
    outputs = Run.open(run).outputs()
    paths = _photos(outputs.take(sample_rows(len(outputs.paths), photos)))

    def layers(folder: Path, pretrained: bool) -> list[Tensor]:
        written = (folder / MODEL).stat().st_mtime_ns
        return _layers(folder.resolve(), written, pretrained, paths, device)

    return cka_matrix(
        layers(outputs.folder, False),
        layers(outputs.folder, True) if other is None else layers(Run.open(other).folder, False),
    )


@lru_cache(maxsize=16)
def _layers(
    folder: Path, written: int, pretrained: bool, paths: tuple[Path, ...], device: str
) -> list[Tensor]:
    """Each block's output, averaged over space. `written` tells a run from its replacement."""
    bundle = read_model(folder)
    backbone = _pretrained(folder, bundle) if pretrained else bundle.net.backbone
    blocks = [block for stage in backbone.stages() for block in stage]
    if not blocks:
        raise FieldmarkError(f"The backbone of {folder} has no blocks to compare.")
    seen: dict[nn.Module, Tensor] = {}

    def keep(block: nn.Module, _: Any, output: Any) -> None:
        seen[block] = _averaged(backbone, output if isinstance(output, Tensor) else output[0])

    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_hook(keep))
        passes = _passes(backbone, backbone, bundle, paths, device)
        batches = [[seen[block].cpu() for block in blocks] for _ in passes]
    return [torch.cat(layer) for layer in zip(*batches, strict=True)]


def _averaged(backbone: Backbone, output: Tensor) -> Tensor:
    if output.ndim == 4:
        return output.mean((1, 2) if backbone.structure.layout == "NHWC" else (2, 3))
    prefix = min(backbone.structure.prefix_tokens, output.shape[1] - 1)
    # Tuning acts most on the class token, which an average of the patches would miss.
    return torch.cat([output[:, : min(prefix, 1)].flatten(1), output[:, prefix:].mean(1)], 1)


def _pretrained(folder: Path, bundle: ModelBundle) -> Backbone:
    name, spec = Run(folder).metrics["backbone"], bundle.net.backbone.spec
    architecture = spec.architecture if is_file_name(name) else None
    with torch.random.fork_rng(devices=[]):
        backbone = load_backbone(name, architecture=architecture, size=spec.size)
    return (spec.patches and backbone.with_patches()) or backbone


def _photos(outputs: RunOutputs) -> tuple[Path, ...]:
    return tuple(outputs.root / path for path in outputs.paths)


def _head_inputs(bundle: ModelBundle, paths: Sequence[Path], device: str) -> Tensor:
    net = bundle.net
    passes = _passes(net, net.features, bundle, paths, device)
    return torch.cat([torch.empty(0, net.head.in_features), *passes])


def _passes(
    module: nn.Module,
    encode: Callable[[Tensor], Tensor],
    bundle: ModelBundle,
    paths: Sequence[Path],
    device: str,
) -> Iterator[Tensor]:
    """`encode`, a part of `module`, on the evaluation views, batch by batch."""
    inputs, place = bundle.preprocessing, choose_device(device)
    module.to(place, memory_format=torch.channels_last)  # type: ignore[call-overload]
    views = prefetch(lambda path: _view(inputs, path), paths)
    with progress.bar("Encoding photos", len(paths)) as advance:
        for batch in batched(views, inference_batch_size(place)):
            with torch.no_grad():
                encoded = encode(inputs.normalise(torch.from_numpy(np.stack(batch)).to(place)))
            advance(len(batch))
            yield encoded.to("cpu", copy=True)  # a view would keep all the tokens alive


def _view(inputs: Preprocessing, path: Path) -> Pixels:
    try:
        return inputs.view(decode(path, inputs.decode_side))
    except UnreadablePhoto as error:
        raise FieldmarkError(
            f"{error} This analysis needs the run's photos where they were in training."
        ) from error
