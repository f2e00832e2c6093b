import math
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fieldmark import PrototypeBank, protoreg_loss

problems = st.tuples(st.integers(1, 6), st.integers(2, 5), st.integers(2, 7), st.integers(0, 999))


def draw(photos, classes, dim, seed):
    rng = torch.Generator().manual_seed(seed)
    features = torch.randn(photos, dim, generator=rng, dtype=torch.float64, requires_grad=True)
    prototypes = torch.randn(classes, dim, generator=rng, dtype=torch.float64, requires_grad=True)
    return features, prototypes, torch.randint(classes, (photos,), generator=rng)


def slow_loss(features, prototypes, labels):
    pull = push = 0
    for z, label in zip(features, labels, strict=True):
        others = 0
        for k, c in enumerate(prototypes):
            cosine = (z * c).sum() / (z.square().sum() * c.square().sum()).sqrt()
            if k == label:
                pull = pull - cosine
            else:
                others = others + cosine.exp()
        push = push + others.log()
    return pull / len(labels), push / len(labels)


@given(problems)
def test_each_term_matches_a_double_loop_in_value_and_gradient(problem):
    inputs = draw(*problem)
    for fast, slow in zip(protoreg_loss(*inputs), slow_loss(*inputs), strict=True):
        torch.testing.assert_close(fast, slow)
        gradients = [torch.autograd.grad(x, inputs[:2], retain_graph=True) for x in (fast, slow)]
        torch.testing.assert_close(*gradients)


@given(problems)
def test_the_length_of_a_feature_or_prototype_does_not_matter(problem):
    features, prototypes, labels = draw(*problem)
    longer = [rows * torch.logspace(-2, 2, len(rows))[:, None] for rows in (features, prototypes)]
    torch.testing.assert_close(
        protoreg_loss(*longer, labels), protoreg_loss(features, prototypes, labels)
    )


def test_features_on_orthonormal_prototypes_give_the_closed_form():
    labels = torch.tensor([0, 3, 3])
    terms = protoreg_loss(torch.eye(5)[labels], torch.eye(5), labels)
    assert terms.aggregation.item() == pytest.approx(-1)
    assert terms.separation.item() == pytest.approx(math.log(4))


def test_the_loss_stays_in_float32_under_autocast():
    features, prototypes, labels = draw(4, 3, 8, 0)
    features, prototypes = features.bfloat16(), prototypes.float()
    with torch.autocast("cpu", torch.bfloat16):
        terms = protoreg_loss(features, prototypes, labels)
    assert terms == protoreg_loss(features.float(), prototypes, labels)


@given(problems)
def test_the_bank_holds_means_and_keeps_an_unseen_class(problem):
    features, old, labels = draw(*problem)
    bank = PrototypeBank(*old.shape).double()
    for _ in range(2):  # the second round must not remember the first
        bank.add(old, torch.arange(len(old)))
        bank.refresh()
        for some_features, some_labels in zip(features.split(2), labels.split(2), strict=True):
            bank.add(some_features, some_labels)
        bank.refresh()
        for k, prototype in enumerate(bank.prototypes):
            members = [z for z, label in zip(features, labels, strict=True) if label == k]
            torch.testing.assert_close(
                prototype, sum(members) / len(members) if members else old[k]
            )
    assert not bank.prototypes.requires_grad


def test_the_public_parts_import_nothing_but_torch():
    program = (
        "import sys, torch; before = set(sys.modules)\n"
        "from fieldmark import PatchMatcher, PrototypeBank, protoreg_loss\n"
        "new = {name.split('.')[0] for name in set(sys.modules) - before}\n"
        "print(sorted(new - sys.stdlib_module_names - {'torch'}))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "['fieldmark']\n"
