import math
from itertools import combinations

import numpy as np
import pytest
from scipy.stats import hypergeom

from fieldmark.evaluation.acceptance import DELTA
from fieldmark.evaluation.confidence_sequence import (
    NO_DRAWS,
    Draws,
    delta_of_audit,
    draws_needed,
    max_wrong,
)


def drawn(is_wrong, size):
    """From a population that no photo leaves in any other way."""
    is_wrong = np.asarray(is_wrong, bool)
    return Draws(is_wrong, size - np.arange(len(is_wrong)), is_wrong[::-1].cumsum()[::-1])


def ever_fails(order, delta, looks):
    return any(
        max_wrong(drawn(order[:count], len(order)), len(order) - count, delta) < order[count:].sum()
        for count in looks
    )


@pytest.mark.parametrize(("size", "wrong"), [(30, 1), (20, 2), (13, 3), (10, 5), (10, 8)])
@pytest.mark.parametrize("delta", [0.1, 0.3])
def test_over_all_orders_the_bound_ever_fails_at_most_delta_of_the_time(size, wrong, delta):
    orders = [np.isin(np.arange(size), places) for places in combinations(range(size), wrong)]
    failures = sum(ever_fails(order, delta, range(size)) for order in orders) / len(orders)
    assert failures <= delta
    assert failures > delta / 5 or wrong > 3  # it is not idly wide


def test_watching_and_auditing_again_stays_within_delta():
    """Three audits of guesses that just miss the goal, each stopped as soon as it passes."""
    rng, size, goal = np.random.default_rng(0), 2000, 0.05

    def passes_falsely(number):
        order = rng.permutation(size) < 1.05 * goal * size
        return any(
            max_wrong(drawn(order[:n], size), size - n, delta_of_audit(number))
            <= goal * (size - n)
            < order[n:].sum()
            for n in (80, 100, 130, 170, 220, 300)
        )

    failures = sum(any(map(passes_falsely, (1, 2, 3))) for _ in range(200))
    assert 0 < failures <= DELTA * 200


def test_the_shares_of_all_audits_never_exceed_delta():
    assert 0.999 * DELTA < sum(map(delta_of_audit, range(1, 5000))) < DELTA


@pytest.mark.parametrize(("count", "mistakes"), [(200, 0), (300, 1), (400, 3), (1000, 20)])
def test_it_is_little_wider_than_the_exact_bound_for_one_look(count, mistakes):
    size = 10_000
    is_wrong = np.isin(np.arange(count), np.linspace(0, count - 1, mistakes).astype(int))
    exact = int((hypergeom.cdf(mistakes, size, np.arange(mistakes, 600), count) > 0.05).sum()) - 1
    assert exact <= max_wrong(drawn(is_wrong, size), size - count, 0.05) <= 1.55 * exact


def test_nothing_is_ruled_out_without_a_right_answer():
    assert max_wrong(NO_DRAWS, 50, 0.05) == max_wrong(drawn([True] * 9, 59), 50, 0.05) == 50
    assert max_wrong(drawn([False] * 9, 9), 0, 0.05) == 0


@pytest.mark.parametrize("size", [500, 100_000])
def test_the_forecast_is_about_when_a_sample_without_mistakes_passes(size):
    needed = draws_needed(NO_DRAWS, size, 0.05, 0.02, 0)

    def error(count):
        return max_wrong(drawn([False] * count, size), size - count, 0.05) / (size - count)

    assert error(needed) <= 0.02 < error(math.floor(0.85 * needed))


def test_one_early_mistake_is_not_hopeless_but_many_are():
    def needed(mistakes, count):
        return draws_needed(
            drawn(np.arange(count) < mistakes, 9000), 9000 - count, 0.05, 0.02, 0.005
        )

    assert needed(0, 100) < needed(1, 100) < needed(2, 100)
    assert needed(1, 1) is not None
    assert needed(6, 100) is None
