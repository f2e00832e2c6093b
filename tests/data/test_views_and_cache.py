from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

from fieldmark.data.cache import DISK_TIMES_MEMORY, ArrayCache
from fieldmark.data.threads import prefetch, thread_count
from fieldmark.data.views import Augmentation, Preprocessing

INPUTS = Preprocessing(
    size=56,
    decode_side=84,
    resize="squash",
    eval_crop=0.875,
    interpolation="bilinear",
    mean=(0.4, 0.5, 0.6),
    std=(0.2, 0.25, 0.3),
)


@pytest.mark.parametrize(("resize", "to"), [("squash", (64, 64)), ("short-side", 64)])
def test_the_evaluation_view_matches_torchvisions(resize, to):
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (128, 192, 3), np.uint8))
    steps = [transforms.Resize(to), transforms.CenterCrop(56), transforms.ToTensor()]
    expected = transforms.Compose([*steps, transforms.Normalize(INPUTS.mean, INPUTS.std)])(photo)
    inputs = replace(INPUTS, resize=resize)
    ours = inputs.normalise(torch.tensor(inputs.view(photo))[None])
    assert ours.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(ours[0], expected, rtol=0, atol=0.03)


@given(
    st.integers(1, 3000),
    st.integers(1, 3000),
    st.floats(0.01, 0.99),
    st.sampled_from(["photo", "square"]),
    st.integers(0, 99),
)
def test_a_random_crop_is_inside_the_photo_and_large_enough(width, height, area, shape, seed):
    augmentation = Augmentation(crop_area=area, crop_shape=shape, flip=True)
    left, top, right, bottom = augmentation.box(width, height, np.random.default_rng(seed))
    assert 0 <= left < right <= width
    assert 0 <= top < bottom <= height
    assert (right - left) * (bottom - top) >= area * width * height * 0.999


@given(st.lists(st.integers(1, 60), max_size=30), st.integers(0, 100))
def test_the_cache_returns_what_it_took_and_keeps_its_bounds(lengths, memory):
    cache = ArrayCache(memory)
    arrays = [np.arange(n * 2, dtype=np.float16).reshape(2, n).T + n for n in lengths]
    taken = [cache.put(key, array) for key, array in enumerate(arrays)]
    for key, array in enumerate(arrays):
        assert np.array_equal(cache.get(key), array) if taken[key] else cache.get(key) is None
    held = [array.nbytes for array, kept in zip(arrays, taken, strict=True) if kept]
    assert sum(held) <= memory * (1 + DISK_TIMES_MEMORY)
    assert all(taken) or sum(array.nbytes for array in arrays) > memory * DISK_TIMES_MEMORY
    cache.close()


def test_work_runs_in_order_and_only_a_little_ahead():
    source = iter(range(1000))
    results = prefetch(lambda number: -number, source, depth=2)
    assert [next(results) for _ in range(5)] == [0, -1, -2, -3, -4]
    assert next(source) <= 5 + 2 * thread_count()
