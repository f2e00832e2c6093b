import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

import fieldmark
from fieldmark.data.dataset import Dataset, Sample
from fieldmark.data.duplicates import DuplicateSet, grouped, join_duplicates
from fieldmark.data.layouts import read_dataset
from fieldmark.data.legacy_duplicates import close_rows
from fieldmark.data.splits import make_splits
from fieldmark.errors import FieldmarkError
from fieldmark.features.survey import survey
from fieldmark.training.drawing import MARKS, draw_bird


def with_duplicates_joined(dataset):
    return join_duplicates(dataset, survey(dataset.root, [each.path for each in dataset.samples]))


def scene(seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize((160, 120))


@pytest.fixture
def save(tmp_path):
    def save(path, picture, **options):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        picture.save(tmp_path / path, **options)

    for number in range(12):
        save(f"train/{'ab'[number % 2]}/{number}.jpg", scene(number), quality=95)
    return save


def groups(dataset):
    members = {}
    for sample in dataset.samples:
        members.setdefault(sample.group, set()).add(sample.path)
    return sorted(sorted(paths) for name, paths in members.items() if name is not None)


def test_copies_stay_on_one_side(save, tmp_path):
    shutil.copy(tmp_path / "train/a/0.jpg", tmp_path / "train/a/again.jpg")
    save("train/a/small.webp", scene(0).resize((80, 60)), quality=60)
    save("train/b/square.png", scene(1).resize((100, 100)))
    (tmp_path / "train/b/cut.jpg").write_bytes(b"\xff\xd8")
    dataset = with_duplicates_joined(read_dataset(tmp_path))
    expected = [
        ["train/a/0.jpg", "train/a/again.jpg", "train/a/small.webp"],
        ["train/b/1.jpg", "train/b/square.png"],
    ]
    assert groups(dataset) == expected
    assert len(dataset.samples) == 16
    assert "2 pictures with copies" in dataset.notes[0]
    for seed in range(20):
        val = {sample.path for sample in make_splits(dataset, seed=seed, val_fraction=0.4).val}
        assert all(val >= set(paths) or val.isdisjoint(paths) for paths in expected)


def test_test_photos_change_only_the_notes(save, tmp_path):
    save("train/a/copy.jpg", scene(0), quality=70)
    before = with_duplicates_joined(read_dataset(tmp_path))
    for quality in range(60, 70):  # enough to make them look-alikes, if they counted
        save(f"test/a/{quality}.jpg", scene(0), quality=quality)
    save("test/a/leak.jpg", scene(1).resize((120, 90)))
    after = with_duplicates_joined(read_dataset(tmp_path))
    assert [sample for sample in after.samples if sample.split != "test"] == list(before.samples)
    leak, conflict = after.notes[-2:]
    assert "too high: test/a/leak.jpg = train/b/1.jpg" in leak
    assert "more than one label: test/a/leak.jpg = train/b/1.jpg" in conflict


@pytest.mark.parametrize("frames", [7, 40])
def test_a_burst_is_not_one_group(save, tmp_path, frames):
    for number in range(frames):
        save(f"train/c/{number}.jpg", scene(99), quality=50 + number)
    shutil.copy(tmp_path / "train/c/0.jpg", tmp_path / "train/c/again.jpg")
    dataset = with_duplicates_joined(read_dataset(tmp_path))
    assert groups(dataset) == [["train/c/0.jpg", "train/c/again.jpg"]]
    assert f"{frames} photos look too much alike" in dataset.notes[0]


def test_look_alikes_are_not_copies(save, tmp_path):
    rng = np.random.default_rng(0)
    for number in range(30):
        (tmp_path / f"train/a/bird{number}.jpg").write_bytes(draw_bird(MARKS[number % 5], rng))
    for number in range(4):  # a small part on a white ground, each time a little further on
        ground = Image.new("RGB", (200, 200), "white")
        ImageDraw.Draw(ground).rectangle((90 + 8 * number, 90, 102 + 8 * number, 102), "grey")
        save(f"train/b/part{number}.png", ground)
    dataset = with_duplicates_joined(read_dataset(tmp_path))
    assert (groups(dataset), dataset.notes) == ([], ())


@given(st.lists(st.tuples(st.sampled_from([None, *"ghi"]), st.sampled_from([None, 0, 1, 2]))))
def test_groups_merge_exactly_where_copies_link_them(rows):
    samples = [Sample(f"{i}.jpg", "a", group=group) for i, (group, _) in enumerate(rows)]
    sets = [tuple(s for s, row in zip(samples, rows, strict=True) if row[1] == k) for k in range(3)]
    result = grouped(samples, [DuplicateSet(members, exact=True) for members in sets if members])
    linked = np.eye(len(rows), dtype=bool)
    for i, j in np.ndindex(linked.shape):
        linked[i, j] |= any(a is not None and a == b for a, b in zip(rows[i], rows[j], strict=True))
    for _ in range(4):
        linked = linked @ linked
    for i, j in np.ndindex(linked.shape):
        together = i == j or (result[i].group is not None and result[i].group == result[j].group)
        assert together == linked[i, j]
    assert [replace(sample, group=None) for sample in result] == [
        replace(sample, group=None) for sample in samples
    ]


@given(st.integers(0, 1000), st.integers(1, 150))
def test_the_search_finds_what_trying_all_pairs_finds(seed, count):
    rng = np.random.default_rng(seed)
    originals = rng.integers(3, 252, (count, 108))
    copied = np.tile(originals[: count // 4], (2, 1))
    rows = np.concatenate([originals, copied + rng.integers(-3, 4, copied.shape)])
    rng.shuffle(rows)
    squares = np.square(rows[:, None] - rows).mean(2)
    expected = np.argwhere(np.triu(squares <= 2.9**2, 1))
    assert close_rows(rows.astype(np.uint8), 2.9).tolist() == expected.tolist()


def test_the_search_keeps_few_pairs_where_all_are_close():
    rows = np.random.default_rng(0).integers(100, 102, (2000, 108), np.uint8)
    assert 2000 <= len(close_rows(rows, 3)) <= 4 * 2000


def test_the_search_spans_its_blocks():
    rows = np.random.default_rng(0).integers(1, 255, (5000, 108), np.uint8)
    pairs = close_rows(np.concatenate([rows, rows + 1]), 3)
    assert pairs.tolist() == [[i, i + 5000] for i in range(5000)]


@pytest.mark.parametrize("shots", [None, 2])
@pytest.mark.parametrize(
    ("count", "shade"),
    [(6, lambda c, n: 90 * c), (2, lambda c, n: 90 * c + n), (6, lambda c, n: 0)],
    ids=["same in a class", "nearly the same", "all the same"],
)
def test_plain_drawings_keep_the_split_that_they_had(tmp_path, count, shade, shots):
    for label, number in np.ndindex(3, count):
        (tmp_path / str(label)).mkdir(exist_ok=True)
        Image.new("L", (8, 8), shade(label, number)).save(tmp_path / f"{label}/{number}.png")
    dataset = read_dataset(tmp_path)
    before, after = (
        make_splits(each, seed=0, shots=shots)
        for each in (dataset, with_duplicates_joined(dataset))
    )
    assert len(after.val) == 3
    assert (after.train, after.val) == (before.train, before.val)
    assert "validation scores may be too high" in after.notes[0]


def test_one_class_of_copies_among_others_is_not_divided(save, tmp_path):
    for number in range(4):
        save(f"train/c/{number}.png", scene(99))
    splits = make_splits(with_duplicates_joined(read_dataset(tmp_path)), seed=0)
    assert {sample.label for sample in splits.val} == {"a", "b"}
    assert "No validation photos for 1 class (c)" in splits.notes[0]


@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from([None, *"gh"]), st.integers(0, 2))),
    st.sampled_from([None, 2, 3]),
)
def test_copies_never_empty_validation_or_divide_a_given_group(rows, shots):
    rows = [("a", None, 0), ("b", None, 1), *rows]
    samples = tuple(Sample(f"{i}.jpg", row[0], group=row[1]) for i, row in enumerate(rows))
    sets = [tuple(s for s, row in zip(samples, rows, strict=True) if row[2] == k) for k in range(2)]
    plain = Dataset("table", Path("data"), samples)
    joined = grouped(samples, [DuplicateSet(members, exact=True) for members in sets])
    before = make_splits(plain, seed=0, shots=shots)
    after = make_splits(
        replace(plain, samples=joined, before_grouping=samples), seed=0, shots=shots
    )
    assert after.val or not before.val
    assert {sample.label for sample in after.train} == {"a", "b"}
    own = {sample.path: sample.group for sample in samples}
    assert {own[s.path] for s in after.train} & {own[s.path] for s in after.val} <= {None}


def test_too_many_classes_are_refused_before_a_photo_is_opened(tmp_path, monkeypatch):
    monkeypatch.delattr("fieldmark.training.photos.survey")
    samples = tuple(Sample(f"{i}.jpg", str(i)) for i in range(20_001))
    dataset = Dataset("table", Path("data"), samples)
    monkeypatch.setattr("fieldmark.training.photos.read_dataset", lambda *_, **__: dataset)
    with pytest.raises(FieldmarkError, match="20,001 classes"):
        fieldmark.train("data", tmp_path, method="ce")
