import copy

import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn

from fieldmark.algorithms.stochnorm import StochasticStatistics, StochNorm, StochNormOptions
from tests.support import tiny_net, tiny_task

CHANNELS = 200


def used_norm(kind):
    torch.manual_seed(0)
    norm = kind(CHANNELS).double()
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.5, 1.5)
    return norm, torch.randn(4, CHANNELS, 2, 2, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("kind", [nn.BatchNorm2d, BatchNormAct2d])
@pytest.mark.parametrize("p", [0, 0.3, 1])
def test_each_channel_is_train_or_eval_batch_norm_and_buffers_always_follow(kind, p):
    norm, x = used_norm(kind)
    training, evaluating = copy.deepcopy(norm), copy.deepcopy(norm).eval()
    with StochasticStatistics(p):
        fast = norm(x)

    from_batch, from_running = training(x), evaluating(x)
    picked = [torch.allclose(fast[:, c], from_batch[:, c]) for c in range(CHANNELS)]
    slow = torch.stack([(from_running, from_batch)[b][:, c] for c, b in enumerate(picked)], 1)
    assert sum(picked) / CHANNELS == pytest.approx(p, abs=0.1 if 0 < p < 1 else 0)
    torch.testing.assert_close(fast, slow)
    torch.testing.assert_close(norm.state_dict(), training.state_dict())

    direction = torch.randn_like(x)
    got = torch.autograd.grad(fast, [x, norm.weight], direction)
    want = torch.autograd.grad(
        slow, [x, training.weight, evaluating.weight], direction, materialize_grads=True
    )
    torch.testing.assert_close(got, (want[0], want[1] + want[2]))


def test_a_norm_in_eval_mode_is_left_alone():
    norm, x = used_norm(nn.BatchNorm2d)
    plain = norm.eval()(x)
    with StochasticStatistics(1):
        assert torch.equal(norm(x), plain)


def test_the_method_reaches_the_net_s_norms_and_leaves_the_net_plain():
    net, plain, task = tiny_net(), tiny_net(), tiny_task()
    batch = next(task.train.batches(4))
    method = StochNorm(net, StochNormOptions(p=0), task)
    torch.testing.assert_close(
        method(batch)["ce"], nn.functional.cross_entropy(plain.eval()(batch.images), batch.labels)
    )
    plain.load_state_dict(net.state_dict())
    assert torch.equal(net.eval()(batch.images), plain(batch.images))
