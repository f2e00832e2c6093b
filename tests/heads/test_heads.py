import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch.nn.functional import linear

import fieldmark
from fieldmark.heads.base import FoldFeatures, LabelledFeatures
from fieldmark.heads.lda import LDA
from fieldmark.heads.selection import BEST, HEADS, cross_validate, select_frozen_head
from tests.photo_sets import weights_of


def blobs(counts, seed, dim=6, spread=1.0):
    """Classes apart along the first features, with noise of very unequal sizes."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    noise = torch.randn(len(labels), dim, generator=generator) * torch.logspace(0, 1, dim)
    return LabelledFeatures(2 * torch.eye(dim)[labels] + spread * noise + 5, labels)


@pytest.mark.parametrize("shrinkage", [0.03, 0.5, 1.0])
def test_lda_is_scikit_learns_up_to_its_scale(shrinkage):
    features, labels = train = blobs([20] * 4, 0)
    ours = (
        linear(features, *LDA(shrinkage=shrinkage).fit(FoldFeatures(train=train, classes=4)))
        .double()
        .numpy()
    )
    reference = LinearDiscriminantAnalysis("lsqr", shrinkage).fit(features.double(), labels)
    theirs = reference.decision_function(features.double())
    ours, theirs = (each - each.mean(1, keepdims=True) for each in (ours, theirs))
    np.testing.assert_allclose(ours / ours.std(), theirs / theirs.std(), atol=1e-4)


def test_with_one_photo_a_class_lda_is_the_nearest_mean():
    features, _ = train = blobs([1] * 4, 0)
    queries = blobs([9] * 4, 1).features
    logits = linear(queries, *LDA().fit(FoldFeatures(train=train, classes=4)))
    assert torch.equal(logits.argmax(1), torch.cdist(queries, features).argmin(1))


@pytest.mark.parametrize(("useful", "width"), [("first", 6), ("last", 46)])
def test_the_pooled_patches_are_read_only_where_they_help(useful, width):
    def photos(seed):
        features, labels = blobs([15] * 3, seed, spread=0.4)
        noise = 3 * torch.randn(45, 40, generator=torch.Generator().manual_seed(seed + 9))
        return LabelledFeatures(
            torch.cat([features, noise][:: 1 if useful == "first" else -1], 1), labels
        )

    fold = FoldFeatures(train=photos(0), val=photos(1), classes=3)
    assert select_frozen_head(BEST, [fold], [6, 46]).width == width


@pytest.mark.parametrize("name", HEADS)
def test_a_balanced_head_finds_more_of_a_rare_class(name):
    train, val = blobs([400, 10], 0, spread=2), blobs([200, 200], 1, spread=2)
    plain, balanced = (
        cross_validate(
            HEADS[name](), [FoldFeatures(train=train, val=val, classes=2, balanced=each)]
        ).held_out
        for each in (False, True)
    )
    found = [(held.logits.argmax(1)[200:] == 1).sum() for held in (plain, balanced)]
    assert found[1] > found[0] + 10


@pytest.mark.parametrize("shots", [1, 7])  # without validation photos, and with
@pytest.mark.parametrize("kind", ["cnn", "vit"])
@pytest.mark.parametrize("name", [*HEADS, BEST])
def test_probe_can_name_every_head(name, kind, shots, photos, tiny, tmp_path):
    settings = tiny[kind] | {"method": "probe", "probe_solver": name, "shots": shots}
    run = fieldmark.train(photos, tmp_path, **settings)
    assert run.metrics["test"]["top1"] > 2 / 3
    assert fieldmark.evaluate(run, photos)["top1"] == run.metrics["test"]["top1"]


def test_the_best_probe_is_autos_first_stage(photos, tiny, tmp_path):
    probe = {"method": "probe", "probe_solver": BEST}
    auto = {"steps": ["probe"], "use_validation": False}
    runs = [
        fieldmark.train(photos, tmp_path / str(n), **given, **tiny["vit"])
        for n, given in enumerate((probe, auto))
    ]
    torch.testing.assert_close(*map(weights_of, runs), rtol=0, atol=0)


def test_lp_ft_can_start_from_a_solved_head(photos, tiny, tmp_path):
    settings = tiny["cnn"] | {"probe_solver": "lda", "head_lr": 0}
    probe, tuned = (
        weights_of(fieldmark.train(photos, tmp_path / method, method=method, **settings))
        for method in ("probe", "lp-ft")
    )
    torch.testing.assert_close(tuned["head.weight"], probe["head.weight"], rtol=1e-2, atol=1e-2)
