import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import recall_score, top_k_accuracy_score
from torchmetrics.functional.classification import multiclass_calibration_error

from fieldmark.evaluation.calibration import Calibration, calibrate
from fieldmark.evaluation.metrics import reliability, score


def draw(photos, classes, seed, sharpness=1.0):
    """Logits that are `sharpness` times too confident, and labels drawn from the truth."""
    rng = torch.Generator().manual_seed(seed)
    logits = 2 * torch.randn(photos, classes, generator=rng, dtype=torch.float64)
    return logits * sharpness, logits.softmax(1).multinomial(1, generator=rng)[:, 0]


@given(st.integers(1, 60), st.integers(6, 12), st.integers(0, 99))
def test_scores_match_scikit_learn_and_torchmetrics(photos, classes, seed):
    logits, labels = draw(photos, classes, seed, sharpness=1.5)
    p = logits.softmax(1)
    expected = {
        "top1": top_k_accuracy_score(labels, p, k=1, labels=range(classes)),
        "top5": top_k_accuracy_score(labels, p, k=5, labels=range(classes)),
        "balanced": recall_score(labels, p.argmax(1), labels=labels.unique(), average="macro"),
        "ece": multiclass_calibration_error(p, labels, classes, n_bins=15).item(),
    }
    assert score(p, labels) == pytest.approx(expected, abs=1e-5)


def test_one_bin_gives_the_gap_between_accuracy_and_confidence():
    p = torch.tensor([[0.9, 0.1], [0.4, 0.6], [1.0, 0.0]])
    assert reliability(p, torch.tensor([0, 0, 0]), bins=1).ece == pytest.approx(2.5 / 3 - 2 / 3)


def test_a_class_that_the_model_lacks_counts_as_wrong():
    scores = score(torch.tensor([[0.9, 0.1]] * 4), torch.tensor([0, 0, 0, 2]))
    assert (scores["top1"], scores["top5"], scores["balanced"]) == (0.75, 0.75, 0.5)


def test_calibration_finds_the_temperature_and_keeps_its_rates_on_new_photos():
    calibration = calibrate(*draw(4000, 8, 0, sharpness=3))
    assert calibration.temperature == pytest.approx(3, rel=0.08)
    logits, labels = draw(4000, 8, 1, sharpness=3)
    ranked, order = calibration.probabilities(logits).sort(descending=True)
    covered = (order == labels[:, None]).nonzero()[:, 1] < calibration.candidate_counts(ranked)
    flagged = ranked[:, 0] < calibration.unknown_below
    assert covered.double().mean().item() == pytest.approx(0.9, abs=0.02)
    assert flagged.double().mean().item() == pytest.approx(0.05, abs=0.015)


def test_a_few_right_answers_give_neither_certainty_nor_thresholds():
    logits, labels = 20 * torch.eye(4), torch.arange(4)
    calibration = calibrate(logits, labels)
    assert calibration.probabilities(logits).max() < 0.9
    assert (calibration.candidate_floor, calibration.unknown_below) == (None, None)
    ranked = torch.tensor([[0.95, 0.05, 0], [0.5, 0.45, 0.05]])
    assert Calibration().candidate_counts(ranked).tolist() == [1, 2]
