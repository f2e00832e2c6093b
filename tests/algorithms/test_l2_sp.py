import torch

from fieldmark.algorithms.l2_sp import L2SP, L2SPOptions
from tests.support import tiny_net, tiny_task


def test_the_pull_starts_at_zero_and_its_gradient_is_alpha_times_the_offset():
    torch.manual_seed(0)
    net, task = tiny_net().double(), tiny_task()
    task.train.images = task.train.images.double()
    method = L2SP(net, L2SPOptions(weight=0.3, head_weight=0.7), task)
    batch = next(task.train.batches(4))
    assert method(batch)["start"] == 0

    backbone, head = list(net.backbone.parameters()), list(net.head.parameters())
    offsets = [0.01 * torch.randn_like(weight) for weight in backbone]
    for weight, offset in zip(backbone, offsets, strict=True):
        weight.data += offset
    terms = method(batch)

    torch.testing.assert_close(terms["start"], 0.15 * sum((o * o).sum() for o in offsets))
    torch.testing.assert_close(terms["head"], 0.35 * sum((w * w).sum() for w in head))
    torch.testing.assert_close(
        torch.autograd.grad(terms["start"] + terms["head"], backbone + head),
        [0.3 * offset for offset in offsets] + [0.7 * weight for weight in head],
    )
