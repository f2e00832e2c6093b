"""Training without pretrained weights."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from fieldmark.algorithms.ce import CE


class Scratch(CE):
    """Cross-entropy from random weights: what pre-training is measured against."""

    pretrained = False

    @classmethod
    def overrides(cls, options: Any) -> Mapping[str, Any]:
        return {"blocks": "all"}

    def head_rate_parameters(self) -> Iterable[nn.Parameter]:
        return self.parameters()
