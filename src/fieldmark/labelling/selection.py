"""Which photos are worth asking about.

The choice is greedy, after Bae et al., "Uncertainty Herding", ICLR 2025: a photo is worth the
uncertain photos that it would bring near a label. That alone passes over small classes, so the
least typical photos are always among the candidates, and a class counts less for each label it has.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

_CANDIDATES = 256  # each of: the most uncertain, the least typical, and twice as many at random
_MAX_COMPARED = 4096  # labelled photos
_SHARPNESS = 3.0  # of the kernel exp(sharpness * (cosine - 1))
_UNCERTAINTY = 1.5  # the least certain photo counts e ** this times the most certain one


class Selection:
    """Chooses among photos by their features (N, D). The other arguments have a value for each.

    Args:
        labels: Negative for an unlabelled photo.
        guesses: The likeliest class; all 0 if there is no head yet.
        margins: The gap between the two highest logits.
        typicality: The cosine with the guessed class's mean.
    """

    def __init__(
        self,
        features: Tensor,
        labels: Tensor,
        guesses: Tensor,
        margins: Tensor,
        typicality: Tensor,
        seed: int,
    ) -> None:
        self._features, self._guesses, self._margins = features, guesses, margins
        self._lengths = features.norm(dim=1).clamp_min(1e-12)
        self._centre = (1 / self._lengths) @ features / max(1, len(features))
        shuffled = torch.randperm(len(features), generator=torch.Generator().manual_seed(seed))
        self._shuffled = shuffled
        self._by_margin = shuffled[margins[shuffled].argsort(stable=True)]
        self._by_typicality = shuffled[typicality[shuffled].argsort(stable=True)]
        self._is_ranked = bool(margins.any())
        self._ranks = _ranks(self._by_margin, labels < 0) * self._is_ranked
        classes = int(guesses.max()) + 1 if len(guesses) else 0
        self._counts = labels[labels >= 0].bincount(minlength=classes).float()
        self._labelled = self._directions(shuffled[labels[shuffled] >= 0][:_MAX_COMPARED])
        self._covered = torch.full((len(features),), torch.nan)
        self._coverage(self._candidates(0, labels < 0))  # now, so that `choose` is quick

    def choose(self, count: int, available: Tensor) -> list[int]:
        """The most valuable of the available rows, each given those before it."""
        rows = self._candidates(count, available)
        rows, others = rows[: 4 * _CANDIDATES], rows[4 * _CANDIDATES :]
        directions, guesses = self._directions(rows), self._guesses[rows]
        kernel, covered = _kernel(directions, directions), self._coverage(rows)
        weights, counts = (-_UNCERTAINTY * self._ranks[rows]).exp(), self._counts.clone()
        is_open, chosen = torch.ones(len(rows), dtype=torch.bool), []
        for _ in range(min(count, len(rows))):
            values = (kernel - covered).clamp_min_(0) @ weights
            if self._is_ranked:
                values *= weights / (1 + counts[guesses])
            best = int(values.masked_fill_(~is_open, -1).argmax())
            chosen.append(best)
            is_open[best], covered = False, covered.maximum(kernel[best])
            counts[guesses[best]] += 1
        return [*rows[chosen].tolist(), *others.tolist()][:count]

    def uncertain(self, count: int, available: Tensor) -> list[int]:
        """The available rows with the smallest margins."""
        return self._by_margin[available[self._by_margin]][:count].tolist()

    def nearest(self, feature: Tensor, count: int, among: Tensor) -> list[int]:
        """The rows whose cosine with `feature` (D,) is highest."""
        rows = among.nonzero()[:, 0]
        is_few = 8 * len(rows) < len(among)  # then copying them is quicker than a pass over all
        products = self._features[rows] @ feature if is_few else (self._features @ feature)[rows]
        return rows[(products / self._lengths[rows]).topk(min(count, len(rows))).indices].tolist()

    def _candidates(self, count: int, available: Tensor) -> Tensor:
        """At least `count` rows, and at least 4 * `_CANDIDATES`, if so many are available."""
        left, parts = available.clone(), []
        for order, size in (
            (self._by_margin, _CANDIDATES),
            (self._by_typicality, _CANDIDATES),
            (self._shuffled, 2 * _CANDIDATES),
            (self._by_margin, max(0, count - 4 * _CANDIDATES)),
        ):
            parts.append(order[left[order]][:size])
            left[parts[-1]] = False
        return torch.cat(parts)

    def _directions(self, rows: Tensor) -> Tensor:
        """Unit vectors from the archive's mean, which all photos would otherwise share."""
        return normalize(self._features[rows] / self._lengths[rows, None] - self._centre)

    def _coverage(self, rows: Tensor) -> Tensor:
        """Each row's kernel value with its nearest labelled photo."""
        if not len(self._labelled):
            return torch.zeros(len(rows))
        new = rows[self._covered[rows].isnan()]
        self._covered[new] = _kernel(self._directions(new), self._labelled).amax(1)
        return self._covered[rows]


def _kernel(one: Tensor, other: Tensor) -> Tensor:
    return (one @ other.T).clamp_max_(1).sub_(1).mul_(_SHARPNESS).exp_()


def _ranks(order: Tensor, counted: Tensor) -> Tensor:
    """From 0 to 1: the share of the counted rows that come no later in this order."""
    ranks = torch.empty(len(order))
    ranks[order] = counted[order].cumsum(0) / counted.sum().clamp_min(1)
    return ranks
