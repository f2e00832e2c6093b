import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom, ks_2samp

from fieldmark.evaluation.acceptance import (
    NEVER,
    acceptance_curve,
    acceptance_threshold,
    binomial_cdf,
    photos_needed,
    photos_needed_like,
)
from fieldmark.evaluation.shift import ShiftMonitor

LEVELS = 1 - np.geomspace(1e-4, 0.7, 400)  # a population's confidences, all equally common


@given(st.integers(0, 300), st.integers(1, 5000), st.floats(0.001, 0.5))
def test_the_binomial_tail_is_scipys(mistakes, right, rate):
    count = mistakes + right
    assert binomial_cdf(mistakes, count, rate) == pytest.approx(binom.cdf(mistakes, count, rate))


def test_nothing_is_known_without_a_right_answer():
    assert acceptance_threshold(np.array([]), np.array([]), 0.05) == math.inf


def test_the_curve_counts_ties_together_and_unknown_photos_never():
    curve = acceptance_curve(np.array([0.9, 0.6, NEVER, 0.9]), np.array([0, 0, 1, 1]))
    assert [each.tolist() for each in curve] == [[0.9, 0.6], [0.5, 0.75], [0.5, 1 / 3]]


@pytest.mark.parametrize(
    ("chances", "photos", "least_share"),
    [
        (1 - LEVELS, 600, 0.8),  # calibrated
        (np.minimum(1, 8 * (1 - LEVELS)), 600, 0.4),  # overconfident, as on photos from elsewhere
        (np.full(400, 0.0501), 600, 0),  # every threshold is just too bad
        (np.where(LEVELS > 0.999, 0.15, 0.01), 600, 0),  # the surest photos are the worst
        (np.linspace(0.08, 0.021, 400), 60, 0),  # likewise, and most thresholds are skipped
    ],
)
def test_the_true_error_exceeds_the_limit_in_at_most_a_tenth_of_samples(
    chances, photos, least_share
):
    rng, shares, failures = np.random.default_rng(0), [], 0
    for rows in rng.integers(0, len(LEVELS), (100, photos)):
        threshold = acceptance_threshold(LEVELS[rows], rng.random(photos) < chances[rows], 0.05)
        accepted = threshold <= LEVELS
        shares.append(accepted.mean())
        failures += accepted.any() and chances[accepted].mean() > 0.05
    assert failures <= binom.ppf(0.95, 100, 0.1)
    assert np.mean(shares) >= least_share


@pytest.mark.parametrize("max_error", [0.01, 0.05, 0.2])
def test_the_photos_needed_are_enough_and_one_fewer_is_not(max_error):
    count = photos_needed(max_error)
    sure, right = np.full(count, 0.6), np.zeros(count)
    assert acceptance_threshold(sure, right, max_error) == 0
    assert acceptance_threshold(sure[1:], right[1:], max_error) == math.inf


def test_the_estimate_for_a_sample_with_mistakes_is_enough():
    sure, is_wrong = np.full(40, 0.97), np.arange(40) == 0
    copies = math.ceil(photos_needed_like(sure, is_wrong, 0.05) / 40)
    assert 2 < copies < 8
    assert acceptance_threshold(np.tile(sure, copies), np.tile(is_wrong, copies), 0.05) == 0
    assert photos_needed_like(sure, is_wrong, 0.02) is None


@pytest.mark.parametrize(("shift", "is_warned"), [(0, False), (1, False), (-1, True)])
@pytest.mark.parametrize("sizes", [(100, 3000), (1000, 100)])
def test_the_monitor_warns_of_lower_scores_alone(shift, is_warned, sizes):
    rng = np.random.default_rng(0)
    for _ in range(10):
        old, new = rng.normal(size=sizes[0]), rng.normal(shift, size=sizes[1])
        monitor = ShiftMonitor(old.tolist())
        for score in new.tolist():
            monitor.add(score)
        assert bool(monitor.warning()) == is_warned
    assert monitor.statistic() == pytest.approx(ks_2samp(new, old, "greater", "asymp").statistic)
