import copy

import pytest
import torch

from fieldmark.algorithms.base import Batch
from fieldmark.algorithms.robust_ft import RobustFT, RobustFTOptions, refill
from tests.support import tiny_net, tiny_task


@pytest.mark.parametrize("fill", ["single", "multiple"])
def test_each_pixel_comes_from_its_photo_or_from_the_same_place_in_a_donor(fill):
    torch.manual_seed(0)
    places = torch.arange(3 * 8 * 12).view(3, 8, 12)
    images = 1000 * torch.arange(5).view(5, 1, 1, 1) + places
    replaced = torch.rand(5, 4, 4) < 0.6

    filled = refill(images, replaced, fill)

    assert (filled % 1000 == places).all()
    donors = [set() for _ in range(5)]
    for photo, row, column in torch.cartesian_prod(*map(torch.arange, (5, 4, 4))).tolist():
        cell = filled[photo, :, 2 * row : 2 * row + 2, 3 * column : 3 * column + 3]
        (source,) = (cell // 1000).unique().tolist()
        assert (source != photo) == replaced[photo, row, column]
        donors[photo] |= {source} - {photo}
    assert (max(map(len, donors)) == 1) == (fill == "single")


def method_with(kind="cnn", **options):
    torch.manual_seed(0)
    return RobustFT(tiny_net(kind), RobustFTOptions(**options), tiny_task())


def test_the_masks():
    relevance = torch.tensor([[[0.0, 0.3, 0.31, 1]]])
    is_object = torch.tensor([[[False, False, True, True]]])
    assert torch.equal(method_with().cells_to_replace(relevance), is_object)
    assert torch.equal(method_with(mask="context").cells_to_replace(relevance), ~is_object)
    assert not method_with(threshold=1).cells_to_replace(relevance).any()
    random = method_with(mask="random").cells_to_replace(torch.zeros(4, 20, 20))
    assert random.float().mean().item() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("threshold", [0.3, 1])
def test_the_term_matches_swapping_the_cam_s_cells_by_hand(threshold):
    method = method_with(threshold=threshold).double().eval()
    net, original = method.net, copy.deepcopy(method.net.backbone)
    for weight in net.backbone.parameters():
        weight.data *= 1.05
    images, labels = torch.randn(2, 3, 96, 96, dtype=torch.float64), torch.tensor([0, 2])

    fast = method(Batch((images,), labels))["match"]
    assert all(weight.grad is None for weight in method.parameters())

    masked, maps = images.clone(), net.backbone.encode(images).map
    for photo in range(2):
        cam = torch.einsum("c,chw->hw", net.head.weight[labels[photo]], maps[photo]).relu()
        for row, column in (cam > threshold * cam.max()).nonzero():
            cell = (..., slice(32 * row, 32 * row + 32), slice(32 * column, 32 * column + 32))
            masked[photo][cell] = images[1 - photo][cell]
    assert torch.equal(masked, images) == (threshold == 1)
    slow = 30 * ((net.backbone(masked) - original(masked)) ** 2).sum() / (2 * net.backbone.dim)
    weights = list(net.backbone.parameters())
    close = {"atol": 1e-6, "rtol": 1e-4}
    torch.testing.assert_close(fast.double(), slow, **close)
    torch.testing.assert_close(*(torch.autograd.grad(x, weights) for x in (fast, slow)), **close)


@pytest.mark.parametrize("kind", ["cnn", "vit"])
def test_the_term_is_zero_for_identical_models_in_eval_mode(kind):
    method = method_with(kind).eval()
    assert method(next(method.task.train.batches(3)))["match"] < 1e-9


def test_a_single_photo_has_no_donor_and_no_term():
    method = method_with("vit")
    assert method(next(method.task.train.batches(1)))["match"] == 0
