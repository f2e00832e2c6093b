"""A trained classifier."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize

from fieldmark.data.files import find_photos
from fieldmark.data.photos import UnreadablePhoto, decode
from fieldmark.data.threads import batched, prefetch
from fieldmark.data.views import Pixels
from fieldmark.errors import FieldmarkError
from fieldmark.evaluation.calibration import COVERAGE, UNKNOWN_RATE
from fieldmark.inference.model_file import ModelBundle, read_model
from fieldmark.inference.predictions import Failure, Guess, Prediction
from fieldmark.models.devices import choose_device, inference_batch_size, to_device
from fieldmark.runs.files import user_path

Photo = str | PathLike[str] | Image.Image | NDArray[Any]
Source = Path | Image.Image | NDArray[Any]


class Output(NamedTuple):
    logits: Tensor  # (C,)
    features: Tensor  # (D,), the head's input


class Model:
    """Made by `fieldmark.load`. It runs in fp32, whatever training used."""

    def __init__(self, bundle: ModelBundle, device: torch.device) -> None:
        self.bundle = bundle
        self.device = device
        to_device(bundle.net, device)

    @property
    def classes(self) -> list[str]:
        return list(self.bundle.classes)

    @property
    def notes(self) -> list[str]:
        """Which of the rates are not guaranteed, and why."""
        return self.bundle.calibration.notes()

    def predict(self, photos: Photo | Iterable[Photo], *, top: int = 5) -> list[Prediction]:
        """Label files, folders, PIL images or arrays. A photo that cannot be read is an error."""
        predictions = []
        for result in self.stream(photos, top=top):
            if isinstance(result, Failure):
                raise FieldmarkError(result.error)
            predictions.append(result)
        return predictions

    def stream(
        self, photos: Photo | Iterable[Photo], *, top: int = 5
    ) -> Iterator[Prediction | Failure]:
        """As `predict`, in constant memory, with a Failure for a photo that cannot be read."""
        if top < 1:
            raise FieldmarkError(f"top must be at least 1, not {top}.")
        for path, result in stream_outputs(self, _sources(photos)):
            if isinstance(result, FieldmarkError):
                yield Failure(path=path, error=str(result))
            else:
                yield self._prediction(path, result, top)

    def embed(self, photos: Photo | Iterable[Photo]) -> NDArray[np.float32]:
        """(N, D) rows of length 1, in `predict`'s order: a dot product is a cosine similarity."""

        def rows() -> Iterator[NDArray[np.float32]]:
            for _, result in stream_outputs(self, _sources(photos)):
                if isinstance(result, FieldmarkError):
                    raise result
                yield normalize(result.features, dim=0).numpy()

        return np.fromiter(rows(), np.dtype((np.float32, self.bundle.net.head.in_features)))

    def _prediction(self, path: str | None, output: Output, top: int) -> Prediction:
        logits, features = output
        classes, calibration = self.bundle.classes, self.bundle.calibration
        ranked, order = calibration.probabilities(logits[None]).sort(descending=True, stable=True)
        candidates = int(calibration.candidate_counts(ranked))
        names = [classes[index] for index in order[0, : max(top, candidates)].tolist()]
        confidences = ranked[0, :top].tolist()
        ood_score = self.bundle.ood_score(features[None], logits[None])
        return Prediction(
            path=path,
            label=names[0],
            confidence=confidences[0],
            top=[Guess(label=n, confidence=c) for n, c in zip(names, confidences, strict=False)],
            unknown=bool(calibration.is_unknown(ood_score)),
            candidates=names[:candidates],
        )


def load(
    model: str | PathLike[str],
    *,
    device: str = "auto",
    coverage: float = COVERAGE,
    unknown_rate: float = UNKNOWN_RATE,
) -> Model:
    """Open a run folder or its model.safetensors. Needs no network, and runs no code from it.

    `coverage` is how often `candidates` should hold the true class, and `unknown_rate` how often
    a photo that does belong to a class may be flagged as `unknown`.
    """
    bundle = read_model(user_path(model))
    calibration = bundle.calibration.at(coverage, unknown_rate)
    return Model(replace(bundle, calibration=calibration), choose_device(device))


def predict(
    model: Model | str | PathLike[str], photos: Photo | Iterable[Photo], *, top: int = 5
) -> list[Prediction]:
    """`load(model).predict(photos)`."""
    return (model if isinstance(model, Model) else load(model)).predict(photos, top=top)


def stream_outputs(
    model: Model, sources: Iterable[Source | tuple[Path, FieldmarkError]]
) -> Iterator[tuple[str | None, Output | FieldmarkError]]:
    """Each photo's path with its output or its error, in order. Decoding runs ahead."""
    net, inputs = model.bundle.net, model.bundle.preprocessing

    def read(source: Any) -> tuple[str | None, Pixels | FieldmarkError]:
        if isinstance(source, tuple):
            return str(source[0]), source[1]
        path = str(source) if isinstance(source, Path) else None
        try:
            return path, inputs.view(decode(source, inputs.decode_side))
        except UnreadablePhoto as error:
            return path, error

    size = inference_batch_size(model.device)
    for batch in batched(prefetch(read, sources, depth=size), size):
        views = [view for _, view in batch if isinstance(view, np.ndarray)]
        rows: Iterator[Output] = iter(())
        if views:
            with torch.no_grad():
                features = net.features(inputs.normalise(_stacked(views, model.device)))
                rows = map(Output, net.head(features).cpu(), features.cpu())
        for path, view in batch:
            yield path, view if isinstance(view, FieldmarkError) else next(rows)


def _stacked(views: list[Pixels], device: torch.device) -> Tensor:
    shape = (len(views), *views[0].shape)
    is_cuda = device.type == "cuda"
    pixels = torch.empty(shape, dtype=torch.uint8, pin_memory=is_cuda)
    np.stack(views, out=pixels.numpy())
    return pixels.to(device, non_blocking=is_cuda)


def _sources(photos: Any) -> Iterator[Source | tuple[Path, FieldmarkError]]:
    is_stack = isinstance(photos, np.ndarray) and photos.ndim == 4
    is_one = not is_stack and (
        isinstance(photos, str | bytes | np.ndarray) or not isinstance(photos, Iterable)
    )
    for photo in [photos] if is_one else photos:
        if isinstance(photo, str | PathLike):
            try:
                yield from find_photos([Path(photo)])
            except FieldmarkError as error:  # one empty folder does not stop the others
                yield Path(photo), error
        elif isinstance(photo, Image.Image):
            # A lazily opened image may be closed, or given again, before a thread reads it.
            yield decode(photo)
        elif isinstance(photo, np.ndarray):
            yield photo.copy()  # a camera loop may reuse its buffer
        else:
            raise FieldmarkError(
                f"A photo is a path, a PIL image or a NumPy array, not {type(photo).__name__}."
            )
