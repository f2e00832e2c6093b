"""What a run's classes are called, as a text encoder reads it."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fieldmark.errors import FieldmarkError
from fieldmark.heads.names import name_weights
from fieldmark.models.text import reads_text
from fieldmark.progress import logger


class ClassNames:
    """Gives zero-shot heads, and encodes each name once."""

    def __init__(self, descriptions: Mapping[str, str], are_needed: bool) -> None:
        """`are_needed`: some class has nothing but its name, so the run cannot do without them."""
        self.descriptions, self.are_needed = descriptions, are_needed
        self._rows: dict[tuple[str, str], Tensor] = {}
        self._unavailable: set[str] = set()

    def weights(self, architecture: str, classes: Sequence[str]) -> Tensor | None:
        """(C, D), or None if the backbone has no text tower or that cannot be had."""
        if not reads_text(architecture) or architecture in self._unavailable:
            return None
        if new := [name for name in classes if (architecture, name) not in self._rows]:
            texts = [self.descriptions.get(name, name) for name in new]
            try:
                rows = name_weights(architecture, texts)
            except FieldmarkError as error:
                if self.are_needed:
                    raise
                logger.warning(f"Note: the class names go unused. {error}")
                self._unavailable.add(architecture)
                return None
            self._rows.update(zip(((architecture, name) for name in new), rows, strict=True))
        return torch.stack([self._rows[architecture, name] for name in classes])
