import re
from dataclasses import replace

import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics.pairwise import cosine_similarity
from torch.nn.functional import cross_entropy

from fieldmark import FieldmarkError
from fieldmark.evaluation.calibration import Calibration, calibrate
from fieldmark.evaluation.ood import class_means, ood_score


def draw(photos, seed, spread=3.0):
    rng = torch.Generator().manual_seed(seed)
    logits = spread * torch.randn(photos, 8, generator=rng, dtype=torch.float64)
    return logits, logits.softmax(1).multinomial(1, generator=rng)[:, 0]


def covered(calibration, logits, labels):
    ranked, order = calibration.probabilities(logits).sort(descending=True)
    places = (order == labels[:, None]).nonzero()[:, 1]
    return (places < calibration.candidate_counts(ranked)).double().mean().item()


@given(st.integers(0, 99))
def test_familiarity_matches_a_plain_loop(seed):
    rng = torch.Generator().manual_seed(seed)
    features, logits = torch.randn(7, 5, generator=rng), torch.randn(7, 4, generator=rng)
    labels = torch.tensor([0, 0, 0, 1, 1, 1, 2])  # one class has one photo, and one has none
    for row in range(7):
        rest = torch.arange(7) != row
        means = torch.stack([features[rest & (labels == k)].mean(0) for k in range(4)]).nan_to_num()
        torch.testing.assert_close(class_means(features[rest], labels[rest], 4), means)
        nearest = cosine_similarity(features[[row]], means).max()
        expected = pytest.approx(nearest * logits[row].softmax(0).max().item() ** 0.2, abs=1e-5)
        assert ood_score(features[[row]], logits[[row]], means).item() == expected


@pytest.mark.parametrize(("spread", "coverage"), [(3, 0.8), (3, 0.95), (8, 0.9), (20, 0.9)])
def test_sets_cover_the_rate_on_average_even_where_top1_is_higher(spread, coverage):
    new = draw(4000, 1000, spread)
    found = [covered(calibrate(*draw(110, k, spread)).at(coverage), *new) for k in range(30)]
    assert sum(found) / len(found) == pytest.approx(coverage, abs=0.02)


def test_a_class_as_likely_as_the_coverage_is_never_ruled_out():
    calibration = Calibration(photos=50, conformity_scores=(0.999,) * 50).at(0.9)
    ranked = torch.tensor([[0.91, 0.09], [0.6, 0.4]])
    assert calibration.candidate_counts(ranked).tolist() == [1, 0]


@given(st.integers(1, 150), st.integers(0, 50))
def test_the_flagged_share_of_all_ranks_is_the_largest_within_the_rate(photos, percent):
    scores = torch.arange(photos, dtype=torch.float64)
    calibration = Calibration(
        photos=photos, conformity_scores=(0.5,), ood_scores=tuple(scores.tolist())
    )
    calibration = calibration.at(unknown_rate=percent / 100)
    flagged = int(calibration.is_unknown(torch.arange(photos + 1) - 0.5).sum())
    assert flagged == percent * (photos + 1) // 100
    assert any("No photo is flagged" in note for note in calibration.notes()) == (
        percent > 0 == flagged
    )


@pytest.mark.parametrize(("photos", "notes"), [(8, 2), (9, 1), (18, 1), (19, 0)])
def test_too_few_photos_are_named(photos, notes):
    calibration = calibrate(*draw(photos, 0))
    assert sum("needs" in note for note in calibration.notes()) == notes
    assert (
        f"needs 99 held-out photos, and this model had {photos}" in calibration.at(0.99).notes()[0]
    )


@pytest.mark.parametrize("photos", [19, 110, 260])
def test_a_rough_unknown_rate_is_given_with_its_beta_interval(photos):
    (note,) = replace(calibrate(*draw(photos, 0)), unscored_classes=0).notes()
    rank = (photos + 1) // 20
    expected = scipy.stats.beta(rank, photos + 1 - rank).ppf([0.05, 0.95])
    stated = [float(percent) / 100 for percent in re.findall(r"([\d.]+)%", note)]
    assert stated == pytest.approx(expected, abs=0.001)


def test_enough_photos_of_every_class_need_no_note():
    logits, labels = draw(500, 0)[:2]
    assert calibrate(logits, labels).notes() == []
    (note,) = calibrate(logits, labels.clamp_min(1)).notes()
    assert note.startswith("1 class had no held-out photo")


@given(st.integers(2, 60), st.integers(0, 1000), st.floats(0.01, 100))
def test_the_temperature_is_the_best_of_its_grid(photos, seed, scale):
    logits, labels = draw(photos, seed)[:2]

    def loss(temperature):
        scaled = scale * logits.double() / temperature
        return cross_entropy(scaled, labels, label_smoothing=1 / (photos + 1)).item()

    best = min(map(loss, torch.logspace(-1.5, 1.5, 121).tolist()))
    assert loss(calibrate(scale * logits.double(), labels).temperature) == pytest.approx(best)


@pytest.mark.parametrize("rates", [(90, 0.05), (1, 0.05), (float("nan"), 0.05), (0.9, 5)])
def test_a_rate_that_is_no_share_is_refused(rates):
    with pytest.raises(FieldmarkError, match="below 1"):
        Calibration().at(*rates)


def test_format_1_keeps_its_thresholds_and_its_label_as_a_candidate():
    old = Calibration(photos=50, candidate_floor=0.7, unknown_below=0.4)
    assert old.at() == old
    assert old.candidate_counts(torch.tensor([[0.6, 0.4]])).tolist() == [1]
    with pytest.raises(FieldmarkError, match="format 1"):
        old.at(0.95)
