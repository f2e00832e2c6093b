"""The latest keys of every class."""

import torch
from torch import Tensor, nn

from fieldmark.parts.contrast import unit
from fieldmark.parts.ranks import all_gather


class ClassQueue(nn.Module):
    """A ring of `slots` keys of `shape` for each class: empty at first, or random unit vectors."""

    keys: Tensor  # (C, K, *shape)
    written: Tensor  # (C,), keys received so far

    def __init__(self, classes: int, slots: int, *shape: int, random: bool = False) -> None:
        super().__init__()
        if min(classes, slots, *shape) < 1:
            raise ValueError(f"A queue's sizes must be positive, not {(classes, slots, *shape)}.")
        size = (classes, slots, *shape)
        self.register_buffer("keys", unit(torch.randn(size)) if random else torch.zeros(size))
        self.register_buffer("written", torch.full((classes,), slots if random else 0))

    def read(self) -> tuple[Tensor, Tensor]:
        """A copy of the keys, so that `push` may precede the backward pass, and which are real."""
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
        last = (same_slot * torch.arange(len(labels), device=labels.device)).amax(1)
        self.keys[labels, slots] = keys[last]
        self.written.index_add_(0, labels, torch.ones_like(labels))
