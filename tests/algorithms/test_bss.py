import pytest
import torch

from fieldmark.algorithms.bss import BSS, BSSOptions, weakest_energy
from tests.support import tiny_net, tiny_task


@pytest.mark.parametrize(("rows", "width", "k"), [(4, 9, 1), (5, 5, 3), (9, 4, 2)])
def test_the_term_is_the_gram_matrix_s_smallest_eigenvalues(rows, width, k):
    torch.manual_seed(0)
    z = torch.randn(rows, width, dtype=torch.float64, requires_grad=True)
    slow = torch.linalg.eigvalsh(z @ z.T if rows <= width else z.T @ z)[:k].sum()
    fast = weakest_energy(z, k)
    torch.testing.assert_close(fast, slow)
    torch.testing.assert_close(torch.autograd.grad(fast, z), torch.autograd.grad(slow, z))


def test_duplicate_rows_give_zero_and_a_finite_gradient():
    z = torch.tensor([[1.0, 2, 3, 4]] * 3, requires_grad=True)
    energy = weakest_energy(z, 1)
    energy.backward()
    assert energy < 1e-10
    assert z.grad.isfinite().all()


def test_a_batch_no_larger_than_k_is_skipped():
    assert weakest_energy(torch.eye(2, 5), 2) == 0
    assert weakest_energy(torch.eye(3, 5), 2) == 2


def test_diverged_features_show_in_the_cross_entropy():
    task = tiny_task()
    batch = next(task.train.batches(4))
    batch.images[0] = torch.nan
    assert BSS(tiny_net(), BSSOptions(), task)(batch)["ce"].isnan()
