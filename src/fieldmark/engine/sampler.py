"""Which photos each step sees: a function of the seed and the epoch alone."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]  # (B, 2): a photo's index, and the lap over the data that draws it


@dataclass(frozen=True, kw_only=True)
class BatchSampler:
    photos: int
    batch_size: int
    seed: int
    parts: int = 1  # ranks times accumulation: a batch is cut into this many equal shares
    fixed_steps: int | None = None  # an epoch of this many full batches, in place of one lap

    @property
    def steps(self) -> int:
        if self.fixed_steps:
            return self.fixed_steps
        # Batch norm needs two photos in every share.
        return max(1, min(math.ceil(self.photos / self.batch_size), self.photos // 2 // self.parts))

    def epoch(self, epoch: int) -> list[list[Indices]]:
        """Each step's shares. A lap is cut evenly, so that no step rests on a photo or two."""
        length = self.fixed_steps * self.batch_size if self.fixed_steps else self.photos
        first_lap, start = divmod(epoch * length, self.photos)
        laps = range(first_lap, first_lap + math.ceil((start + length) / self.photos))
        draws = np.concatenate([self._lap(lap) for lap in laps])[start : start + length]
        # Shares must be equal, so up to parts - 1 photos are seen twice.
        rounds = max(math.ceil(length / self.parts), 2 * self.steps)
        dealt = np.resize(draws, (rounds, self.parts, 2))
        return [list(batch.swapaxes(0, 1)) for batch in np.array_split(dealt, self.steps)]

    def _lap(self, lap: int) -> Indices:
        indices = np.random.default_rng([self.seed, lap]).permutation(self.photos)
        return np.stack([indices, np.full_like(indices, lap)], axis=1)
