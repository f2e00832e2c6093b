"""The latest labelled rows, in a ring."""

import torch
from torch import Tensor, nn

from fieldmark.parts.ranks import all_gather


class FifoBank(nn.Module):
    """`size` rows of the given shape with their labels; a new row replaces the oldest.

    It starts as zeros and does not track which rows are real: `fill` it before reading.
    """

    rows: Tensor
    labels: Tensor
    oldest: Tensor

    def __init__(self, size: int, *shape: int) -> None:
        super().__init__()
        self.register_buffer("rows", torch.zeros(size, *shape))
        self.register_buffer("labels", torch.zeros(size, dtype=torch.long))
        self.register_buffer("oldest", torch.zeros((), dtype=torch.long))

    def __len__(self) -> int:
        return len(self.labels)

    def fill(self, rows: Tensor, labels: Tensor) -> None:
        """Replace everything, oldest first. All ranks must pass the same rows."""
        self.rows.copy_(rows.detach())
        self.labels.copy_(labels)
        self.oldest.zero_()

    def push(self, rows: Tensor, labels: Tensor) -> None:
        """Add every rank's rows; of more than fit, the last."""
        size = len(self)
        rows, labels = all_gather(rows)[-size:], all_gather(labels)[-size:]
        slots = (self.oldest + torch.arange(len(labels), device=labels.device)) % size
        self.rows.index_copy_(0, slots, rows.to(self.rows.dtype))
        self.labels.index_copy_(0, slots, labels)
        self.oldest.add_(len(labels)).remainder_(size)
