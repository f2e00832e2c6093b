"""One split as batches on the device."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from fieldmark import progress
from fieldmark.algorithms.base import Batch
from fieldmark.data.threads import batched
from fieldmark.engine.inputs import Inputs, View
from fieldmark.engine.runtime import Runtime
from fieldmark.engine.sampler import Indices
from fieldmark.models.devices import inference_batch_size
from fieldmark.parts.ranks import all_gather


class Loader:
    def __init__(self, inputs: Inputs, labels: Sequence[int], runtime: Runtime) -> None:
        self.inputs = inputs
        self.labels = torch.tensor(labels, dtype=torch.long, device=runtime.device)
        self.runtime = runtime

    def __len__(self) -> int:
        return len(self.labels)

    @torch.no_grad()
    def encode(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        if not len(self):
            return torch.empty(0, device=self.labels.device)
        # Every rank takes an equal share; the last is padded, and the padding cut off again.
        share = math.ceil(len(self) / self.runtime.ranks)
        first = self.runtime.rank * share
        photos = [min(photo, len(self) - 1) for photo in range(first, first + share)]
        outputs = []
        with progress.bar("Encoding", share) as advance:
            for batch in self.batches(inference_batch_size(self.runtime.device), photos):
                with self.runtime.autocast():
                    outputs.append(function(batch.images).float())
                advance(len(batch.labels))
        return all_gather(torch.cat(outputs))[: len(self)]

    def batches(self, size: int, indices: Sequence[int] | None = None) -> Iterator[Batch]:
        photos = range(len(self)) if indices is None else [int(index) for index in indices]
        loaded = self.inputs.load(batched(map(View, photos), size))
        labels = self.labels if indices is None else self.labels[list(photos)]
        for images, batch_labels in zip(loaded, labels.split(size), strict=bool(photos)):
            yield Batch((images,), batch_labels)

    def augmented(
        self, shares: Sequence[Indices], views: Sequence[float | None]
    ) -> Iterator[Batch]:
        """A training batch for each share, with a random view for each crop area in `views`."""
        requests = (
            [
                View(photo, lap, number, crop_area)
                for number, crop_area in enumerate(views)
                for photo, lap in draws.tolist()
            ]
            for draws in shares
        )
        photos = torch.from_numpy(np.concatenate(shares)[:, 0]).to(self.labels.device)
        labels = self.labels[photos].split([len(draws) for draws in shares])
        for images, batch_labels in zip(self.inputs.load(requests), labels, strict=True):
            yield Batch(images.split(len(batch_labels)), batch_labels)
