"""Rows of a linear head for new classes, fitted without the old classes' photos.

Each old class is stood in for by its prototype plus the ways in which the new photos differ from
their own means, after Petit et al., "FeTrIL", WACV 2023. The old rows stay as they are.
"""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear, pad

from fieldmark.evaluation.novelty import class_means

_L2 = 1e-3
_OLD_WEIGHT = 4  # of an old class against a new one, as stand-ins are easier than real photos
_STAND_INS = 64  # the most for one class
_ALL_STAND_INS = 16_384  # the most for all, which bounds the memory


def fit_new_rows(
    weight: Tensor, bias: Tensor, prototypes: Tensor, features: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """The weight (K, D) and bias (K,) for photos (N, D) of K classes, labelled from 0.

    `weight` and `bias` are the old head's, scaled so that its softmax is calibrated.
    """
    classes = int(labels.max()) + 1
    stand_ins = _stand_ins(prototypes, features, labels)
    points = torch.cat([stand_ins, features])
    targets = pad(labels + 1, (len(stand_ins), 0))  # 0: any old class
    shares = 1 / targets.bincount()
    shares[0] *= _OLD_WEIGHT * len(prototypes)

    # The new rows start as the mean old row, and move in units of the prototypes' spread.
    start_weight, start_bias = weight.mean(0), bias.mean()
    any_old = linear(points, weight - start_weight, bias - start_bias).logsumexp(1, keepdim=True)
    centre = prototypes.mean(0)
    spread = (prototypes - centre).square().sum(1).mean().sqrt().clamp_min(1e-6)
    unit = (points - centre) / spread

    with torch.enable_grad():
        move = torch.zeros(classes, len(centre), requires_grad=True)
        offset = torch.zeros(classes, requires_grad=True)
        optimiser = torch.optim.LBFGS(
            [move, offset], max_iter=100, history_size=10, line_search_fn="strong_wolfe"
        )

        def objective() -> Tensor:
            optimiser.zero_grad()
            logits = torch.cat([any_old, linear(unit, move, offset)], 1)
            loss = cross_entropy(logits, targets, shares, reduction="sum")
            loss = loss + _L2 / 2 * move.square().sum()
            loss.backward()
            return loss.detach()

        optimiser.step(objective)
    moved = move.detach() / spread
    return start_weight + moved, start_bias + offset.detach() - moved @ centre


def _stand_ins(prototypes: Tensor, features: Tensor, labels: Tensor) -> Tensor:
    counts = labels.bincount()[labels, None]
    residuals = features - class_means(features, labels, int(labels.max()) + 1)[labels]
    residuals *= (counts / (counts - 1).clamp_min(1)).sqrt()  # a mean lies close to its own photos
    each = max(1, min(len(residuals), _STAND_INS, _ALL_STAND_INS // len(prototypes)))
    order = torch.randperm(len(residuals), generator=torch.Generator().manual_seed(0))
    dealt = order[torch.arange(len(prototypes) * each) % len(residuals)]
    return prototypes.repeat_interleave(each, 0) + residuals[dealt]
