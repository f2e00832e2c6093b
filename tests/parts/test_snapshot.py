import torch

from fieldmark.parts.copies import WeightSnapshot, half_squared_norm


def test_the_anchor_stays_put_and_keeps_its_order():
    weights = [torch.full((2,), float(index)) for index in range(12)]
    snapshot = WeightSnapshot(weights)
    for weight in weights:
        weight.mul_(3)
    assert [offset[0].item() for offset in snapshot.offsets(weights)] == list(range(0, 24, 2))
    assert len(snapshot.state_dict()) == 12


def test_half_squared_norm_in_value_and_gradient_even_at_zero():
    torch.manual_seed(0)
    tensors = [torch.randn(2, 3, 2, 2), torch.zeros(4), torch.randn(5)]
    tensors = [tensor.double().requires_grad_() for tensor in tensors]
    fast = half_squared_norm(tensors)
    torch.testing.assert_close(fast, sum(x * x for t in tensors for x in t.flatten()) / 2)
    torch.testing.assert_close(torch.autograd.grad(3 * fast, tensors), [3 * t for t in tensors])
