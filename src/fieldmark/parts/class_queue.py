"""The latest keys of every class."""

import torch
from torch import Tensor, nn

from fieldmark.parts.contrast import l2_normalise
from fieldmark.parts.ranks import all_gather


class ClassQueue(nn.Module):
    """A first-in, first-out queue of keys for each class, for contrastive losses.

    Args:
        classes: The number of classes, C.
        slots: The number of keys kept for each class, K.
        *shape: The shape of one key.
        random: Start full of random unit vectors, in place of empty.

    Raises:
        ValueError: If a size is not positive.

    Example:
        >>> queue = ClassQueue(2, 3, 64)
        >>> queue.push(torch.randn(1, 64), torch.tensor([1]))
        >>> keys, filled = queue.read()
        >>> filled.sum(1).tolist()
        [0, 1]
    """

    keys: Tensor  # (C, K, *shape)
    written: Tensor  # (C,), keys received so far

    def __init__(self, classes: int, slots: int, *shape: int, random: bool = False) -> None:
        super().__init__()
        if min(classes, slots, *shape) < 1:
            raise ValueError(f"A queue's sizes must be positive, not {(classes, slots, *shape)}.")
        size = (classes, slots, *shape)
        self.register_buffer(
            "keys", l2_normalise(torch.randn(size)) if random else torch.zeros(size)
        )
        self.register_buffer("written", torch.full((classes,), slots if random else 0))

    def read(self) -> tuple[Tensor, Tensor]:
        """Return the keys (C, K, *shape) and a (C, K) mask of the slots that have been written.

        The keys are a copy, so `push` may precede the backward pass.
        """
        slots = torch.arange(self.keys.shape[1], device=self.keys.device)
        return self.keys.clone(), slots < self.written[:, None]

    @torch.no_grad()
    def push(self, keys: Tensor, labels: Tensor) -> None:
        """Add the (B, *shape) keys of all ranks in order, each over the oldest of its class."""
        keys, labels = all_gather(keys.to(self.keys.dtype)), all_gather(labels)
        same_class = labels[:, None] == labels
        slots = (self.written[labels] + same_class.tril(-1).sum(1)) % self.keys.shape[1]
        # A class may wrap around within a batch. Writes to one slot have no defined order, so
        # all of them carry the last key.
        same_slot = same_class & (slots[:, None] == slots)
        last = torch.arange(len(labels), device=labels.device).where(same_slot, 0).amax(1)
        self.keys[labels, slots] = keys[last]
        self.written.index_add_(0, labels, torch.ones_like(labels))
