"""Compare sets of patches by optimal transport, and contrast them with queued sets."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fieldmark.parts.contrast import contrast
from fieldmark.parts.patches import top_wrong_classes
from fieldmark.parts.precision import full_precision
from fieldmark.parts.sinkhorn import sinkhorn


@dataclass(frozen=True, kw_only=True)
class PatchMatcher:
    """Concept-Tuning's patch matching. It has no state, and takes patches as unit vectors.

    Calling it gives the similarity of two sets; `loss` is the method's patch term. Gradient flows
    through the patches' dot products, never through the transport plan.

    Args:
        match: What a key gives the loss: its best matched "pairs", or one "emd" similarity.
        temperature: Divides the similarities in the loss.
        negative_classes: How many of the highest-scoring wrong classes supply negative keys.
        positive_pairs: A positive key gives one pair, drawn from this many heaviest in its plan.
        negative_pairs: A negative key gives this many heaviest pairs.
        epsilon: The weight of the transport plan's entropy.
        iterations: The most Sinkhorn iterations for one plan.
        tolerance: Sinkhorn stops once its row potential changes by less than this.

    Raises:
        ValueError: If `match` is unknown, or a count, `temperature` or `epsilon` is not positive.

    Example:
        >>> patches = torch.eye(9)  # nine patches, each a unit vector
        >>> round(PatchMatcher()(patches, patches.flip(0)).item(), 3)
        1.0
    """

    match: Literal["pairs", "emd"] = "pairs"
    temperature: float = 0.07
    negative_classes: int = 100
    positive_pairs: int = 3
    negative_pairs: int = 10
    epsilon: float = 0.01
    iterations: int = 200
    tolerance: float = 1e-3

    def __post_init__(self) -> None:
        if self.match not in ("pairs", "emd"):
            raise ValueError(f"match must be 'pairs' or 'emd', not {self.match!r}.")
        counts = (self.negative_classes, self.positive_pairs, self.negative_pairs, self.iterations)
        if min(counts) < 1 or min(self.temperature, self.epsilon) <= 0:
            raise ValueError(f"Counts, temperature and epsilon must be positive in {self}.")

    @full_precision
    def __call__(self, queries: Tensor, keys: Tensor) -> Tensor:
        """1 minus the earth mover's distance of (..., n, D) and (..., m, D), which broadcast."""
        cosines = queries @ keys.mT
        return (self.plan(cosines) * cosines).sum((-2, -1))

    @full_precision
    def plan(self, cosines: Tensor) -> Tensor:
        """The transport plans (..., n, m) for the costs 1 - `cosines`."""
        return sinkhorn(1 - cosines.detach(), self.epsilon, self.iterations, self.tolerance)

    @full_precision
    def loss(
        self,
        queries: Tensor,
        own: Tensor,
        keys: Tensor,
        filled: Tensor,
        labels: Tensor,
        scores: Tensor,
    ) -> Tensor:
        """Contrast (B, n, D) queries with their `own` keys (B, m, D) and queues (C, K, m, D).

        `filled` (C, K) marks the real keys. The own key and the queue of the query's class are
        positive; the queues of the wrong classes with the highest `scores` (B, C) are negative.
        """
        classes, slots = filled.shape
        chosen = torch.cat(
            [labels[:, None], top_wrong_classes(scores, labels, self.negative_classes)], 1
        )
        rows = chosen + classes * torch.arange(len(labels), device=labels.device)[:, None]
        # One product with every queue is cheaper than a copy of the chosen queues for each query.
        queued = torch.einsum("bnd,ckmd->bcknm", queries, keys).flatten(0, 1)
        queued = queued.index_select(0, rows.flatten()).unflatten(0, rows.shape).flatten(1, 2)
        cosines = torch.cat([(queries @ own.mT)[:, None], queued], 1)  # (B, A, n, m)
        present = filled[chosen].flatten(1)
        present = torch.cat([torch.ones_like(present[:, :1]), present], 1)  # (B, A)

        plans, cosines = self._plans(cosines, present).flatten(2), cosines.flatten(2)
        positives = 1 + slots  # they come first
        if self.match == "emd":
            similarity = (plans * cosines).sum(2)
        else:
            pairs, owners = self.choose_pairs(plans, positives)
            similarity = cosines.flatten(1).gather(1, owners * plans.shape[2] + pairs)
            present = present[:, owners]
        positive = torch.arange(similarity.shape[1], device=labels.device) < positives
        return contrast(similarity, positive, present, self.temperature)

    def choose_pairs(self, plans: Tensor, positives: int) -> tuple[Tensor, Tensor]:
        """Choose entries of flat plans (B, A, n * m), of which the first `positives` are positive.

        Gives the entries (B, S) and, for each of the S, the key that it belongs to.
        """
        batch, count, entries = plans.shape
        heavy = plans[:, :positives].topk(min(self.positive_pairs, entries)).indices
        draws = torch.randint(heavy.shape[2], (batch, positives, 1), device=plans.device)
        each = min(self.negative_pairs, entries)
        negative = plans[:, positives:].topk(each, sorted=False).indices
        owners = torch.arange(count, device=plans.device)
        return (
            torch.cat([heavy.gather(2, draws).flatten(1), negative.flatten(1)], 1),
            torch.cat([owners[:positives], owners[positives:].repeat_interleave(each)]),
        )

    def _plans(self, cosines: Tensor, present: Tensor) -> Tensor:
        # Skipping the empty slots saves work on a CPU; on a GPU the mask would force a sync.
        if cosines.device.type != "cpu" or present.all():
            return self.plan(cosines)
        plans = torch.zeros_like(cosines)
        plans[present] = self.plan(cosines.detach()[present])
        return plans
