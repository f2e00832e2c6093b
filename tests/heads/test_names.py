from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import linear
from torch.testing import assert_close

from fieldmark.heads.base import FoldFeatures, LabelledFeatures
from fieldmark.heads.lda import LDA
from fieldmark.heads.names import interpolation, name_scale, named_rows
from tests.support import seeded

CLASSES, WIDTH = 12, 32


def draw(shots, seed):
    """Photos round class means, and names that are those means as a fallible reader has them."""
    with seeded(seed):
        means = 0.6 * torch.randn(CLASSES, WIDTH)
        train, val = (
            LabelledFeatures(means[labels] + torch.randn(len(labels), WIDTH), labels)
            for labels in (torch.arange(CLASSES).repeat(count) for count in (shots, 100))
        )
        names = means + 0.4 * torch.randn(CLASSES, WIDTH)
    return FoldFeatures(train=train, val=val, classes=CLASSES, names=names)


def top1(fit, folds):
    right = [linear(f.val.features, *fit(f)).argmax(1) == f.val.labels for f in folds]
    return torch.cat(right).double().mean().item()


def test_names_help_at_every_size_and_more_photos_are_never_worse():
    head, scores = LDA(shrinkage=0.85), []
    for shots in (1, 2, 5, 20):
        folds = [draw(shots, seed) for seed in range(6)]
        scores.append(top1(head.fit_with_names, folds))
        assert scores[-1] > top1(head.fit, folds) - 0.005
    alone = top1(lambda fold: (fold.names, None), folds)
    assert [alone, *scores] == sorted([alone, *scores])


@pytest.mark.parametrize("shots", [1, 5])
def test_names_that_say_nothing_are_seldom_believed(shots):
    folds = [draw(shots, seed) for seed in range(201)]
    pairs = pairwise(folds)
    assert sum(name_scale(other.names, *fold.train) > 0 for fold, other in pairs) <= 6
    assert all(fold.name_scale for fold in folds[:20])


def test_the_interpolation_is_ridge_regression_with_weights_that_sum_to_one():
    old, new = draw(1, 0).names.double().split([9, 3])
    centred, wanted = old - old.mean(0), new - old.mean(0)
    gram = centred @ centred.T
    dual = torch.linalg.solve(gram + 0.03 * gram.diag().mean() * torch.eye(9), centred @ wanted.T)
    assert_close(interpolation(old, new), dual.T + 1 / 9)


@given(st.integers(0, 1000), st.floats(-50, 50))
def test_a_named_class_takes_no_old_prototype(seed, pull):
    fold = draw(3, seed)
    weight, bias = LDA().fit(fold)
    new = fold.names[:2] + pull * fold.prototypes.mean(0)
    rows = named_rows(weight, bias, fold.prototypes, fold.names, new)
    old = linear(fold.prototypes, weight, bias).amax(1)
    assert (linear(fold.prototypes, *rows).amax(1) < old).all()
