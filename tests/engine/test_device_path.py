"""What a GPU would do, on CPU tensors; and again on a GPU where there is one."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import fieldmark
from fieldmark.data.cropping import FILTERS, pack, resized_crop
from fieldmark.data.views import Augmentation, Preprocessing
from fieldmark.engine import datasets
from tests.photo_sets import weights_of

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
sides = st.integers(8, 160)  # the host resizes crops of over 120 px


@given(st.lists(st.tuples(sides, sides), min_size=1, max_size=4), st.sampled_from(sorted(FILTERS)))
def test_a_batch_is_cut_as_pillow_cuts_each_photo(shapes, interpolation):
    rng = np.random.default_rng(0)
    plain = {"resize": "squash", "eval_crop": 1, "mean": (0,) * 3, "std": (1,) * 3}
    viewing = Preprocessing(size=24, decode_side=90, interpolation=interpolation, **plain)
    augmentation = Augmentation(crop_area=0.2, crop_shape="photo", flip=True)
    photos = [rng.integers(60, 190, (*shape, 3), dtype=np.uint8) for shape in shapes]
    crops = [augmentation.crop(shape[::-1], viewing, rng) for shape in shapes]
    ours = resized_crop(pack(photos, crops, viewing, pinned=False), 24, interpolation)
    pillows = np.stack(list(map(viewing.resized_crop, map(Image.fromarray, photos), crops)))
    assert np.abs(ours.numpy().astype(int) - pillows).max() <= 1  # it rounds between the axes


@pytest.mark.parametrize("device", DEVICES)
def test_views_cut_on_the_device_train_as_the_hosts_do(device, photos, tiny, tmp_path, monkeypatch):
    batches = []
    monkeypatch.setattr(
        datasets, "resized_crop", lambda *a: batches.append(a[0].pixels.device) or resized_crop(*a)
    )
    settings = tiny["vit"] | {"method": "ce", "optimizer": "sgd", "lr": 0.01, "device": device}
    host = fieldmark.train(photos, tmp_path / "a", augment_on="host", **settings)
    assert not batches
    there = fieldmark.train(photos, tmp_path / "b", augment_on="device", **settings)
    assert [place.type for place in batches] == [device] * 6
    torch.testing.assert_close(weights_of(there), weights_of(host), atol=5e-3, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_a_compiled_backbone_trains_and_ships_as_a_plain_one(
    device, photos, tiny, tmp_path, monkeypatch
):
    graphs, compile = [], torch.compile

    def backend(graph, inputs):  # on a CPU, tracing is checked; building kernels takes minutes
        graphs.append(graph)
        return graph.forward if device == "cpu" else torch._inductor.compile(graph, inputs)

    monkeypatch.setattr(torch, "compile", lambda function: compile(function, backend=backend))
    settings = tiny["vit"] | {"method": "ce", "optimizer": "sgd", "epochs": 1, "device": device}
    plain = fieldmark.train(photos, tmp_path / "a", **settings)
    assert not graphs
    compiled = fieldmark.train(photos, tmp_path / "b", compile="on", **settings)
    assert graphs
    torch.testing.assert_close(weights_of(compiled), weights_of(plain), atol=1e-3, rtol=0)
