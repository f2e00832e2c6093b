from collections import Counter
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fieldmark.data.dataset import Dataset, Sample
from fieldmark.data.splits import make_splits
from fieldmark.errors import FieldmarkError


def photos(split="train", **sizes):
    return [
        Sample(f"{split}/{label}/{i}.jpg", label, split)
        for label, size in sizes.items()
        for i in range(size)
    ]


def split(samples, seed=0, **settings):
    return make_splits(Dataset("table", Path("data"), tuple(samples)), seed=seed, **settings)


def sizes(samples):
    return Counter(sample.label for sample in samples)


@st.composite
def datasets(draw, groups=(None, None, "g", "h", "i", "j", "k")):
    row = st.tuples(
        st.sampled_from("abcd"),
        st.sampled_from(["train", "train", "test"]),
        st.sampled_from(groups),
    )
    rows = draw(st.lists(row, min_size=10, max_size=60))
    return photos(a=1, b=1) + [Sample(f"{i}.jpg", *row) for i, row in enumerate(rows)]


seeds = st.integers(0, 1000)
limits = st.sampled_from([{}, {"shots": 1}, {"shots": 4}, {"rate": 0.3}, {"val_fraction": 0.9}])


@given(datasets(), seeds)
def test_every_photo_lands_in_exactly_one_split(samples, seed):
    splits = split(samples, seed)
    assert Counter(splits.train + splits.val + splits.test) == Counter(samples)
    assert set(splits.test) == {sample for sample in samples if sample.split == "test"}


@given(datasets(), seeds, limits)
def test_groups_stay_whole_and_every_class_trains(samples, seed, limit):
    splits = split(samples, seed, **limit)
    assert {s.group for s in splits.train} & {s.group for s in splits.val} <= {None}
    assert set(sizes(splits.train)) == set(splits.classes)


@given(datasets(), seeds, limits, st.randoms())
def test_order_and_test_photos_change_nothing(samples, seed, limit, random):
    splits = split(samples, seed, **limit)
    random.shuffle(samples)
    assert split(samples, seed, **limit) == splits
    changed = [replace(s, label="z", group="g") if s.split == "test" else s for s in samples]
    other = split(changed + photos("test", a=9), seed, **limit)
    assert (other.classes, other.train, other.val) == (splits.classes, splits.train, splits.val)


@given(datasets(groups=[None]), seeds, st.integers(1, 8))
def test_shots_count_validation_too(samples, seed, shots):
    splits = split(samples, seed, shots=shots)
    had = sizes(sample for sample in samples if sample.split == "train")
    assert sizes(splits.train + splits.val) == {name: min(shots, n) for name, n in had.items()}
    assert set(sizes(splits.val)) == {name for name, n in had.items() if min(shots, n) > 1}


@given(datasets(), seeds)
def test_rates_nest_and_share_their_validation(samples, seed):
    ladder = [split(samples, seed, rate=rate) for rate in (0.15, 0.3, 0.5, 1)]
    for smaller, larger in pairwise(ladder):
        assert set(smaller.train) <= set(larger.train)
        assert smaller.val == larger.val


def test_each_class_gives_its_share():
    samples = photos(a=1, b=2, c=10, d=50)
    splits = split(samples)
    assert sizes(splits.val) == {"b": 1, "c": 2, "d": 10}
    assert splits.test == ()
    assert "No validation photos for 1 class (a)" in splits.notes[0]
    assert split(samples, seed=1).val != splits.val
    assert split(samples, val_fraction=0).val == ()


def test_groups_come_as_near_to_the_share_as_they_can():
    samples = [replace(s, group=f"a{i // 5}") for i, s in enumerate(photos(a=50))]
    samples += [replace(s, group=f"b{i < 8}") for i, s in enumerate(photos(b=20))]
    for seed in range(5):
        assert sizes(split(samples, seed).val) == {"a": 10, "b": 8}


def test_own_validation_split():
    samples = photos(a=20, b=2, c=20) + photos("val", a=7, b=7)
    assert sizes(split(samples, rate=0.5).val) == {"a": 7, "b": 7}
    splits = split(samples, shots=5)
    assert sizes(splits.train) == {"a": 4, "b": 2, "c": 5}
    assert sizes(splits.val) == {"a": 1, "b": 3}
    assert {sample.split for sample in splits.val} == {"val"}


def test_halves_round_to_even_exactly():
    assert sizes(split(photos(a=90, b=30), rate=0.35, val_fraction=0).train) == {"a": 32, "b": 10}


def test_classes_sort_naturally():
    names = ("1", "2", "10", "ant", "Bee 9", "bee 10")
    assert split(photos(**dict.fromkeys(reversed(names), 2))).classes == names


def test_notes_on_the_users_own_split():
    samples = [*photos(a=3, b=3), *photos("test", z=2)]
    samples += [Sample("x", "a", "train", "Rex"), Sample("y", "a", "val", "Rex")]
    splits = split(samples)
    assert splits.classes == ("a", "b")
    assert len(splits.test) == 2
    assert "(Rex)" in splits.notes[0]
    assert "2 test photos will count as wrong" in splits.notes[1]


@pytest.mark.parametrize(
    ("samples", "settings", "message"),
    [
        (photos(a=3) + photos("test", b=3), {}, "at least two classes"),
        (photos("test", a=3, b=3), {}, "no training photos"),
        (photos(a=3, b=3) + photos("val", c=1), {}, r"no training photos of 1 class \(c\)"),
        (photos(a=3, b=3), {"shots": 2, "rate": 0.5}, "Give one"),
        (photos(a=3, b=3), {"shots": 0}, "--shots"),
        (photos(a=3, b=3), {"rate": 15}, "0.15 for 15%"),
        (photos(a=3, b=3), {"val_fraction": 1}, "val_fraction"),
    ],
)
def test_refusals(samples, settings, message):
    with pytest.raises(FieldmarkError, match=message):
        split(samples, **settings)


def protoreg_counts(samples):
    ladder = [split(samples, rate=rate) for rate in (0.15, 0.3, 0.5, 1)]
    return [len(splits.train) for splits in ladder], len(ladder[0].val)


def test_counts_of_the_protoreg_paper_on_cub():
    samples = photos(**{f"c{i}": 29 if i < 6 else 30 for i in range(200)})  # 5,994 photos
    assert protoreg_counts(samples) == ([794, 1400, 2400, 4794], 1200)


def test_counts_of_the_protoreg_paper_on_aircraft(public_data):
    samples = []
    for part in ("train", "val"):
        text = (public_data / f"label-files/aircraft/images_variant_{part}.txt").read_text()
        samples += [Sample(*line.split(" ", 1), part) for line in text.splitlines()]
    assert protoreg_counts(samples) == ([500, 1000, 1634, 3334], 3333)
