"""One split as batches on the device."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from fieldmark import progress
from fieldmark.algorithms.base import Batch
from fieldmark.data.threads import batched
from fieldmark.engine.datasets import FeatureDataset, PixelDataset, View
from fieldmark.engine.mixup import Mixup
from fieldmark.engine.runtime import Runtime
from fieldmark.engine.sampler import Indices
from fieldmark.models.devices import inference_batch_size, split_if_out_of_memory


class Loader:
    """A dataset with its labels. Methods see it as `Task.train` or `Task.val`."""

    def __init__(
        self,
        dataset: PixelDataset | FeatureDataset,
        labels: Sequence[int],
        runtime: Runtime,
        mixup: Mixup | None = None,
    ) -> None:
        self.dataset = dataset
        self.labels = torch.tensor(labels, dtype=torch.long, device=runtime.device)
        self.runtime = runtime
        self.mixup = mixup

    def __len__(self) -> int:
        return len(self.labels)

    @torch.no_grad()
    def encode(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        def encode_shard(photos: Sequence[int]) -> Tensor:
            outputs = []
            with progress.bar("Encoding", len(photos)) as advance:
                for batch in self.batches(inference_batch_size(self.runtime.device), photos):
                    with self.runtime.autocast():
                        outputs.append(split_if_out_of_memory(function, batch.images).float())
                    advance(len(batch.labels))
            return torch.cat(outputs)

        if not len(self):
            return torch.empty(0, device=self.labels.device)
        return self.runtime.sharded(encode_shard, range(len(self)))

    def batches(self, size: int, indices: Sequence[int] | None = None) -> Iterator[Batch]:
        photos = range(len(self)) if indices is None else [int(index) for index in indices]
        loaded = self.dataset.load(batched(map(View, photos), size))
        chunks = torch.tensor(photos, dtype=torch.long, device=self.labels.device).split(size)
        for images, rows in zip(loaded, chunks, strict=bool(photos)):
            yield Batch((images,), self.labels[rows], rows)

    def augmented(
        self, micro_batches: Sequence[Indices], views: Sequence[float | None]
    ) -> Iterator[Batch]:
        """The training batches, with a random view for each crop area in `views`."""
        requests = (
            [
                View(photo, epoch, number, crop_area)
                for number, crop_area in enumerate(views)
                for photo, epoch in indices.tolist()
            ]
            for indices in micro_batches
        )
        photos = torch.from_numpy(np.concatenate(micro_batches)[:, 0]).to(self.labels.device)
        sizes = [len(indices) for indices in micro_batches]
        batches = (
            Batch(images.split(len(rows)), self.labels[rows], rows)
            for images, rows in zip(self.dataset.load(requests), photos.split(sizes), strict=True)
        )
        if self.mixup is None:
            yield from batches
        else:  # the first photo and its pass differ between epochs and between ranks
            shares = self.mixup.shares(len(photos), micro_batches[0][0].tolist())
            yield from map(self.mixup, batches, shares.to(photos.device).split(sizes))
