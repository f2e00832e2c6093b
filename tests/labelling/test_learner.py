"""The head and the choice of photos, on made-up features."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fieldmark.labelling.learner import NONE, UNLABELLED, Learner, Prior


def clusters(sizes, spread=0.3, width=16):
    generator = torch.Generator().manual_seed(0)
    truth = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    means = torch.randn(len(sizes), width, generator=generator)
    return means[truth] + spread * torch.randn(len(truth), width, generator=generator), truth, means


def first_of_each(truth, count, classes):
    labels = torch.full_like(truth, UNLABELLED)
    for each in classes:
        labels[(truth == each).nonzero()[:count, 0]] = each
    return labels


def nearest_mean(means):
    return Prior(means, -means.square().sum(1) / 2)


def test_without_labels_it_offers_one_photo_of_each_cluster_and_groups_of_one_class():
    features, truth, _ = clusters([30] * 6)
    learner, everything = Learner(features, torch.full_like(truth, UNLABELLED), 0), truth >= 0
    assert sorted(truth[learner.suggest(6, everything)].tolist()) == list(range(6))
    label, rows = learner.page(24, everything)
    assert (label, len(rows), len(truth[rows].unique())) == (None, 12, 1)
    assert (learner.guesses == UNLABELLED).all()


def test_a_class_of_two_photos_surfaces_among_six_thousand():
    features, truth, _ = clusters([2000, 2000, 2000, 2])
    labels = first_of_each(truth, 30, range(3))
    assert 3 in truth[Learner(features, labels, 3).suggest(8, labels < 0)]


def test_it_asks_about_the_photos_that_it_gets_wrong():
    features, truth, _ = clusters([200] * 4, spread=1.2)
    labels = first_of_each(truth, 20, range(4))
    learner = Learner(features, labels, 4)
    is_wrong = (learner.guesses != truth).float()
    assert is_wrong[learner.suggest(24, labels < 0)].mean() > 3 * is_wrong[labels < 0].mean() > 0


def test_confidence_is_calibrated_on_photos_without_labels():
    features, truth, _ = clusters([500] * 4, spread=2.5)
    labels = first_of_each(truth, 60, range(4))
    learner, rest = Learner(features, labels, 4), labels < 0
    right = (learner.guesses == truth)[rest].float().mean()
    assert 0.5 < right < 0.9
    assert abs(learner.confidences[rest].mean() - right) < 0.05


@pytest.mark.parametrize("labelled", [(), (0,), (0, 1), (0, 3)])
def test_a_prior_guesses_the_classes_without_labels_beside_a_class_that_it_lacks(labelled):
    features, truth, means = clusters([30] * 4)
    prior = nearest_mean(means)
    prior.bias[3] = -torch.inf
    learner = Learner(features, first_of_each(truth, 6, labelled), 4, prior)
    known = (truth < 3) | (3 in labelled)
    assert (learner.guesses == truth)[known].float().mean() > 0.95


def test_labels_overrule_a_prior_that_is_wrong():
    features, truth, means = clusters([30] * 4)
    learner = Learner(
        features, first_of_each(truth, 4, range(4)), 4, nearest_mean(means.roll(1, 0))
    )
    assert learner.guesses.equal(truth)


@pytest.mark.parametrize("count", [12, 24, 48])
def test_a_good_prior_outlasts_labels_of_the_photos_that_it_is_least_sure_of(count):
    features, truth, means = clusters([1000] * 2, spread=2.0, width=32)
    prior = nearest_mean(means / 4)._replace(bias=nearest_mean(means).bias / 4)
    is_hard = prior.logits(features).diff()[:, 0].abs().argsort().argsort() < count
    learner = Learner(features, truth.where(is_hard, UNLABELLED), 2, prior)
    assert (learner.guesses == truth).float().mean() > 0.9


def test_no_class_is_lost_to_the_limit_on_the_photos_that_are_fitted(monkeypatch):
    monkeypatch.setattr("fieldmark.labelling.head._MAX_FITTED", 6)
    features, truth, means = clusters([2] * 8, spread=0.01)
    assert Learner(features, truth, 8).guesses.equal(truth)
    features, truth, means = clusters([50, 50, 1, 1], spread=0.01)
    labels = first_of_each(truth, 3, range(2))
    assert Learner(features, labels, 4, nearest_mean(means)).guesses.equal(truth)


def test_photos_like_those_of_no_class_get_no_guess():
    features, truth, _ = clusters([30] * 3)
    labels = first_of_each(truth, 5, range(3))
    learner = Learner(features, labels.masked_fill(labels == 2, NONE), 2)
    assert learner.guesses.equal(truth.masked_fill(truth == 2, UNLABELLED))
    assert not learner.confidences[truth == 2].any()


def test_only_the_wrong_label_is_doubted():
    features, truth, _ = clusters([30] * 3)
    labels = truth.index_fill(0, torch.tensor(4), 2)
    assert [each[:2] for each in Learner(features, labels, 3).doubted(9, truth >= 0)] == [(4, 0)]


def test_more_can_be_asked_for_than_are_compared():
    features, truth, _ = clusters([700, 700], width=4)
    labels = first_of_each(truth, 3, range(2))
    assert len(set(Learner(features, labels, 2).suggest(1200, labels < 0))) == 1200


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(NONE, 3), st.booleans()), max_size=30),
    st.integers(1, 12),
    st.booleans(),
    st.sampled_from([0.0, 1.0]),
)
def test_any_labels_give_distinct_available_photos(photos, count, has_prior, spread):
    labels = torch.tensor([label for label, _ in photos], dtype=torch.long)
    available = torch.tensor([is_open for _, is_open in photos], dtype=torch.bool)
    generator = torch.Generator().manual_seed(0)
    features = 1 + spread * torch.randn(len(labels), 5, generator=generator)
    prior = nearest_mean(torch.randn(4, 5, generator=generator)) if has_prior else None
    learner = Learner(features, labels, 4, prior)
    assert ((learner.confidences >= 0) & (learner.confidences <= 1)).all()
    suggested, (label, page) = learner.suggest(count, available), learner.page(count, available)
    assert len(set(suggested)) == min(count, int(available.sum()))
    assert bool(suggested) <= len(set(page)) == len(page) <= count
    assert available[suggested + page].all()
    assert label is None or (learner.guesses[page] == label).all()
    assert all(labels[row] != other for row, other, _ in learner.doubted(30, labels >= 0))
