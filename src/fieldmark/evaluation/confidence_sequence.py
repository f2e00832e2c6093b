"""An upper bound on a population's wrong labels that holds whenever the sampling stops.

Photos are drawn without replacement. For each possible number of wrong labels, a test martingale
bets that the draws are wrong less often than that number implies, and Ville's inequality rules the
number out once the martingale reaches 1 / delta (Waudby-Smith and Ramdas, 2020).
"""

import math
from bisect import bisect_left
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fieldmark.evaluation.acceptance import DELTA

# The alternatives, as ratios of the error rate to the rate under test, and their prior. With a
# ratio the martingale grows with the rate under test, so understating that rate is always safe.
_RATIOS = np.array([0.1, 0.3, 0.5, 0.7, 0.9])
_PRIOR = np.array([0.45, 0.3, 0.15, 0.07, 0.03])
_MAX_EFFORT = 30  # further draws, times the goal, from which an audit is not worth going on with
_PRIOR_EFFORT = 4  # draws, times the goal, that the expected error counts for in a forecast
_FORECAST_POINTS = (np.arange(16) + 0.5) / 16  # of the draws to come, each for a sixteenth


class Draws(NamedTuple):
    """A sample in the order of its drawing. All are (T,).

    A draw's pool is the photos that it was drawn from, itself included. Photos may leave the pool
    between draws for any reason that does not look at the draws to come.
    """

    is_wrong: NDArray[np.bool_]  # true also where the answer is not known
    pool_sizes: NDArray[np.int64]
    known_wrong: NDArray[np.int64]  # photos of the pool that are known by now to be wrong


NO_DRAWS = Draws(np.zeros(0, bool), np.zeros(0, np.int64), np.zeros(0, np.int64))


def delta_of_audit(number: int) -> float:
    """The share of `DELTA` for the first, second... audit. All shares together are `DELTA`."""
    return DELTA / (number * (number + 1))


def max_wrong(draws: Draws, rest: int, delta: float) -> int:
    """The most wrong labels among `rest` unchecked photos that were in every draw's pool.

    With probability 1 - `delta` this holds after all draws at once, and for every such set.
    """
    right, mistakes = ~draws.is_wrong, int(draws.is_wrong.sum())
    known, sizes = draws.known_wrong[right], draws.pool_sizes[right]

    def is_ruled_out(wrong: int) -> bool:
        return _rejects(_log_gains((wrong + known) / sizes), mistakes, delta)

    return bisect_left(range(1, rest + 1), True, key=is_ruled_out)


def draws_needed(
    draws: Draws, rest: int, delta: float, max_error: float, expected_error: float
) -> int | None:
    """About how many more draws would show `max_error`; None if that is out of reach.

    It is out of reach only if the errors so far were too many even for an unlucky sample.
    """
    count, mistakes = len(draws.is_wrong), int(draws.is_wrong.sum())
    weight = _PRIOR_EFFORT / max_error
    likely = (mistakes + weight * expected_error) / (count + weight)
    optimistic = (mistakes - math.sqrt(mistakes)) / max(count, 1)
    if needed := _forecast(draws, rest, delta, max_error, likely):
        return needed
    is_possible = _forecast(draws, rest, delta, max_error, optimistic)
    return min(rest, math.ceil(_MAX_EFFORT / max_error)) if is_possible else None


def _forecast(draws: Draws, rest: int, delta: float, max_error: float, rate: float) -> int | None:
    """The draws that it takes if this share of them is wrong, evenly spread."""
    if rate >= max_error or not rest:
        return None
    right, mistakes = ~draws.is_wrong, int(draws.is_wrong.sum())
    known, sizes = draws.known_wrong[right], draws.pool_sizes[right]
    more = 1
    while more <= _MAX_EFFORT / max_error:
        if more >= rest:
            return rest
        too_many, found = math.floor(max_error * (rest - more)) + 1, rate * more
        to_come = (too_many + found * (1 - _FORECAST_POINTS)) / (rest - more * _FORECAST_POINTS)
        gains = _log_gains((too_many + found + known) / sizes)
        gains += _log_gains(to_come) * (more - found) / len(to_come)
        if _rejects(gains, mistakes + found, delta):
            return more
        more = math.ceil(1.1 * more)
    return None


def _log_gains(rates: NDArray[np.float64]) -> NDArray[np.float64]:
    """For each alternative, the log likelihood ratio of right draws that had these error rates."""
    gains: NDArray[np.float64] = np.log1p(np.outer(1 - _RATIOS, rates / (1 - rates))).sum(1)
    return gains


def _rejects(log_gains: NDArray[np.float64], mistakes: float, delta: float) -> bool:
    terms = np.log(_PRIOR) + log_gains + mistakes * np.log(_RATIOS)
    return bool(np.logaddexp.reduce(terms) >= -math.log(delta))
