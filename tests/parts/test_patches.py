import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fieldmark.parts import patches


@pytest.mark.parametrize(
    ("size", "image", "multiple", "side"),
    [
        (64, 224, 16, 64),
        (64, 160, 16, 48),
        (64, 64, 16, 32),
        (64, 224, 14, 70),
        (32, 224, 14, 42),
        (64, 28, 14, 28),
    ],
)
def test_the_patch_side_scales_and_fits(size, image, multiple, side):
    assert patches.patch_side(size, image, multiple) == side


@given(st.integers(0, 6), st.integers(0, 4))
def test_a_planted_peak_gives_its_box(row, column):
    images = torch.arange(2 * 3 * 224 * 160.0).view(2, 3, 224, 160)
    maps = torch.zeros(2, 2, 7, 5)
    maps[1, 0, row, column] = 1
    top, left = [0, 16, 48, 80, 112, 144, 160][row], [0, 16, 48, 80, 96][column]
    crops = patches.crop_at_peaks(images, maps, 64)
    assert torch.equal(crops[1, 0], images[1, :, top : top + 64, left : left + 64])


def test_a_patch_larger_than_the_image_is_refused():
    with pytest.raises(ValueError, match="does not fit"):
        patches.crop_at_peaks(torch.zeros(1, 3, 16, 16), torch.zeros(1, 1, 2, 2), 32)


def test_gap_coefficients_use_the_best_wrong_classes_there_are():
    scores, labels = torch.tensor([[9.0, 1, 5, 3, 2]]), torch.tensor([0])
    assert patches.gap_coefficients(scores, labels, 1).tolist() == [[1, 0, -1, 0, 0]]
    assert patches.gap_coefficients(scores, labels, 3).tolist() == [[3, 0, -1, -1, -1]]
    assert patches.gap_coefficients(scores[:, :2], labels, 3).tolist() == [[1, -1]]


def test_neutral_channels_have_the_smallest_gaps_and_are_not_constant():
    features = torch.arange(16.0).view(1, 4, 2, 2)
    features[0, 1] = 0
    gaps = torch.tensor([[-3.0, 0, 0.2, -0.1]])
    assert torch.equal(patches.neutral_channel_maps(features, gaps, 2), features[:, [3, 2]])
    assert torch.equal(
        patches.neutral_channel_maps(features, gaps, 5), features[:, [3, 2, 0, 1, 3]]
    )


@pytest.mark.parametrize(("dim", "step", "width"), [(2048, 250, 30), (1024, 125, 15)])
def test_spread_bands_start_at_the_published_ranks(dim, step, width):
    torch.manual_seed(0)
    gaps, features = torch.randperm(dim)[None].float(), torch.randn(1, dim, 2, 2)
    ranked = features[0, gaps[0].argsort(descending=True)]
    expected = torch.stack([ranked[i * step : i * step + width].sum(0) for i in range(9)])
    torch.testing.assert_close(patches.spread_channel_maps(features, gaps, 9)[0], expected)


@given(st.integers(1, 200), st.integers(1, 32))
def test_spread_bands_fit_any_width(dim, count):
    maps = patches.spread_channel_maps(torch.ones(1, dim, 1, 1), torch.ones(1, dim), count)
    assert maps.shape == (1, count, 1, 1)
