"""When a stage's state is worth writing to disk."""

from collections.abc import Callable
from time import monotonic
from typing import Any, Protocol

from torch import Tensor
from torch.utils._pytree import tree_leaves

# A second of training for each 10 MB keeps a disk that writes 200 MB/s to a twentieth of the time.
_BYTES_PER_SECOND = 10e6
_ALWAYS_BYTES = 32e6


class Checkpoints(Protocol):
    """Where each stage keeps its state."""

    def load(self, stage: str) -> dict[str, Any] | None: ...

    def save(self, stage: str, state: dict[str, Any]) -> None: ...


class Checkpointer:
    """Writes one stage's state between epochs: the larger it is, the less often."""

    def __init__(
        self, checkpoints: Checkpoints, stage: str, get_state: Callable[[], dict[str, Any]]
    ) -> None:
        self.checkpoints, self.stage, self.get_state = checkpoints, stage, get_state
        self._written_at, self._is_behind = monotonic(), False

    def after_epoch(self) -> None:
        self._is_behind = True
        leaves = tree_leaves(self.get_state())
        size = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))
        if size <= max(_ALWAYS_BYTES, (monotonic() - self._written_at) * _BYTES_PER_SECOND):
            self.flush()

    def flush(self) -> None:
        """Write the last epoch, unless that is done. No step may have been taken since it."""
        if self._is_behind:
            self.checkpoints.save(self.stage, self.get_state())
            self._written_at, self._is_behind = monotonic(), False
