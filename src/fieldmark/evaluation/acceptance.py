"""Selective classification at a chosen error, by Learn then Test (Angelopoulos et al., 2021).

Every function takes one value for each photo of a random sample: the confidence in its label, and
whether that label is wrong. A photo that can never be accepted has the confidence `NEVER`.
"""

import math
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from fieldmark.errors import FieldmarkError
from fieldmark.evaluation.arrays import Array, tensor

DELTA = 0.1  # how often a promise may fail: it holds with 90% confidence
NEVER = -1.0
_MAX_ESTIMATE = 100_000  # photos
# Threshold k is 1 - max_error * 2 ** (k / 8). No sample changes them.
_STEPS_PER_DOUBLING = 8
# Where a fixed sequence of tests starts, with its share of delta. At the very top too few photos
# reach a threshold for any test to pass. Calibrated photos above 1 - max_error are many, and wrong
# well below the limit; the stricter start serves a model that is overconfident.
_STARTS = {-24: 0.1, 0: 0.9}


class AcceptanceCurve(NamedTuple):
    """What each threshold does to a sample. All are (T,), from the strictest threshold on."""

    thresholds: Tensor
    shares: Tensor  # of all photos, those whose confidence reaches the threshold
    errors: Tensor  # of those, the wrong ones


def acceptance_curve(confidences: Array, is_wrong: Array) -> AcceptanceCurve:
    """The share accepted and the observed error, with each distinct confidence as the threshold."""
    confidences = tensor(confidences).double()
    thresholds = confidences[confidences > NEVER].unique().flip(0)
    counts, mistakes = _tally(confidences, is_wrong, thresholds)
    return AcceptanceCurve(
        thresholds, counts.double() / len(confidences), mistakes / counts.double()
    )


def acceptance_threshold(
    confidences: Array, is_wrong: Array, max_error: float, delta: float = DELTA
) -> float:
    """The lowest confidence to accept, or infinity if no threshold can be shown to be safe.

    With probability 1 - `delta` over the sample, at most `max_error` of the new photos that reach
    the threshold are wrong. Each threshold gets an exact binomial test, and the fallback
    procedure (Wiens, 2003) bounds the chance that any of them passes falsely. Skipping the
    thresholds that too few photos reach assumes that less confident labels are no more often right.
    """
    thresholds = _thresholds(max_error)
    last = _last_passed(*_tally(confidences, is_wrong, thresholds), max_error, delta)
    return math.inf if last is None else thresholds[last].item()


def photos_needed(max_error: float, delta: float = DELTA) -> int:
    """How many confident photos it takes to show `max_error`, if none of them is wrong."""
    return math.ceil(math.log(delta) / math.log1p(-max_error))


def photos_needed_like(confidences: Array, is_wrong: Array, max_error: float) -> int | None:
    """About how large a sample like this one must be to accept any; None if no size would do."""
    counts, mistakes = _tally(confidences, is_wrong, _thresholds(max_error))
    size = max(len(confidences), photos_needed(max_error))
    while len(confidences) and size <= _MAX_ESTIMATE:
        scale = size / len(confidences)
        scaled = (counts * scale).floor().long(), (mistakes * scale).ceil().long()
        if _last_passed(*scaled, max_error, DELTA) is not None:
            return size
        size = math.ceil(1.1 * size)
    return None


def binomial_cdf(successes: int, trials: int, rate: float) -> float:
    """P(X <= successes) for X ~ Binomial(trials, rate). SciPy is not in the base install."""
    k = torch.arange(successes + 1, dtype=torch.float64)
    log_choose = math.lgamma(trials + 1) - (k + 1).lgamma() - (trials - k + 1).lgamma()
    return (log_choose + k * math.log(rate) + (trials - k) * math.log1p(-rate)).exp().sum().item()


def check_max_error(max_error: object) -> None:
    if not (isinstance(max_error, Real) and 0 < float(max_error) < 1):
        raise FieldmarkError(
            f"max_error must be above 0 and below 1, such as 0.05 for 5%, not {max_error!r}."
        )


def _thresholds(max_error: float) -> Tensor:
    """Falling from the first start to 0."""
    check_max_error(max_error)
    last = math.ceil(-_STEPS_PER_DOUBLING * math.log2(max_error))
    steps = torch.arange(min(_STARTS), last + 1, dtype=torch.float64)
    return (1 - max_error * 2 ** (steps / _STEPS_PER_DOUBLING)).clamp_min(0)


def _last_passed(counts: Tensor, mistakes: Tensor, max_error: float, delta: float) -> int | None:
    """The last test that passes. Each hands its level on to the next, unless it fails."""
    last, level = None, 0.0
    for index, (count, wrong) in enumerate(zip(counts.tolist(), mistakes.tolist(), strict=True)):
        level += delta * _STARTS.get(index + min(_STARTS), 0)
        if not level or (1 - max_error) ** count > level:
            continue  # too few to pass even without a mistake, which is known without their labels
        if binomial_cdf(wrong, count, max_error) <= level:
            last = index
        else:
            level = 0.0
    return last


def _tally(confidences: Array, is_wrong: Array, thresholds: Tensor) -> tuple[Tensor, Tensor]:
    """For each threshold, how many photos reach it, and how many of those are wrong."""
    confidences, is_wrong = tensor(confidences).double(), tensor(is_wrong).bool()
    if confidences.ndim != 1 or confidences.shape != is_wrong.shape:
        raise FieldmarkError(
            f"Give one confidence and one truth value a photo, not {tuple(confidences.shape)} and "
            f"{tuple(is_wrong.shape)}."
        )
    counts, mistakes = (
        len(values) - torch.searchsorted(values.sort().values, thresholds)
        for values in (confidences, confidences[is_wrong])
    )
    return counts, mistakes
