import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from typer.testing import CliRunner

import fieldmark
from fieldmark.checking.label_issues import find_label_issues
from fieldmark.cli.main import app
from fieldmark.data.dataset import Sample
from fieldmark.data.folds import FOLDS, stratified_group_folds
from fieldmark.errors import FieldmarkError
from tests.photo_sets import snapshot, write_set


@pytest.fixture
def data(tmp_path):
    return write_set(tmp_path / "data")


def found(result):
    return [
        (each["kind"], *(Path(p).relative_to(result["root"]).as_posix() for p in each["paths"]))
        for each in result["findings"]
    ]


def spoil(data):
    shutil.copy(data / "train/red/0.png", data / "train/red/again.png")
    with Image.open(data / "train/red/1.png") as photo:
        photo.resize((96, 80)).save(data / "test/red/large.jpg", quality=90)
    shutil.copy(data / "train/blue/2.png", data / "train/green/blue.png")
    (data / "train/blue/cut.png").write_bytes((data / "train/blue/0.png").read_bytes()[:900])
    (data / "train/grey").mkdir()
    for path, colour in (("train/pink/0.png", "pink"), ("test/teal/0.png", "teal")):
        (data / path).parent.mkdir()
        Image.new("RGB", (9, 9), colour).save(data / path)


def test_sound_data_has_no_findings(data):
    result = fieldmark.check(data, doubts=False)
    assert result == {
        "layout": "class folders",
        "root": str(data),
        "classes": ["blue", "green", "red"],
        "counts": {"train": 21, "val": 0, "test": 9},
        "notes": [],
        "labels_checked": False,
        "findings": [],
    }


def test_each_fault_in_folders_is_found_and_nothing_changes(data):
    spoil(data)
    before = snapshot(data)
    assert found(fieldmark.check(data, doubts=False)) == [
        ("unreadable", "train/blue/cut.png"),
        ("empty-class", "train/grey"),
        ("empty-class", "test/teal/0.png"),
        ("leak", "test/red/large.jpg", "train/red/1.png"),
        ("conflict", "train/blue/2.png", "train/green/blue.png"),
        ("duplicate", "train/red/0.png", "train/red/again.png"),
        ("rare-class", "train/pink/0.png"),
    ]
    assert snapshot(data) == before


def test_a_table_that_train_refuses_is_still_checked(data):
    rows = [f"train/{c}/{n}.png,{c},train," for c in ("red", "blue") for n in range(5)]
    rows += [
        "train/red/gone.png,red,train,",
        "train/red/0.png,blue,train,",
        "train/red/1.png,red,test,",
        "train/red/5.png,,train,",
        "train/red/6.png,red,train,Rex",
        "test/red/0.png,red,test,Rex",
    ]
    (data / "labels.csv").write_text("\n".join(["image,label,split,group", *rows]))
    result = fieldmark.check(data, doubts=False)
    assert found(result) == [
        ("missing-file", "train/red/gone.png"),
        ("leak", "train/red/1.png"),
        ("leak", "test/red/0.png", "train/red/6.png"),
        ("conflict", "train/red/0.png"),
    ]
    assert "line 12" in result["findings"][0]["message"]
    assert "Left out 1 unlabelled photo: line 15 (train/red/5.png)." in result["notes"]
    assert result["counts"] == {"train": 11, "val": 0, "test": 1}


def test_a_class_is_rare_beside_large_ones(tmp_path):
    result = fieldmark.check(write_set(tmp_path, train=(70, 6, 70), test=0), doubts=False)
    assert [each[:2] for each in found(result)] == [("rare-class", "train/green/0.png")]


def test_swapped_labels_are_doubted(data, tiny):
    (data / "train/red/0.png").rename(data / "train/blue/red.png")
    (data / "test/green/0.png").rename(data / "test/red/green.png")
    model = {key: tiny["cnn"][key] for key in ("backbone", "architecture", "size", "device")}
    result = fieldmark.check(data, page=data.with_name("page.html"), **model)
    assert result["labels_checked"]
    assert sorted(found(result)) == [
        ("suspect-label", "test/red/green.png"),
        ("suspect-label", "train/blue/red.png"),
    ]
    assert any("looks like 'green'" in each["message"] for each in result["findings"])
    assert data.with_name("page.html").read_text().count("<img") == 2


def test_without_the_default_weights_the_rest_is_reported(data, monkeypatch):
    def offline(*arguments, **options):
        raise FieldmarkError("No network.")

    monkeypatch.setattr("fieldmark.models.loading.load_backbone", offline)
    result = fieldmark.check(data)
    assert not result["labels_checked"]
    assert result["notes"] == ["The labels were not checked. No network."]
    with pytest.raises(FieldmarkError, match="No network"):
        fieldmark.check(data, backbone="resnet18")


def clusters(sizes):
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    noise = torch.randn(len(labels), 16, generator=torch.Generator().manual_seed(len(labels)))
    samples = [Sample(f"train{i}", str(k)) for i, k in enumerate(labels.tolist())]
    return samples, torch.eye(16)[labels] + 0.1 * noise


def test_doubts_are_ranked_spare_rare_classes_and_ignore_test_labels():
    samples, features = clusters([60, 60, 3, 1])
    features[:2] = torch.eye(16)[1]
    features[1, 0] = -0.3  # even less like its own class
    alone = find_label_issues(samples, features)
    assert [each.paths for each in alone] == [("train1",), ("train0",)]
    tests = [Sample(f"test{number}", "0", "test") for number in range(30)]
    both = find_label_issues(samples + tests, torch.cat([features, torch.eye(16)[[1] * 30]]))
    assert [each for each in both if "train" in each.paths[0]] == alone
    assert len(both) == 32


@given(st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from([None, None, "g", "h"]))))
def test_folds_keep_groups_and_spread_classes(rows):
    samples = [Sample(str(n), label, group=group) for n, (label, group) in enumerate(rows)]
    folds = stratified_group_folds(samples, FOLDS, seed=0)
    for name in "gh":
        assert sum(any(each.group == name for each in fold) for fold in folds) <= 1
    for name in "ab":
        spread = sum(any(each.label == name for each in fold) for fold in folds)
        if (alone := rows.count((name, None))) > 1:  # a class's only photo is never held out
            assert spread >= min(FOLDS, alone)


def test_the_command(data):
    spoil(data)
    as_json = CliRunner().invoke(app, ["check", str(data), "--no-doubts", "--json"])
    assert as_json.exit_code == 0
    assert json.loads(as_json.stdout) == fieldmark.check(data, doubts=False)
    plain = CliRunner().invoke(app, ["check", str(data), "--no-doubts"]).stdout
    assert "class folders, 5 classes; 25 training, 0 validation and 11 test photos" in plain
    assert "\nClasses: blue, green, pink, red, teal.\n" in plain
    assert "Duplicates (1)\n  Identical files: train/red/0.png, train/red/again.png." in plain


def test_the_page_shows_pictures_and_keeps_names_as_text(data, browser):
    spoil(data)
    (data / "train/pink").rename(data / "train/<img src=x>")
    fieldmark.check(data, doubts=False, page=data.with_name("page.html"))
    page = browser.new_page(viewport={"width": 390, "height": 800})
    page.set_content(data.with_name("page.html").read_text())
    assert page.locator("#leak img").count() == 2
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert "'<img src=x>' has only 1" in page.inner_text("#rare-class")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


@pytest.mark.parametrize(("name", "message"), [("data/a.html", "inside"), ("a.csv", "ends in")])
def test_the_page_never_lands_on_data(data, name, message):
    with pytest.raises(FieldmarkError, match=message):
        fieldmark.check(data, page=data.parent / name)
