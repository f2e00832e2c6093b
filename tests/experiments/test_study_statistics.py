import csv
import io
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import balanced_accuracy_score

from benchmarks.study.claims import SETS, verdicts
from fieldmark.experiments.results import CellResult, paired, summarise
from fieldmark.experiments.statistics import holm, interval, over_seeds, pooled
from fieldmark.reporting.tables import Table


def result(arm, seed, hits, labels=None):
    labels = [0] * len(hits) if labels is None else list(labels)
    score = float(np.mean(hits))
    return CellResult(
        arm=arm,
        dataset="d",
        amount="all",
        seed=seed,
        method=arm,
        test={"top1": score, "balanced": score},
        seconds=2.0 if arm == "ce" else 3.0,
        hits="".join(str(int(hit)) for hit in hits),
        labels=labels,
    )


def test_over_seeds_alone_it_is_the_t_test():
    values = [0.031, 0.012, 0.044, 0.027]
    reference = stats.ttest_1samp(values, 0)
    mean, margin = interval(values)
    assert (mean - margin, mean + margin) == pytest.approx(reference.confidence_interval())
    assert over_seeds([[value] for value in values]).p == pytest.approx(reference.pvalue)
    assert interval([0.5]) == (0.5, None)


def test_with_identical_seeds_it_is_the_t_test_over_photos():
    photos = [1] * 6 + [-1] * 3 + [0] * 91
    assert over_seeds([photos] * 3).p == pytest.approx(stats.ttest_1samp(photos, 0).pvalue)
    assert over_seeds([[0, 0], [0, 0]]).p == 1


def test_seeds_that_gain_equally_on_other_photos_keep_the_noise_of_the_photos():
    gains = [1] * 6 + [-1] * 3 + [0] * 91
    table = np.array([np.roll(gains, 30 * seed) for seed in range(3)])
    assert over_seeds(table).p == pytest.approx(stats.ttest_1samp(table.mean(0), 0).pvalue)


@given(st.integers(0, 1000), st.integers(2, 5))
def test_it_is_never_more_lenient_than_a_t_test_over_seeds_or_photos(seed, seeds):
    table = np.random.default_rng(seed).normal(0.1, 1, (seeds, 30))
    estimate = over_seeds(table)
    for axis in (0, 1):
        assert estimate.p >= stats.ttest_1samp(table.mean(axis), 0).pvalue - 1e-9
    assert (estimate.p < 0.05) == (estimate.margin() < abs(estimate.mean))


@pytest.mark.parametrize(("seed_noise", "photo_noise"), [(0.05, 0), (0, 0.5), (0.03, 0.3)])
def test_equal_methods_differ_in_at_most_one_study_of_twenty(seed_noise, photo_noise):
    rng = np.random.default_rng(0)
    found = seeds_alone = 0
    for _ in range(600):
        table = rng.normal(0, 0.2, (3, 100)) + rng.normal(0, seed_noise, (3, 1))
        table += rng.normal(0, photo_noise, 100)
        estimate = over_seeds(table)
        found += estimate.margin() < abs(estimate.mean)
        seeds_alone += 4.303 * table.mean(1).std(ddof=1) / 3**0.5 < abs(table.mean())
    assert found / 600 < 0.065
    assert seed_noise or seeds_alone / 600 > 0.2  # why the photos are counted


def test_two_data_sets_pool_as_in_welchs_test():
    one, two = [0.1, 0.3, 0.25], [0.02, 0.05, 0.01, 0.07]
    estimate = pooled([over_seeds([[value] for value in each]) for each in (one, two)])
    reference = stats.ttest_ind(one, np.negative(two), equal_var=False)
    assert estimate.p == pytest.approx(reference.pvalue)
    assert estimate.mean == pytest.approx((np.mean(one) + np.mean(two)) / 2)


def test_holm_by_hand():
    assert holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])


def test_verdicts_costs_and_missing_seeds():
    rng = np.random.default_rng(0)
    chances = {"ce": 0.5, "good": 0.8, "same": 0.5, "bad": 0.2}
    results = [
        result(arm, seed, rng.random(400) < chance)
        for arm, chance in chances.items()
        for seed in range(4)
    ]
    failed = {"dataset": "d", "amount": "all", "seed": 0, "method": "m", "error": "no"}
    results += [CellResult(arm="once", **failed), result("once", 2, np.ones(400))]
    results.append(CellResult(arm="never", **failed))
    rows = {row.arm: row for row in summarise(results)}
    verdicts = ["baseline", "better", "within noise", "worse", "not tested", "failed"]
    assert [row.verdict for row in rows.values()] == verdicts
    assert rows["good"].cost == 1.5
    assert rows["once"].difference == pytest.approx(1 - results[2].test["top1"])
    raw = [paired(results[start : start + 4], results[:4])[1].p for start in (4, 8, 12)]
    assert min(rows["good"].p, rows["bad"].p) == pytest.approx(3 * min(raw))


def test_the_balanced_difference_is_scikit_learns():
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1, 4], [30, 6, 3])
    guesses = rng.choice([0, 1, 4], (2, 2, len(labels)))
    one, two = ([result("m", s, arm[s] == labels, labels) for s in (0, 1)] for arm in guesses)
    scores = [np.mean([balanced_accuracy_score(labels, row) for row in arm]) for arm in guesses]
    assert paired(one, two, "balanced")[0] == pytest.approx(scores[0] - scores[1])


def test_names_stay_text_in_every_form():
    name = "=a|b_<i>&\\input{x}%\n\x1b"
    table = Table(("Method", "Gain"), [(name, "-1.5"), ("[2]", "+2.0 ± 1.0")], [f"On {name}}}"])
    assert r"| =a\|b\_\<i\>\&\\input{x}%  | -1.5 |" in table.markdown()
    latex = table.latex().splitlines()
    assert latex[0] == r"\begin{tabular}{lr}"
    assert r"\_\textless{}i\textgreater{}\&\textbackslash{}input\{x\}\%  & $-$1.5" in latex[4]
    assert latex[5] == r"{[}2{]} & +2.0 $\pm$ 1.0 \\"
    assert latex[-2] == r"\end{tabular}"
    assert latex[-1].startswith("% On")
    row = list(csv.reader(io.StringIO(table.csv())))[1]
    assert (row[0][:2], row[1]) == ("'=", "-1.5")
    assert "\x1b" not in table.terminal()


def test_the_benchmarks_verdicts_follow_the_scores():
    rng = np.random.default_rng(0)
    chances = {"protoreg": 0.7, "protoreg-lp": 0.5, "lp-ft": 0.5}
    results = [
        replace(result(arm, seed, rng.random(400) < chance), dataset=name, amount="15%")
        for arm, chance in (chances | {"concept-tuning": 0.6, "delta": 0.4}).items()
        for name in SETS
        for seed in range(3)
    ]
    found = {row["claim"]: row["verdict"] for row in verdicts(results) if "p" in row}
    assert found == {
        "protoreg-lp beats lp-ft at 15%": "within noise",
        "protoreg-lp beats protoreg at 15%": "does not hold",
        "concept-tuning beats delta at 15%": "holds",
    }
