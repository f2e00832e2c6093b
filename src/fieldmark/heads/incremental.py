"""Class-incremental learning: a head's rows for new classes, without the old photos.

Each class gets pseudo-features: its prototype plus the new photos' residuals from their own
means, after Petit et al., "FeTrIL", WACV 2023. The old rows stay as they are.
"""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear, pad

from fieldmark.evaluation.ood import class_means

_L2 = 1e-3
_ALONG_OLD_ROWS = 3  # how much less a new row is penalised for moving along the old rows
_MAX_PSEUDO = 64  # the most for one class
_MAX_PSEUDO_TOTAL = 16_384  # the most for the old or the new classes, which bounds the memory


def fit_new_rows(
    weight: Tensor, bias: Tensor, prototypes: Tensor, features: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """The weight (K, D) and bias (K,) for photos (N, D) of K classes, labelled from 0.

    `weight` and `bias` are the old head's, scaled so that its softmax is calibrated.
    """
    classes = int(labels.max()) + 1
    means, counts = class_means(features, labels, classes), labels.bincount()[labels, None]
    # Bessel's correction, since a mean lies close to its own photos.
    residuals = (features - means[labels]) * (counts / (counts - 1).clamp_min(1)).sqrt()
    old, new = _pseudo_features(prototypes, residuals), _pseudo_features(means, residuals)
    points = torch.cat([old, new, features])
    of_new = torch.arange(classes).repeat_interleave(len(new) // classes)
    targets = pad(torch.cat([of_new, labels]) + 1, (len(old), 0))  # 0: any old class
    shares = 1 / targets.bincount()
    shares[0] *= len(prototypes)

    # The new rows start as the mean old row, and move in units of the prototypes' spread. What
    # told the old classes apart is likely to tell the new ones too.
    start_weight, start_bias = weight.mean(0), bias.mean()
    rows, centre = weight - start_weight, prototypes.mean(0)
    any_old = linear(points, rows, bias - start_bias).logsumexp(1, keepdim=True)
    along = rows * _ALONG_OLD_ROWS / _spread(linear(prototypes - centre, rows))
    directions = torch.cat([torch.eye(len(centre)) / _spread(prototypes - centre), along])
    points -= centre

    with torch.enable_grad():
        move = torch.zeros(classes, len(directions), requires_grad=True)
        offset = torch.zeros(classes, requires_grad=True)
        optimiser = torch.optim.LBFGS(
            [move, offset], max_iter=100, history_size=10, line_search_fn="strong_wolfe"
        )

        def objective() -> Tensor:
            optimiser.zero_grad()
            logits = torch.cat([any_old, linear(points, move @ directions, offset)], 1)
            loss = cross_entropy(logits, targets, shares, reduction="sum")
            loss = loss + _L2 / 2 * move.square().sum()
            loss.backward()
            return loss.detach()

        optimiser.step(objective)
    moved = move.detach() @ directions
    return start_weight + moved, start_bias + offset.detach() - moved @ centre


def _spread(centred: Tensor) -> Tensor:
    return centred.square().sum(1).mean().sqrt().clamp_min(1e-6)


def _pseudo_features(prototypes: Tensor, residuals: Tensor) -> Tensor:
    each = max(1, min(len(residuals), _MAX_PSEUDO, _MAX_PSEUDO_TOTAL // len(prototypes)))
    order = torch.randperm(len(residuals), generator=torch.Generator().manual_seed(0))
    dealt = order[torch.arange(len(prototypes) * each) % len(residuals)]
    return prototypes.repeat_interleave(each, 0) + residuals[dealt]
