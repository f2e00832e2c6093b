import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from torch.testing import assert_close

from fieldmark.parts import sinkhorn as module
from fieldmark.parts.contrast import l2_normalise
from fieldmark.parts.sinkhorn import sinkhorn


def costs(count, rows=9, columns=9, dim=4, seed=0):
    torch.manual_seed(seed)
    return (
        1
        - l2_normalise(torch.randn(count, rows, dim))
        @ l2_normalise(torch.randn(count, columns, dim)).mT
    )


def log_domain(cost, epsilon, iterations):
    log_plan = -cost.double() / epsilon
    for _ in range(iterations):
        log_plan = log_plan.log_softmax(2).log_softmax(1)
    return log_plan.exp() / cost.shape[2]


@pytest.mark.parametrize(("rows", "columns"), [(9, 9), (3, 7), (1, 1), (32, 32)])
def test_the_fixed_point_is_that_of_log_domain_iterations(rows, columns):
    cost = costs(4, rows, columns, dim=50)
    plan = sinkhorn(cost, 0.05, 400, tolerance=0)
    assert_close(plan.double(), log_domain(cost, 0.05, 400), atol=2e-5, rtol=0)


@pytest.mark.parametrize("dim", [1, 2, 4, 50])  # in one dimension every cost is 0 or 2
def test_a_converged_plan_is_feasible_and_near_the_exact_optimum(dim):
    cost = costs(20, dim=dim)
    plan = sinkhorn(cost, iterations=1000, tolerance=1e-6)
    for axis in (1, 2):  # the rows converge only as 1 / iterations
        assert_close(plan.sum(axis), torch.full((20, 9), 1 / 9), atol=0, rtol=5e-3)
    exact = torch.stack([one[linear_sum_assignment(one)].mean() for one in cost])
    excess = (plan * cost).sum((1, 2)) - exact
    assert excess.min() > -1e-3
    assert excess.max() < 0.01 * math.log(9)


@pytest.mark.parametrize("dim", [4, 50])
def test_the_default_stop_comes_close_to_the_converged_plan(dim):
    cost = costs(40, dim=dim)
    error = (sinkhorn(cost) - log_domain(cost, 0.01, 2000)).abs().sum((1, 2))
    assert error.mean() < 0.03


def test_neither_chunks_nor_dropping_change_a_plan(monkeypatch):
    cost = costs(30).double()
    whole = sinkhorn(cost, drop_solved=False)
    monkeypatch.setattr(module, "_CPU_CHUNK", 7 * 81)
    assert_close(sinkhorn(cost.view(5, 6, 9, 9)).flatten(0, 1), whole)


@given(st.integers(1, 12), st.integers(1, 12), st.integers(1, 3), st.sampled_from([1e-4, 0.01, 1]))
def test_any_plan_is_finite_with_uniform_columns(rows, columns, dim, epsilon):
    cost = costs(3, rows, columns, dim)
    before = cost.clone()
    plan = sinkhorn(cost, epsilon, 25)
    assert torch.equal(cost, before)
    assert_close(plan.sum(1), torch.full((3, columns), 1 / columns), atol=0, rtol=0.01)


def test_it_runs_in_float32_without_gradient_and_takes_no_problems():
    with torch.autocast("cpu", torch.bfloat16):
        plan = sinkhorn(costs(2).bfloat16().requires_grad_())
    assert plan.dtype == torch.float32
    assert not plan.requires_grad
    assert sinkhorn(costs(0)).shape == (0, 9, 9)
    with pytest.raises(ValueError, match="epsilon"):
        sinkhorn(costs(1), 0)
