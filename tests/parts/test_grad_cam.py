import torch
from torch import nn

from fieldmark.parts.grad_cam import grad_cam, relevance


def test_with_mean_pooling_grad_cam_is_the_rectified_cam():
    torch.manual_seed(0)
    convolution, head = nn.Conv2d(3, 6, 1), nn.Linear(6, 4)
    feature_map = convolution(torch.randn(3, 3, 4, 5))
    logits, classes = head(feature_map.mean((2, 3))), torch.tensor([2, 0, 2])

    maps = grad_cam(logits, classes, feature_map)

    for photo, label in enumerate(classes):
        cam = sum(head.weight[label, c] * feature_map[photo, c] for c in range(6)).relu()
        torch.testing.assert_close(maps[photo], cam / cam.max())
    assert not maps.requires_grad
    assert head.weight.grad is None
    assert convolution.weight.grad is None
    logits.sum().backward()  # the graph is still there
    assert convolution.weight.grad.any()


def test_a_map_without_evidence_is_zero():
    ones = torch.ones(1, 2, 3, 3)
    assert torch.equal(relevance(ones, -ones), torch.zeros(1, 3, 3))
