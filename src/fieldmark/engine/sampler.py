"""Which photos each step sees: a function of the seed and the epoch alone."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]  # (B, 2): a photo's index, and the pass over the data that draws it


@dataclass(frozen=True, kw_only=True)
class BatchSampler:
    """Shuffles the photos into batches, and cuts each batch into equal micro-batches."""

    photos: int
    batch_size: int
    seed: int
    micro_batches: int = 1  # of a batch: the ranks times the accumulated passes
    fixed_steps: int | None = None  # an epoch of this many full batches, in place of one pass

    @property
    def steps(self) -> int:
        if self.fixed_steps:
            return self.fixed_steps
        most = self.photos // 2 // self.micro_batches  # batch norm needs two photos in each
        return max(1, min(math.ceil(self.photos / self.batch_size), most))

    def epoch(self, epoch: int) -> list[list[Indices]]:
        """Each step's micro-batches. Steps are near-equal, so that none has only a photo or two."""
        length = self.fixed_steps * self.batch_size if self.fixed_steps else self.photos
        first, start = divmod(epoch * length, self.photos)
        passes = range(first, first + math.ceil((start + length) / self.photos))
        indices = np.concatenate([self._shuffled(each) for each in passes])[start : start + length]
        # Micro-batches must be equal, so a few photos may be seen twice.
        rows = max(math.ceil(length / self.micro_batches), 2 * self.steps)
        padded = np.resize(indices, (rows, self.micro_batches, 2))
        return [list(batch.swapaxes(0, 1)) for batch in np.array_split(padded, self.steps)]

    def _shuffled(self, number: int) -> Indices:
        order = np.random.default_rng([self.seed, number]).permutation(self.photos)
        return np.stack([order, np.full_like(order, number)], axis=1)
