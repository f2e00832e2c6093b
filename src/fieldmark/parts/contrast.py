"""Supervised contrast with many positives."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fieldmark.parts.precision import full_precision


@full_precision
def l2_normalise(vectors: Tensor) -> Tensor:
    """Scale the last dimension to length 1."""
    return normalize(vectors, dim=-1)


@full_precision
def contrast(similarity: Tensor, positive: Tensor, present: Tensor, temperature: float) -> Tensor:
    """The mean of -log softmax(similarity / temperature) over each row's positives, then over rows.

    All three are (B, A). Entries that are not `present` take no part. Each row needs a positive.
    """
    positive = positive & present
    logits = similarity / temperature
    everything = logits.masked_fill(~present, -torch.inf).logsumexp(1)
    return (everything - logits.masked_fill(~positive, 0).sum(1) / positive.sum(1)).mean()


@full_precision
def queue_contrast(
    queries: Tensor, own: Tensor, keys: Tensor, filled: Tensor, labels: Tensor, temperature: float
) -> Tensor:
    """Contrast (B, D) queries by dot product with their `own` keys and with (C, K, D) class queues.

    The own key and the queue of the query's class are positive. `filled` (C, K) marks real keys.
    """
    classes, slots = filled.shape
    own_similarity = (queries * own).sum(1, keepdim=True)
    always = torch.ones_like(own_similarity, dtype=torch.bool)
    key_labels = torch.arange(classes * slots, device=labels.device) // slots
    return contrast(
        torch.cat([own_similarity, queries @ keys.flatten(0, 1).T], 1),
        torch.cat([always, labels[:, None] == key_labels], 1),
        torch.cat([always, filled.flatten().expand(len(labels), -1)], 1),
        temperature,
    )
