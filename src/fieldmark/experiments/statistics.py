"""Intervals and paired tests that count the noise of both the seeds and the test photos."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fieldmark.evaluation.metrics import ALPHA


class VarianceComponent(NamedTuple):
    variance: float  # of the mean
    dof: float


@dataclass(frozen=True)
class Estimate:
    """A mean with independent sources of noise.

    Each source gets its own t quantile, and their margins add in squares (Banerjee, 1961). Unlike
    a pooled number of degrees of freedom, that keeps its level with as few as two seeds.
    """

    mean: float
    components: tuple[VarianceComponent, ...]

    def margin(self, alpha: float = ALPHA) -> float:
        from scipy.stats import t

        return math.hypot(*(t.isf(alpha / 2, n.dof) * n.variance**0.5 for n in self.components))

    @property
    def p(self) -> float:
        """The two-sided level at which the interval just reaches zero."""
        from scipy.optimize import brentq

        def excess(log_alpha: float) -> float:
            return self.margin(math.exp(log_alpha)) - abs(self.mean)

        lowest = -60.0
        if excess(0) >= -1e-12:
            return 1.0
        return 0.0 if excess(lowest) <= 0 else math.exp(brentq(excess, lowest, 0))


def interval(values: Sequence[float]) -> tuple[float, float | None]:
    """The mean, and half the width of its 95% t interval if there are two values or more."""
    mean = math.fsum(values) / len(values)
    return mean, over_seeds([[value] for value in values]).margin() if len(values) > 1 else None


def sample_sd(values: Sequence[float]) -> float | None:
    """The standard deviation with n - 1 degrees of freedom, if there are two values or more."""
    return float(np.std(values, ddof=1)) if len(values) > 1 else None


def over_seeds(scores: ArrayLike) -> Estimate:
    """The mean of (seeds, photos), with both as random effects. Needs two seeds.

    The seeds' part is that of the t-test on the seeds' means. Every seed sees the same photos, so
    that test misses how the mean would change with other photos: the second part. With more photos
    than seeds, the margin is never narrower than that of a t-test over either alone.
    """
    table = np.asarray(scores, dtype=np.float64)
    seeds, photos = table.shape
    by_seed, by_photo = table.mean(1), table.mean(0)
    components = [
        VarianceComponent(by_seed.var(ddof=1) / seeds, seeds - 1),
        VarianceComponent(0.0, 1),
    ]
    if photos > 1:
        residuals = table - by_seed[:, None] - by_photo + table.mean()
        interaction = np.square(residuals).sum() / ((seeds - 1) * (photos - 1))
        # Both variances hold the interaction, so it is taken off once. A few seeds can agree by
        # chance, and then their variance holds less of it than the residuals show.
        counted = min(interaction / (seeds * photos), components[0].variance)
        between_photos = max(0.0, by_photo.var(ddof=1) / photos - counted)
        components[1] = VarianceComponent(between_photos, photos - 1)
    return Estimate(float(table.mean()), tuple(components))


def pooled(estimates: Sequence[Estimate]) -> Estimate:
    """The mean over independent data sets; each source's freedom is Satterthwaite's."""
    components = []
    for parts in zip(*(estimate.components for estimate in estimates), strict=True):
        variance = sum(part.variance for part in parts)
        spread = sum(part.variance**2 / part.dof for part in parts)
        components.append(
            VarianceComponent(variance / len(parts) ** 2, variance**2 / spread if spread else 1)
        )
    return Estimate(math.fsum(e.mean for e in estimates) / len(estimates), tuple(components))


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that the chance of any false finding among them stays within the level."""
    adjusted, highest = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, (len(p_values) - rank) * p_values[index])
        adjusted[index] = min(1.0, highest)
    return adjusted
