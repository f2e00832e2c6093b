"""The benchmark's comparison finds planted differences. The authors' code is not needed."""

import json
from copy import deepcopy

import pytest

from benchmarks.agreement.compare import SGD, TOLERANCE, Reference, compare
from benchmarks.agreement.inputs import copy_weights, running_statistics
from benchmarks.results import FOLDER
from fieldmark.algorithms.bss import BSS
from tests.support import tiny_net, tiny_task


def errors_against_a_copy(change=lambda term: term, head_lr=SGD.head_lr):
    method = BSS(tiny_net(), BSS.Options(), tiny_task())
    other = deepcopy(method)

    def terms(batch):
        found = other(batch)
        return found | {"shrinkage": change(found["shrinkage"])}

    reference = Reference(
        terms=terms,
        groups=[
            {"params": other.net.backbone.parameters(), "lr": SGD.lr},
            {"params": other.net.head.parameters(), "lr": head_lr},
        ],
        weights=copy_weights((method, other)),
        statistics=running_statistics(method, other),
    )
    return compare(method, reference, [next(method.task.train.batches(12))])


def test_a_copy_agrees():
    assert errors_against_a_copy()["largest"] < TOLERANCE


def test_a_wrong_value_gradient_or_rate_shows_where_it_is():
    doubled = errors_against_a_copy(lambda term: 2 * term)["terms"]
    assert doubled["shrinkage"] == pytest.approx({"loss": 0.5, "gradient": 0.5})
    assert doubled["ce"] == {"loss": 0, "gradient": 0}
    steeper = errors_against_a_copy(lambda term: 2 * term - term.detach())["terms"]
    assert steeper["shrinkage"] == pytest.approx({"loss": 0, "gradient": 0.5})
    assert errors_against_a_copy(head_lr=1)["update"] > 0.1


def test_a_nan_does_not_pass():
    assert not errors_against_a_copy(lambda term: term * float("nan"))["largest"] <= TOLERANCE


def test_the_page_shows_the_record():
    record = json.loads((FOLDER / "agreement.json").read_text())
    page = (FOLDER.parents[1] / "docs/methods/agreement.md").read_text()
    for method, errors in record["methods"].items():
        assert errors["largest"] <= TOLERANCE
        for name, term in errors["terms"].items():
            assert (
                f"| `{method}` | `{name}` | {term['loss']:.0e} | {term['gradient']:.0e} |" in page
            )
