"""What the datasets hand to the device, and which thread prepares it."""

import os
import threading
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import fieldmark
from fieldmark.config.run_config import resolve
from fieldmark.data.cache import ArrayCache
from fieldmark.data.cropping import pack, resized_crop
from fieldmark.data.views import Augmentation, Preprocessing
from fieldmark.engine.datasets import View


@pytest.mark.parametrize("recipe", ["protoreg-paper", "concept-tuning-paper"])
def test_the_papers_crops_of_large_photos_are_left_to_the_device(recipe, monkeypatch):
    config = resolve({"data": ".", "recipe": recipe})
    inputs, given, rng = config.preprocessing, config.transform, np.random.default_rng(0)
    photo = rng.integers(60, 190, (inputs.decode_side, inputs.decode_side * 3 // 2, 3), np.uint8)
    augmentation = Augmentation(crop_area=given.crop_area, crop_shape=given.crop_shape, flip=True)
    crops = [augmentation.crop(photo.shape[1::-1], inputs, rng) for _ in range(6)]
    pillows = np.stack([inputs.resized_crop(Image.fromarray(photo), crop) for crop in crops])

    monkeypatch.delattr(Preprocessing, "resized_crop")
    packed = pack([photo] * 6, crops, inputs, pinned=False)
    assert len(packed.pixels) < 0.75 * 6 * photo.size
    ours = resized_crop(packed, inputs.size, inputs.interpolation)
    assert np.abs(ours.numpy().astype(int) - pillows).max() <= 1


def test_more_views_than_the_device_resizes_at_once_keep_their_order():
    inputs = replace(resolve({"data": ".", "method": "ce"}).preprocessing, size=4)
    photos = [np.full((5 + shade % 7, 9, 3), shade, np.uint8) for shade in range(70)]
    still = Augmentation(crop_area=1, crop_shape="photo", flip=False)
    crops = [still.crop(photo.shape[1::-1], inputs, np.random.default_rng(0)) for photo in photos]
    views = resized_crop(pack(photos, crops, inputs, pinned=False), 4, "bicubic")
    assert [view.unique().tolist() for view in views] == [[shade] for shade in range(70)]


def test_cached_features_are_gathered_in_threads_and_misses_keep_their_places(
    photos, tiny, tmp_path, trainers, monkeypatch
):
    settings = tiny["vit"] | {"blocks": 1, "cached_views": 2, "epochs": 1}
    fieldmark.train(photos, tmp_path, method="ce", **settings)
    dataset, views = trainers[0].loop.train.dataset, [View(photo, 0) for photo in (3, 0, 4, 1, 2)]
    threads, get = set(), ArrayCache.get
    monkeypatch.setattr(
        ArrayCache, "get", lambda *a: threads.add(threading.current_thread()) or get(*a)
    )
    with closing(ArrayCache(2**20)) as decoded, closing(ArrayCache(2**20)) as cache:
        dataset = replace(dataset, pixels=replace(dataset.pixels, decoded=decoded), cache=cache)
        (expected,) = dataset.load([views])
        for row in (1, 4):
            expected[row] = row  # so that a cached row cannot pass for a computed one
            cache.put(dataset._key(dataset.pixels.fixed(views[row])), expected[row].numpy())
        (mixed,) = dataset.load([views])
    torch.testing.assert_close(mixed, expected, rtol=2e-3, atol=2e-3)  # both have 16 bits
    assert threads
    assert threading.main_thread() not in threads


@pytest.mark.parametrize("has_preadv", [True, False])
def test_spilled_arrays_read_back_with_and_without_positional_reads(has_preadv, monkeypatch):
    if not has_preadv:
        monkeypatch.delattr(os, "preadv", raising=False)
    arrays = np.random.default_rng(0).normal(size=(6, 5, 8)).astype(np.float16)
    with closing(ArrayCache(arrays[0].nbytes)) as cache:
        for key, array in enumerate(arrays):
            assert cache.put(key, array)
            np.testing.assert_array_equal(cache.get(key // 2), arrays[key // 2])
