"""A trained classifier."""

from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from fieldmark.data.files import find_photos
from fieldmark.data.photos import UnreadablePhoto, decode
from fieldmark.data.threads import ahead, chunks
from fieldmark.data.views import Pixels
from fieldmark.errors import FieldmarkError
from fieldmark.inference.model_file import Contents, read_model
from fieldmark.inference.predictions import Failure, Guess, Prediction
from fieldmark.models.devices import choose_device, inference_batch
from fieldmark.runs.files import user_path

Photo = str | PathLike[str] | Image.Image | NDArray[Any]
Source = Path | Image.Image | NDArray[Any]


class Model:
    """Made by `fieldmark.load`. It runs in fp32, whatever training used."""

    def __init__(self, contents: Contents, device: torch.device) -> None:
        self._contents = contents
        self._device = device
        contents.net.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @property
    def classes(self) -> list[str]:
        return list(self._contents.classes)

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
        for path, result in stream_logits(self, _sources(photos)):
            if isinstance(result, FieldmarkError):
                yield Failure(path=path, error=str(result))
            else:
                yield self._prediction(path, result, top)

    def _prediction(self, path: str | None, logits: Tensor, top: int) -> Prediction:
        classes, calibration = self._contents.classes, self._contents.calibration
        ranked, order = calibration.probabilities(logits[None]).sort(descending=True, stable=True)
        candidates = int(calibration.candidate_counts(ranked))
        names = [classes[index] for index in order[0, : max(top, candidates)].tolist()]
        confidences = ranked[0, :top].tolist()
        return Prediction(
            path=path,
            label=names[0],
            confidence=confidences[0],
            top=[Guess(label=n, confidence=c) for n, c in zip(names, confidences, strict=False)],
            unknown=confidences[0] < calibration.unknown_below,
            candidates=names[:candidates],
        )


def load(model: str | PathLike[str], *, device: str = "auto") -> Model:
    """Open a run folder or its model.safetensors. Needs no network, and runs no code from it."""
    return Model(read_model(user_path(model)), choose_device(device))


def predict(
    model: Model | str | PathLike[str], photos: Photo | Iterable[Photo], *, top: int = 5
) -> list[Prediction]:
    """`load(model).predict(photos)`."""
    return (model if isinstance(model, Model) else load(model)).predict(photos, top=top)


def stream_logits(
    model: Model, sources: Iterable[Source | tuple[Path, FieldmarkError]]
) -> Iterator[tuple[str | None, Tensor | FieldmarkError]]:
    """Each photo's path with its logits or its error, in order. Decoding runs ahead."""
    net, inputs = model._contents.net, model._contents.preprocessing

    def read(source: Any) -> tuple[str | None, Pixels | FieldmarkError]:
        if isinstance(source, tuple):
            return str(source[0]), source[1]
        path = str(source) if isinstance(source, Path) else None
        try:
            return path, inputs.view(decode(source, inputs.decode_side))
        except UnreadablePhoto as error:
            return path, error

    size = inference_batch(model._device)
    for batch in chunks(ahead(read, sources, depth=size), size):
        views = [view for _, view in batch if isinstance(view, np.ndarray)]
        rows: Iterator[Tensor] = iter(())
        if views:
            with torch.no_grad():
                pixels = torch.from_numpy(np.stack(views)).to(model._device)
                rows = iter(net(inputs.normalise(pixels)).cpu())
        for path, view in batch:
            yield path, view if isinstance(view, FieldmarkError) else next(rows)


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
