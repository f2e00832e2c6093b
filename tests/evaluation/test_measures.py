import itertools
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.calibration import calibration_curve
from sklearn.decomposition import PCA
from sklearn.manifold import trustworthiness
from sklearn.metrics import confusion_matrix, recall_score, top_k_accuracy_score
from sklearn.metrics.pairwise import cosine_similarity, linear_kernel
from sklearn.preprocessing import KernelCenterer
from torchmetrics.functional import retrieval as reference
from torchmetrics.functional.classification import multiclass_calibration_error

from fieldmark import FieldmarkError, analysis
from fieldmark.evaluation import retrieval as retrieval_module
from fieldmark.evaluation.cka import cka_matrix

seeds = st.integers(0, 2**16)


def clusters(seed=0, classes=4, each=8, width=6, noise=1.0):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(classes).repeat(each))
    centres = rng.normal(size=(classes, width))
    return centres[labels] + noise * rng.normal(size=(len(labels), width)), labels


def test_per_class_accuracy_matches_scikit_learn():
    logits, labels = clusters(classes=7, width=7, each=20)
    expected = recall_score(labels, logits.argmax(1), average=None)
    np.testing.assert_allclose(analysis.per_class_accuracy(logits, labels), expected)
    for label, found in enumerate(analysis.per_class_accuracy(logits, labels, k=5)):
        own = labels == label
        assert found == top_k_accuracy_score(labels[own], logits[own], k=5, labels=range(7))


def test_ties_absent_classes_and_strangers():
    logits, labels = torch.zeros(3, 3), torch.tensor([0, 1, 3])
    assert analysis.hits(logits, labels).tolist() == [True, False, False]
    assert analysis.hits(logits, labels, k=5).tolist() == [True, True, False]
    np.testing.assert_equal(analysis.per_class_accuracy(logits, labels).numpy(), [1, 0, np.nan])


@given(st.lists(st.tuples(st.booleans(), st.booleans(), st.integers(0, 4)), min_size=1))
def test_win_ratio_is_the_confusion_matrix_of_hits(photos):
    a, b, labels = map(np.array, zip(*photos, strict=True))
    shares = analysis.win_ratio(a, b)
    expected = confusion_matrix(a, b, labels=[False, True], normalize="all").ravel()
    assert [shares[k] for k in ("neither", "only_b", "only_a", "both")] == pytest.approx(expected)
    assert shares["only_a"] - shares["only_b"] == pytest.approx(a.mean() - b.mean())
    assert analysis.negative_transfer(a, b) == pytest.approx(expected[2])
    assert analysis.negative_transfer(a, a) == 0

    leads = np.array([a[labels == k].mean() - b[labels == k].mean() for k in set(labels)])
    by_class = {"a": (leads > 0).mean(), "b": (leads < 0).mean(), "tie": (leads == 0).mean()}
    assert analysis.per_class_win_ratio(a, b, labels) == pytest.approx(by_class)


def test_reliability_matches_scikit_learn_and_torchmetrics():
    logits, labels = map(torch.tensor, clusters(each=100, width=4))
    probabilities = logits.softmax(1)
    found = analysis.reliability(probabilities, labels)
    confidence, predicted = probabilities.max(1)
    accuracy, mean = calibration_curve(predicted == labels, confidence, n_bins=15)
    used = found.count > 0
    np.testing.assert_allclose(found.accuracy[used], accuracy)
    np.testing.assert_allclose(found.confidence[used], mean)
    assert found.count.sum() == 400
    assert found.accuracy[0].isnan()
    expected = multiclass_calibration_error(probabilities, labels, 4, n_bins=15)
    assert found.ece == pytest.approx(expected.item(), abs=1e-6)
    gap = (predicted == labels).double().mean() - confidence.mean()
    assert analysis.reliability(probabilities, labels, bins=1).ece == pytest.approx(abs(gap.item()))


def test_retrieval_matches_torchmetrics_when_done_in_blocks(monkeypatch):
    monkeypatch.setattr(retrieval_module, "_COSINES_AT_ONCE", 100)
    features, labels = clusters()
    cosines = torch.tensor(cosine_similarity(features)) + 2  # it drops scores below 0
    found = analysis.retrieval(features, labels)
    measures = {
        "map": reference.retrieval_average_precision,
        "precision": reference.retrieval_precision,
        "hit_rate": reference.retrieval_hit_rate,
    }
    for (name, measure), k in itertools.product(measures.items(), (1, 3, 5)):
        scores = []
        for row, label in enumerate(labels):
            rest = np.arange(len(labels)) != row
            scores.append(measure(cosines[row, rest], torch.tensor(labels[rest] == label), top_k=k))
        assert found[f"{name}@{k}"] == pytest.approx(np.mean(scores))


def test_a_miss_then_two_hits_gives_seven_twelfths(monkeypatch):
    monkeypatch.setattr(retrieval_module, "sample_rows", lambda *_: torch.tensor([0]))
    angles = torch.tensor([0, 0.1, 0.2, 0.3])
    features = torch.stack([angles.cos(), angles.sin()], 1)
    found = analysis.retrieval(features, torch.tensor([0, 1, 0, 0]), ks=[3])
    assert found == pytest.approx({"map@3": 7 / 12, "precision@3": 2 / 3, "hit_rate@3": 1})
    cosines, rows = analysis.neighbours(features, [3], k=9)
    assert rows.tolist() == [[2, 1, 0]]
    torch.testing.assert_close(cosines[0], angles[1:].cos())


@given(seeds, st.sampled_from([5, 40]))
def test_cka_equals_the_gram_form_and_ignores_rotation_scale_and_shift(seed, photos):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(photos, 8)), rng.normal(size=(photos, 3))
    k, m = (KernelCenterer().fit_transform(linear_kernel(each)) for each in (x, y))
    expected = np.trace(k @ m) / np.sqrt(np.trace(k @ k) * np.trace(m @ m))
    rotation, _ = np.linalg.qr(rng.normal(size=(8, 8)))
    assert analysis.cka(1e-9 * (x @ rotation + 5), y) == pytest.approx(expected)
    matrix = cka_matrix([x, y], [y, x, np.full_like(x, 0.1)])
    np.testing.assert_allclose(matrix, [[expected, 1, 0], [1, expected, 0]])


@pytest.mark.parametrize("each", [3, 12])
def test_geometry_matches_its_definition(each):
    (train, labels), (val, val_labels) = clusters(each=each), clusters(seed=1, classes=3)
    groups = [train[labels == k] for k in range(4)]
    means = np.stack([group.mean(0) for group in groups])
    norm = np.linalg.norm
    expected = {
        "train_val_distance": [norm(means[k] - val[val_labels == k].mean(0)) for k in range(3)],
        "prototype_norm": norm(means, axis=1),
        "principal_alignment": [
            abs(PCA(1).fit(group).components_[0] @ mean) / norm(mean)
            for group, mean in zip(groups, means, strict=True)
        ],
        "spread_ratio": [
            norm(group - mean, axis=1).mean() / (norm(means - mean, axis=1).sum() / 3)
            for group, mean in zip(groups, means, strict=True)
        ],
    }
    found = analysis.prototype_geometry(train, labels, val, val_labels)
    assert found == pytest.approx({key: np.mean(value) for key, value in expected.items()}, 1e-5)
    scaled = analysis.prototype_geometry(7 * train, labels, val, val_labels)
    assert scaled["spread_ratio"] == pytest.approx(found["spread_ratio"])


@pytest.mark.parametrize("each", [1, 3])
def test_geometry_leaves_out_what_is_undefined(each):
    features, labels = clusters(each=each, noise=0)
    found = analysis.prototype_geometry(features, labels, torch.empty(0), torch.empty(0))
    assert set(found) == {"prototype_norm", "spread_ratio"}
    assert found["spread_ratio"] == pytest.approx(0)
    diverged = analysis.prototype_geometry(features * np.nan, labels, features, labels)
    assert json.dumps(diverged) == "{}"


def test_tsne_keeps_neighbours_and_puts_each_prototype_in_its_class():
    features, labels = clusters(classes=5, each=40, noise=0.1)
    layout = analysis.tsne(features, labels, classes=4, most=120)
    assert layout.classes.tolist() == [0, 1, 2, 3]
    assert layout.labels.tolist() == labels[layout.rows].tolist()
    assert layout.points.shape == (120, 2)
    assert trustworthiness(features[layout.rows], layout.points) > 0.95
    assert torch.equal(torch.cdist(layout.points, layout.prototypes).argmin(1), layout.labels)


@pytest.mark.parametrize(
    ("measure", "arguments", "message"),
    [
        (analysis.hits, (np.ones((3, 2)), np.zeros(2, int)), "one label a photo"),
        (analysis.hits, (np.ones((2, 2)), np.array([-1, 0])), "class numbers"),
        (analysis.win_ratio, (np.ones(3), np.ones(1)), "the same photos"),
        (analysis.cka, (np.ones((3, 2)), np.ones((4, 2))), "the same two or more"),
        (analysis.retrieval, (np.ones((1, 2)), np.zeros(1, int)), "two photos"),
        (analysis.tsne, (np.eye(3), np.arange(3)), "at least 4"),
        (analysis.tsne, (np.ones((9, 3)), np.arange(9)), "not all the same"),
    ],
)
def test_unusable_arrays_are_refused(measure, arguments, message):
    with pytest.raises(FieldmarkError, match=message):
        measure(*arguments)
