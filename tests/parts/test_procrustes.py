import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fieldmark.parts.procrustes import best_rotation


def random_rotation(width):
    noise = torch.randn(width, width)
    return torch.linalg.matrix_exp(noise - noise.T)


def test_a_planted_rotation_is_recovered_despite_a_shift():
    torch.manual_seed(0)
    source, planted = torch.randn(40, 6), random_rotation(6)
    found = best_rotation(source + 2, source @ planted.T - 1)
    torch.testing.assert_close(found, planted, atol=1e-3, rtol=0)


@given(count=st.integers(1, 14), width=st.integers(2, 12), seed=st.integers(0, 99))
def test_the_result_is_a_rotation_and_reaches_the_optimum(count, width, seed):
    torch.manual_seed(seed)
    source, target = torch.randn(2, count, width)
    rotation = best_rotation(source, target).double()
    identity = torch.eye(width, dtype=torch.float64)
    torch.testing.assert_close(rotation @ rotation.T, identity, atol=1e-4, rtol=0)
    assert rotation.det().item() == pytest.approx(1, abs=1e-4)

    # The best trace is the sum of the singular values, the last negated if the fit would reflect.
    source, target = source.double(), target.double()
    covariance = (target - target.mean(0)).T @ (source - source.mean(0))
    values = torch.linalg.svdvals(covariance)
    best = values[:-1].sum() + values[-1] * covariance.det().sign()
    assert (rotation * covariance).sum().item() == pytest.approx(best.item(), abs=1e-3)


@pytest.mark.parametrize("count", [1, 5, 20])
def test_directions_that_few_points_do_not_span_are_left_alone(count):
    torch.manual_seed(0)
    points = torch.randn(count, 32)
    torch.testing.assert_close(best_rotation(points, points), torch.eye(32), atol=0.02, rtol=0)
