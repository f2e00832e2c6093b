from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch.nn.functional import linear

from fieldmark.data.dataset import Sample, Splits
from fieldmark.data.folds import cross_validation_splits, first_folds
from fieldmark.heads.lda import Discriminant
from fieldmark.heads.selection import Fold, Labelled, Solver, brier, choose_for_frozen
from fieldmark.training.auto.runner import compare
from fieldmark.training.results import HeldOut


def blobs(counts, seed, dim=6, spread=1.0):
    """Classes apart along the first features, with noise of very unequal sizes."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    noise = torch.randn(len(labels), dim, generator=generator) * torch.logspace(0, 1, dim)
    return Labelled(2 * torch.eye(dim)[labels] + spread * noise + 5, labels)


@pytest.mark.parametrize("shrinkage", [0.03, 0.5, 1.0])
def test_the_discriminant_is_scikit_learns_up_to_its_scale(shrinkage):
    features, labels = blobs([20] * 4, 0)
    ours = linear(features, *Discriminant(features, labels, 4).head(shrinkage)).double().numpy()
    reference = LinearDiscriminantAnalysis("lsqr", shrinkage).fit(features.double(), labels)
    theirs = reference.decision_function(features.double())
    ours, theirs = (each - each.mean(1, keepdims=True) for each in (ours, theirs))
    np.testing.assert_allclose(ours / ours.std(), theirs / theirs.std(), atol=1e-4)


def test_with_one_photo_a_class_the_discriminant_is_the_nearest_mean():
    features, labels = blobs([1] * 4, 0)
    queries = blobs([9] * 4, 1).features
    logits = linear(queries, *Discriminant(features, labels, 4).head(0.3))
    assert torch.equal(logits.argmax(1), torch.cdist(queries, features).argmin(1))


@pytest.mark.parametrize(("useful", "width"), [("first", 6), ("last", 46)])
def test_the_pooled_patches_are_read_only_where_they_help(useful, width):
    def photos(seed):
        features, labels = blobs([15] * 3, seed, spread=0.4)
        noise = 3 * torch.randn(45, 40, generator=torch.Generator().manual_seed(seed + 9))
        return Labelled(torch.cat([features, noise][:: 1 if useful == "first" else -1], 1), labels)

    solver, _ = choose_for_frozen([Fold(photos(0), photos(1), 3)], [6, 46], balanced=False)
    assert solver.width == width


@pytest.mark.parametrize("kind", ["discriminant", "logistic"])
def test_a_balanced_head_finds_more_of_a_rare_class(kind):
    fold = Fold(blobs([400, 10], 0, spread=2), blobs([200, 200], 1, spread=2), 2)
    plain, balanced = (
        Solver(width=6, balanced=each, kind=kind).held_out([fold]) for each in (False, True)
    )
    found = [(held.logits.argmax(1)[200:] == 1).sum() for held in (plain, balanced)]
    assert found[1] > found[0] + 10


def held_out(wrong, photos=100):
    labels = torch.arange(photos) % 2
    right = ~torch.isin(torch.arange(photos), torch.tensor(wrong))
    return HeldOut(3 * torch.eye(2)[torch.where(right, labels, 1 - labels)], labels, labels)


def test_brier_has_its_closed_form():
    undecided = HeldOut(torch.zeros(5, 4), torch.arange(5) % 4, torch.zeros(5))
    assert brier(undecided, balanced=False).tolist() == pytest.approx([0.75] * 5)


def test_a_later_step_must_gain_more_than_noise_on_the_same_photos():
    old = held_out([*range(10), *range(100, 200)], 200)
    assert compare(held_out([*range(50, 59)]), old, False) == (False, pytest.approx(0.01))
    assert compare(held_out([0, 1, 2]), old, False) == (True, pytest.approx(0.07))
    assert compare(held_out([*range(50, 59)], 300), held_out([*range(10)], 300), False)[0]


@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.none() | st.sampled_from("ghijk")), min_size=1),
    st.integers(0, 9),
)
def test_folds_are_disjoint_keep_groups_whole_and_train_on_every_class(photos, seed):
    train = tuple(Sample(f"{n}.jpg", label, group=g) for n, (label, g) in enumerate(photos))
    splits = Splits(("a", "b", "c"), train, (Sample("v.jpg", train[0].label, "val"),), ())
    folds = cross_validation_splits(splits, seed)
    assert folds[0] is splits
    assert max(Counter(sample for fold in folds for sample in fold.val).values()) == 1
    for fold in folds:
        assert Counter(fold.train + fold.val) == Counter(splits.train + splits.val)
        assert {s.label for s in fold.train} == {s.label for s in train}
        assert {s.group for s in fold.train} & {s.group for s in fold.val} <= {None}


def test_five_photos_a_class_give_five_even_folds():
    samples = [Sample(f"{c}/{n}.jpg", str(c)) for n in range(5) for c in range(30)]
    folds = cross_validation_splits(Splits((), tuple(samples[30:]), tuple(samples[:30]), ()), 0)
    assert [len({sample.label for sample in fold.val}) for fold in folds] == [30] * 5
    assert [len(first_folds(folds, photos)) for photos in (30, 100, 999)] == [1, 4, 5]
