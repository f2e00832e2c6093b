"""Outputs on held-out photos, which choose among models and calibrate the chosen one."""

from typing import NamedTuple

import torch
from torch import Tensor

from fieldmark.parts.balance import class_weights


class HeldOut(NamedTuple):
    """Photos, each scored by a model that had not been fitted on it."""

    logits: Tensor  # (N, C)
    labels: Tensor  # (N,)
    ood_scores: Tensor  # (N,)

    def top1(self) -> float:
        return (self.logits.argmax(1) == self.labels).double().mean().item()

    def weights(self, balanced: bool) -> Tensor | int:
        """Each photo's weight, 1 on average. If `balanced`, every class counts alike."""
        return class_weights(self.labels) * len(self.labels) if balanced else 1

    def loss(self, balanced: bool) -> float:
        """The error rate plus the Brier score, by which whole models are compared."""
        is_wrong = self.logits.argmax(1) != self.labels
        return (self.brier(balanced) + self.weights(balanced) * is_wrong).mean().item()

    def brier(self, balanced: bool) -> Tensor:
        """Each photo's Brier score (N,), at the temperature that minimises their sum.

        It follows the error rate, but is much less noisy on a hundred photos.
        """
        weights, below_top = self.weights(balanced), self.logits - self.logits.amax(1, keepdim=True)

        def at(temperature: float) -> Tensor:
            # The floor changes no sum, and keeps slow denormal numbers out.
            probabilities = (below_top / temperature).clamp_min_(-40).softmax(1)
            of_label = probabilities.gather(1, self.labels[:, None])[:, 0]
            return weights * (probabilities.square().sum(1) - 2 * of_label + 1)

        return min(map(at, torch.logspace(-0.7, 0.7, 15).tolist()), key=lambda each: each.sum())
