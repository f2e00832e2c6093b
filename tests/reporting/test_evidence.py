from copy import deepcopy
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy

from fieldmark import FieldmarkError, Model, Net
from fieldmark.analysis import evidence
from fieldmark.data.views import Preprocessing
from fieldmark.evaluation.calibration import Calibration
from fieldmark.inference.model_file import ModelBundle
from fieldmark.interpret.cam import methods_for, model_view
from fieldmark.models.loading import load_backbone
from fieldmark.parts.front_door import FrontDoor
from tests.support import seeded

CLASSES = ("red", "green", "blue")
CORNERS = [(0, 0), (0, 2), (2, 0), (2, 2)]  # of a 3 x 3 grid
KINDS = {"cnn": ("test_resnet", 96)} | dict.fromkeys(("vit", "wide", "neck"), ("test_vit", 48))


def marked(size, marks, rng):
    """Grey noise with a square in some cells: a class's colour, or white, which tells nothing."""
    pixels, cell = rng.integers(100, 156, (size, size, 3), dtype=np.uint8), size // 3
    for (row, column), label in marks.items():
        top, left = row * cell, column * cell
        colour = 255 if label is None else 255 * np.eye(3)[label]
        pixels[top : top + cell * 3 // 4, left : left + cell * 3 // 4] = colour
    return pixels


def untrained(architecture, size, neck=False, wide=False, **view):
    backbone = load_backbone(architecture, size=size, pretrained=False)
    backbone = backbone.with_patches() if wide else backbone
    door = FrontDoor(backbone.map_dim, 16, hidden=32) if neck else None
    net = Net(backbone, nn.Linear(16 if neck else backbone.dim, 3), door).eval()
    view = {"resize": "squash", "eval_crop": 1.0, "interpolation": "bilinear"} | view
    inputs = Preprocessing(size=size, decode_side=400, mean=(0.5,) * 3, std=(0.25,) * 3, **view)
    bundle = ModelBundle(
        net=net, classes=CLASSES, preprocessing=inputs, calibration=Calibration(), method="ce"
    )
    return Model(bundle, torch.device("cpu"))


@cache
def learnt(kind):
    architecture, size = KINDS[kind]
    rng = np.random.default_rng(0)
    with seeded(0):
        model = untrained(architecture, size, neck=kind == "neck", wide=kind == "wide")
    net, labels = model.bundle.net.train(), torch.arange(12) % 3
    optimiser = torch.optim.Adam(net.parameters(), 3e-3 if kind == "cnn" else 5e-4)
    steps = 80 if kind == "neck" else 40
    for _ in range(steps):
        places = [map(tuple, rng.permutation(CORNERS)[:2]) for _ in labels]
        photos = [
            marked(size, {mark: int(label), decoy: None}, rng)
            for label, (mark, decoy) in zip(labels, places, strict=True)
        ]
        images = model.bundle.preprocessing.normalise(torch.from_numpy(np.stack(photos)))
        optimiser.zero_grad()
        cross_entropy(net(images.contiguous()), labels).backward()
        optimiser.step()
    net.eval().requires_grad_(False)
    return model


def peak(found):
    """In cells of the 3 x 3 grid."""
    row, column = np.unravel_index(found.map.argmax(), found.map.shape)
    return 3 * row // len(found.map), 3 * column // len(found.map)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("cnn", {}),
        ("cnn", {"method": "grad-cam"}),
        ("cnn", {"method": "grad-cam", "stage": 3}),
        ("cnn", {"method": "cam"}),
        ("vit", {}),
        ("vit", {"method": "grad-cam"}),
        ("vit", {"method": "grad-cam", "stage": 2}),
        ("wide", {}),
        ("neck", {}),
    ],
    ids=str,
)
def test_the_map_peaks_on_the_mark_and_not_on_a_decoy(kind, options):
    rng = np.random.default_rng(1)
    for number, corner in enumerate(CORNERS):
        photo = marked(KINDS[kind][1], {corner: number % 3, CORNERS[number - 1]: None}, rng)
        found = evidence(learnt(kind), photo, **options)
        assert (found.label, peak(found), found.map.max()) == (CLASSES[number % 3], corner, 1)


@pytest.mark.parametrize("kind", KINDS)
def test_of_two_marks_each_class_leads_on_its_own(kind):
    photo = marked(KINDS[kind][1], {(0, 2): 0, (2, 0): 2}, np.random.default_rng(1))
    assert peak(evidence(learnt(kind), photo, "red", against="blue")) == (0, 2)
    assert peak(evidence(learnt(kind), photo, "blue", against="red")) == (2, 0)


def test_with_mean_pooling_every_method_is_the_rectified_cam():
    model, photo = learnt("cnn"), marked(96, {(2, 2): 1}, np.random.default_rng(1))
    net = model.bundle.net
    cells = net.backbone.model.forward_features(model_view(model, photo)[1])[0]
    cam = torch.einsum("d,dhw->hw", net.head.weight[1], cells).relu()
    assert methods_for(model) == ("hires-cam", "grad-cam", "cam")
    for method in methods_for(model):
        with torch.inference_mode():
            found = evidence(model, photo, "green", method=method)
        np.testing.assert_allclose(found.map, cam / cam.max(), atol=1e-5)


@pytest.mark.parametrize("method", ["hires-cam", "grad-cam"])
def test_a_neck_that_only_rotates_the_mean_changes_no_map(method):
    plain, photo = learnt("cnn"), marked(96, {(2, 0): 2}, np.random.default_rng(1))
    backbone, head = plain.bundle.net.backbone, deepcopy(plain.bundle.net.head)
    neck = FrontDoor(backbone.dim, backbone.dim, merge="sum").requires_grad_(False)
    head.weight.copy_(head.weight @ neck(torch.eye(backbone.dim)[..., None, None]))
    model = Model(replace(plain.bundle, net=Net(backbone, head, neck)), torch.device("cpu"))
    expected = evidence(plain, photo, method="cam").map
    np.testing.assert_allclose(evidence(model, photo, method=method).map, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "size", "cells"), [("test_convnext", 64, 2), ("test_vit3", 64, 4)]
)
def test_other_heads_give_a_map(architecture, size, cells):
    with seeded(0):
        model = untrained(architecture, size)
    photo = marked(size, {(0, 0): 0}, np.random.default_rng(0))
    maps = [evidence(model, photo, a, against=b).map for a, b in (CLASSES[:2], CLASSES[1::-1])]
    assert np.maximum(*maps).shape == (cells, cells)
    assert np.maximum(*maps).all()  # every place counts for one class or the other
    assert not np.minimum(*maps).any()


def test_the_picture_shows_the_part_that_the_model_sees():
    model = untrained("test_vit", 32, resize="short-side", eval_crop=0.5)
    photo = Image.new("RGB", (300, 100), "blue")
    photo.paste("red", (120, 20, 180, 80))
    found = evidence(model, photo)
    assert found.photo.getcolors() == [(400 * 400, (255, 0, 0))]
    assert found.picture().size == (400, 400)
    assert evidence(learnt("vit"), photo).picture().size == (400, 133)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "gren"}, "Did you mean 'green'"),
        ({"method": "cam"}, "methods are hires-cam, grad-cam, not 'cam'"),
        ({"stage": 1}, "takes a stage"),
        ({"method": "grad-cam", "stage": 9}, "stages 1 to 4"),
    ],
)
def test_bad_requests_are_refused(options, message):
    with pytest.raises(FieldmarkError, match=message):
        evidence(learnt("vit"), np.zeros((9, 9), np.uint8), **options)
