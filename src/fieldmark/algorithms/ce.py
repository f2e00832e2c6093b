"""Plain fine-tuning."""

from torch import Tensor

from fieldmark.algorithms.base import Batch, Method


class CE(Method):
    """Plain fine-tuning: a new head and cross-entropy."""

    needs_pixels = False

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return {"ce": self.ce(self.net(batch.images), batch.labels)}
