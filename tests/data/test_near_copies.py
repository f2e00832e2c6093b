"""What counts as a copy, and what only looks like one."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageOps

from benchmarks.made_up_thumbnails import made_up_thumbnails
from fieldmark.data import detail
from fieldmark.data.dataset import Sample
from fieldmark.data.duplicates import find_duplicates
from fieldmark.data.layouts import read_dataset
from fieldmark.data.neighbours import NEIGHBOURS, nearest_pairs
from fieldmark.data.photos import decode
from fieldmark.data.thumbnails import candidate_pairs
from fieldmark.features.survey import survey
from tests.rig_photos import rig_photo, textured


def copies_among(paths):
    """The sets of copies by their files' stems, and the notes."""
    names = [str(path) for path in paths]
    samples = [Sample(name, name) for name in names]
    copies, notes = find_duplicates(survey(Path(), names), samples)
    return sorted(sorted(Path(s.path).stem for s in each.samples) for each in copies), notes


def copies_of(folder, **pictures):
    for name, picture in pictures.items():
        picture.save(folder / f"{name}.jpg", quality=85)
    return copies_among(folder / f"{name}.jpg" for name in pictures)


@settings(max_examples=15)
@given(
    seed=st.integers(0, 1000),
    border=st.tuples(*[st.integers(0, 18)] * 4),
    mirrored=st.booleans(),
    size=st.tuples(*[st.integers(100, 300)] * 2),
    name=st.sampled_from("ac"),  # before the original, or after it
)
def test_a_copy_may_be_cropped_mirrored_and_stretched(
    tmp_path_factory, seed, border, mirrored, size, name
):
    copy = ImageOps.crop(textured(seed), border).resize(size)
    pictures = {"b": textured(seed), name: ImageOps.mirror(copy) if mirrored else copy}
    found = copies_of(tmp_path_factory.mktemp("copies"), other=textured(seed + 1), **pictures)
    assert found == ([sorted(pictures)], [])


def test_two_crops_of_one_photo_are_copies(tmp_path):
    one, other = (ImageOps.crop(textured(0), border) for border in [(12, 0, 0, 9), (0, 9, 12, 0)])
    assert copies_of(tmp_path, one=one, other=other) == ([["one", "other"]], [])


def test_on_one_rig_only_the_copy_is_found_in_one_comparison_a_photo(tmp_path, monkeypatch):
    compared, agree = [], detail._agree
    monkeypatch.setattr(detail, "_agree", lambda *pair: compared.append(1) or agree(*pair))
    parts = {f"part{number}": rig_photo(number) for number in range(20)}
    copy = ImageOps.mirror(rig_photo(3)).resize((160, 120))
    assert copies_of(tmp_path, copy=copy, **parts) == ([["copy", "part3"]], [])
    assert 10 <= len(compared) <= 22


def test_two_exposures_differ_in_their_noise_alone(tmp_path):
    ground = np.linspace(60, 180, 240) + np.random.default_rng(0).normal(0, 3, (2, 240, 240))
    one, other = map(Image.fromarray, ground.astype(np.uint8))
    found = copies_of(tmp_path, one=one, other=other, small=one.resize((200, 200)))
    assert found == ([["one", "small"]], [])


def test_another_colour_of_the_same_brightness_is_no_copy(tmp_path):
    pictures = {"red": textured(0), "green": textured(0)}
    for picture, colour in zip(pictures.values(), [(170, 100, 100), (90, 141, 100)], strict=True):
        ImageDraw.Draw(picture).ellipse((100, 80, 124, 104), colour)
    assert copies_of(tmp_path, **pictures) == ([], [])


@given(st.integers(0, 1000), st.integers(1, 200))
def test_few_rows_get_their_exact_neighbours(seed, count):
    rows = np.random.default_rng(seed).integers(0, 256, (count, 8))
    squares = np.square(rows[:, None] - rows).mean(2) + np.diag([np.inf] * count)
    nearest = squares.argsort(1, kind="stable")[:, :NEIGHBOURS]
    expected = {(min(i, j), max(i, j)) for i in range(count) for j in nearest[i]}
    expected = sorted([i, j] for i, j in expected if squares[i, j] <= 60**2)
    assert nearest_pairs(rows.astype(np.uint8), 60).tolist() == expected


def test_equal_rows_get_few_pairs():
    pairs = nearest_pairs(np.zeros((1000, 108), np.uint8), 3)
    assert len(np.unique(pairs)) == 1000
    assert len(pairs) <= NEIGHBOURS * 1000


def test_copies_are_candidates_among_thousands_of_one_background():
    pairs = candidate_pairs(*made_up_thumbnails(2300, copies=100, shared=2000))
    planted = {pair.one: pair.mirrored for pair in pairs if pair.other - pair.one == 2200}
    assert planted == {number: number % 2 == 0 for number in range(100)}
    assert len(pairs) <= 2 * NEIGHBOURS * 2300


def test_no_solar_cell_is_a_copy_of_another(public_data):
    dataset = read_dataset(public_data / "solar-cells")
    assert copies_among(dataset.root / sample.path for sample in dataset.samples) == ([], [])


@pytest.mark.parametrize("name", ["2480", "596", "8786"])
def test_a_small_animal_tells_frames_of_a_camera_trap_apart(public_data, tmp_path, name):
    empty = decode(public_data / f"camera-traps/{name}.jpg", 360)
    visited, box = empty.copy(), (300, 200, 316, 216)
    visited.paste(Image.eval(empty.crop(box), lambda v: v + 40 if v < 200 else v - 40), box)
    found = copies_of(tmp_path, empty=empty, visited=visited, small=empty.resize((320, 180)))
    assert found == ([["empty", "small"]], [])
