"""The ways in which a labelling starts, and those in which it must not."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.nn.functional import normalize

import fieldmark
from fieldmark import FieldmarkError, PhotoRef
from fieldmark.data.layouts import read_dataset
from fieldmark.heads import names as name_heads
from fieldmark.inference.embedding import open_encoder
from fieldmark.labelling import pretrained, sources, store
from fieldmark.models.cards import CARDS, BackboneCard
from tests.labelling.session.helpers import colour, names, rows, truth, write_table, written
from tests.photo_sets import COLOURS, snapshot


def test_from_nothing_it_learns_from_answers_and_only_reads_the_photos(start, heap, out):
    before, labelling = snapshot(heap), start()
    assert {each.label for each in labelling.page(3)} == {None}
    labelling.assign(truth(heap, "*[01].png"))
    rest = labelling.suggest(24)
    assert [each.label for each in rest] == [colour(each) for each in rest]
    assert names(rest) == sorted(path.name for path in truth(heap, "*[23].png"))
    assert names(labelling.page(label="red")) == ["red2.png", "red3.png"]
    assert names(labelling.similar(heap / "red0.png", 2)) == ["red2.png", "red3.png"]
    assert names(labelling.examples("red")) == ["red0.png", "red1.png"]
    assert labelling.likely(heap / "blue3.png")[0][0] == "blue"
    assert written(out) == {path.name: name for path, name in truth(heap, "*[01].png").items()}
    labelling.close()
    assert snapshot(heap) == before
    with pytest.raises(FieldmarkError, match="is closed"):
        labelling.suggest()


def test_from_names_it_guesses_by_the_text_tower_and_reads_each_name_once(
    start, tiny, tmp_path, monkeypatch
):
    vit = {name: tiny["vit"][name] for name in ("backbone", "architecture")}
    encoder, _ = open_encoder(vit["backbone"], vit["architecture"], 32, "cpu")
    features = encoder.encode([Image.new("RGB", (32, 32), each) for each in COLOURS.values()])
    known, asked = dict(zip(COLOURS, features - features.mean(0), strict=True)), []

    def encode(_, texts):
        asked.extend(texts)
        return normalize(torch.stack([known[text.split()[-1].strip(".")] for text in texts]))

    monkeypatch.setitem(CARDS, "test", BackboneCard(pattern="test_vit", text_tokens=64))
    monkeypatch.setattr(name_heads, "encode_texts", encode)
    listed = write_table(tmp_path / "c.csv", "label,description", "R,red", "G,green", "B,blue")
    labelling = start(classes=listed, **vit)
    assert all(each.label == colour(each)[0].upper() for each in labelling.suggest(12))
    labelling.rename_class("R", "rouge")
    labelling = start(classes=listed, **vit)
    assert labelling.classes == ["rouge", "G", "B"]
    assert {colour(each) for each in labelling.page(label="rouge")} == {"red"}
    assert len(asked) == 3


@pytest.mark.parametrize(
    ("classes", "tried"), [(None, ["dinov2-small"]), (["oak"], ["siglip2-base", "dinov2-small"])]
)
def test_the_default_backbone_reads_names_if_it_can_be_had(
    classes, tried, heap, out, tiny, monkeypatch
):
    asked = []

    def offline(name, *_):
        asked.append(name)
        if name == "siglip2-base":
            raise FieldmarkError("No network.")
        return open_encoder(tiny["cnn"]["backbone"], tiny["cnn"]["architecture"], 32, "cpu")

    monkeypatch.setattr(pretrained, "open_encoder", offline)
    for _ in range(2):
        fieldmark.Labelling(heap, out, classes=classes).close()
    assert asked == [*tried, "dinov2-small"]


def test_from_a_model_its_guesses_are_never_labels_and_it_is_remembered(start, heap, out, trained):
    labelling = start(model=trained)
    assert labelling.classes == list(COLOURS)
    assert all(each.label == colour(each) and not each.answer for each in labelling.suggest(12))
    assert not labelling.labels
    assert not rows(out / "labels.csv")
    labelling.rename_class("red", "rouge")
    labelling.close()
    with fieldmark.Labelling(heap, out) as labelling:
        assert labelling.classes == ["blue", "green", "rouge"]
        assert {colour(each) for each in labelling.page(label="rouge")} == {"red"}


@pytest.mark.parametrize("role", ["photos", "labels"])
def test_a_table_given_again_does_not_undo_later_answers(role, start, heap, out, tmp_path):
    def start_with(*labels):
        files = ["red0", "red1", "blue0", "blue1", "green0"]
        lines = (f"heap/{file}.png;{label}" for file, label in zip(files, labels, strict=True))
        return start(**{role: write_table(tmp_path / "t.csv", "My photos", "File;Species", *lines)})

    labelling = start_with("red", "blue", "blue", "blue", "")
    assert labelling.status().total == {"photos": 5, "labels": 12}[role]
    assert labelling.undo() == []
    labelling.assign({heap / "red1.png": "red", heap / "green0.png": "green"})
    labelling.rename_class("blue", "navy")
    now = {"red0": "red", "red1": "red", "blue0": "navy", "blue1": "navy", "green0": "green"}
    assert start_with("red", "blue", "blue", "blue", "").classes == ["red", "navy", "green"]
    assert written(out) == {f"{file}.png": label for file, label in now.items()}
    start_with("pink", "pink", "blue", "blue", "pink")  # only the first has no answer from here
    assert written(out) == {f"{f}.png": label for f, label in (now | {"red0": "pink"}).items()}
    sampling = {Path(row["image"]).stem: row["sampling"] for row in rows(out / "labels.csv")}
    assert sampling == dict.fromkeys(now, "") | {"green0": "chosen"}


def test_class_folders_elsewhere_teach_and_stay_and_their_test_photos_do_not_teach(
    start, photos, out, tmp_path
):
    folders = shutil.copytree(photos, tmp_path / "folders")
    (folders / "test/red").rename(folders / "test/secret")
    shutil.copytree(folders / "train/red", folders / "test/red")
    shutil.rmtree(folders / "train/red")
    start(labels=folders)
    labelling = start()
    assert {each.label for each in labelling.suggest(12)} == {"blue", "green"}
    stored = {(sample.label, sample.split) for sample in read_dataset(out).samples}
    assert {split for label, split in stored if label in ("red", "secret")} == {"test"}
    assert len(read_dataset(out).samples) == 30


@pytest.mark.parametrize("role", ["photos", "labels"])
@pytest.mark.parametrize("output", ["guesses.csv", "sorted", "sorted/_review"])
def test_a_predict_jobs_output_gives_photos_to_review_and_no_labels(
    output, role, start, heap, trained, tmp_path
):
    table, folder = tmp_path / "guesses.csv", tmp_path / "sorted"
    fieldmark.predict_archive(trained, heap, csv=table, sort=folder, max_error=0.5, quiet=True)
    # Whatever this model accepted, make it all but the red photos.
    (folder / "_review").mkdir(exist_ok=True)
    for file in list(folder.glob("*/*.png")):
        (target := folder / colour(file).replace("red", "_review")).mkdir(exist_ok=True)
        file.rename(target / file.name)
    lines = table.read_text(encoding="utf-8-sig").splitlines()
    lines = [each.replace('"true"', '"false"') for each in lines]
    write_table(table, *(e if "/red" in e else e.replace('"false"', '"true"') for e in lines))

    labelling = start(**{role: tmp_path / output})
    assert not labelling.labels
    review = labelling.to_review()
    assert names(review) == [f"red{number}.png" for number in range(4)]
    labelling.assign({review[0]: "red"})
    assert labelling.status().to_review == len(labelling.to_review()) == 3


def test_boxes_are_labelled_one_by_one(start, heap, out, tmp_path):
    boxes = ("heap/red0.png,0,0,20,20", "heap/red0.png,20,10.5,40,30", "heap/blue0.png,1,1,30,30")
    labelling = start(boxes=write_table(tmp_path / "b.csv", "image,xmin,ymin,xmax,ymax", *boxes))
    with pytest.raises(FieldmarkError, match="has 2 boxes"):
        labelling.assign({heap / "red0.png": "red"})
    second = PhotoRef(heap / "red0.png", fieldmark.Box(20, 10.5, 40, 30))
    labelling.assign({second: "red", heap / "blue0.png": "blue", heap / "green0.png": "green"})
    assert (0, 0, 20, 20) in [each.box for each in labelling.suggest(24)]
    (heap / "red0.png").rename(heap / "renamed.png")
    assert start().labels[PhotoRef(heap / "renamed.png", second.box)] == "red"
    stored = [(sample.label, sample.box) for sample in read_dataset(out).samples]
    assert stored == [("blue", (1, 1, 30, 30)), ("green", None), ("red", second.box)]


def test_a_group_gets_one_label_unless_given_labels_differ_within_one(start, heap, out, tmp_path):
    def table(*labels):
        lines = (f"{path},,{name}s" for path, name in truth(heap, "[br]*").items())
        return write_table(tmp_path / "t.csv", "image,label,group", *lines, *labels)

    labelling = start(table())
    groups = {each.group: each for each in labelling.suggest()}
    assert names(groups["reds"].photos) == [f"red{number}.png" for number in range(4)]
    labelling.assign({heap / "red2.png": "red"})
    assert [(s.label, s.group) for s in read_dataset(out).samples] == [("red", "reds")] * 4
    assert (labelling.status().total, labelling.status().labelled) == (2, 1)
    assert start(table(), by="photo").status().labelled == 4
    site = table("heap/green0.png,oak,wood", "heap/green1.png,elm,wood")
    assert start(site, tmp_path / "other").status().total == 10


def test_bursts_are_found_by_capture_time(start, heap):
    for number, second in enumerate((0, 2, 4, 40)):
        exif = Image.Exif()
        exif.get_ifd(0x8769)[0x9003] = f"2024:05:01 10:00:{second:02}"
        Image.open(heap / f"red{number}.png").save(heap / f"burst{number}.jpg", exif=exif)
    assert len(start(by="group").item(heap / "burst1.jpg").photos) == 3
    assert start().status().total == 14


def test_paths_are_shown_as_they_were_typed(start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labelling = start("heap", "out")
    (first,) = labelling.suggest(1)
    labelling.assign({first.path: "oak"})
    assert Path(first.path).parent == Path("heap")
    assert labelling.labels == {first.path: "oak"}
    monkeypatch.chdir("out")
    assert labelling.labels == {str(tmp_path / first.path): "oak"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"photos": "absent"}, "does not exist"),
        ({"photos": [Image.new("RGB", (8, 8))]}, "Only files"),
        ({"folder": "heap/new/labels"}, "lies inside the data folder"),
        ({"backbone": "no-such-backbone"}, "no-such-backbone"),
        ({"model": "absent", "size": 32}, "not both"),
        ({"labels": "absent.csv"}, "does not exist"),
        ({"labels": [("elsewhere.png", "oak")]}, "None of the given labels"),
        ({"classes": ["oak", " "]}, "blank"),
        ({"by": "burst"}, "by must be"),
    ],
)
def test_a_failed_start_leaves_nothing(options, message, start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = set(tmp_path.rglob("*"))
    with pytest.raises(FieldmarkError, match=message):
        start(**{"folder": "new/labels"} | options)
    assert set(tmp_path.rglob("*")) == before


def test_limits_are_refused(start, heap, monkeypatch):
    monkeypatch.setattr(sources, "MAX_PHOTOS", 12)
    monkeypatch.setattr(store, "MAX_CLASSES", 2)
    with pytest.raises(FieldmarkError, match="more than 12 photos"):
        start(iter(lambda: heap / "red0.png", None))
    labelling = start()
    with pytest.raises(FieldmarkError, match="more than 2 classes"):
        labelling.assign(truth(heap, "*"))
    with pytest.raises(FieldmarkError, match="longer than 1,000"):
        labelling.add_class("x" * 1001)
    assert not labelling.classes


def test_a_second_labelling_of_the_folder_is_refused_and_harms_nothing(start, heap, out):
    labelling = start()
    with pytest.raises(FieldmarkError, match="Another labelling is using"):
        fieldmark.Labelling(heap, out)
    code = "import sqlite3, sys; sqlite3.connect(sys.argv[1], 0).execute('BEGIN EXCLUSIVE')"
    other = subprocess.run([sys.executable, "-c", code, out / "labels.sqlite"], capture_output=True)
    assert b"locked" in other.stderr
    labelling.assign({heap / "red0.png": "red"})
    assert written(out) == {"red0.png": "red"}


def test_a_damaged_newer_or_foreign_database_is_refused_and_kept(start, heap, out):
    start().assign({heap / "red0.png": "red"})
    start().close()
    file = out / "labels.sqlite"
    for version, message in ((2, "Upgrade fieldmark"), (0, "another program's")):
        with closing(sqlite3.connect(file)) as database:
            database.execute(f"PRAGMA user_version = {version}")
        with pytest.raises(FieldmarkError, match=message):
            start()
    file.write_bytes(b"damaged" + file.read_bytes()[7:])
    before = snapshot(out)
    with pytest.raises(FieldmarkError, match=r"damaged\. Keep it") as refusal:
        start()
    assert "delete" not in str(refusal.value).lower()
    assert snapshot(out) == before
    start(folder=out.with_name("new"), labels=out / "labels.csv")  # as the message advises
    assert rows(out.with_name("new") / "labels.csv") == rows(out / "labels.csv")


def test_a_table_that_outlived_its_database_is_taken_in_and_kept(start, heap, out):
    labelling = start()
    labelling.assign({heap / "red0.png": "red", heap / "blue0.png": "blue"})
    labelling.close()
    table = (out / "labels.csv").read_bytes()
    (out / "labels.sqlite").unlink()
    (heap / "blue0.png").unlink()
    assert start().labels == {str(heap / "red0.png"): "red"}
    assert (out / "labels.old.csv").read_bytes() == table


@pytest.mark.parametrize("path", ["red0.png", "red0", "heap/red0.png", "C:/me/heap/red0.png"])
def test_a_table_that_lies_apart_from_the_photos_finds_them(path, start, heap, tmp_path):
    (tmp_path / "notes").mkdir()
    lines = "image,label,split", f"{path},red,train", f"{path.replace('red', 'blue')},,later"
    labelling = start(labels=write_table(tmp_path / "notes/t.csv", *lines))
    assert labelling.labels == {str(heap / "red0.png"): "red"}


def test_a_labelling_that_nothing_refers_to_frees_its_folder(start, heap, out):
    start().close()
    fieldmark.Labelling(heap, out).assign({heap / "red0.png": "red"}, wait=False)
    assert start().labels == {str(heap / "red0.png"): "red"}


def test_an_audits_photos_are_suggested_last_and_without_a_guess(start, heap):
    labelling = start()
    labelling.assign(truth(heap, "*0.png"))
    drawn, others = labelling.audit(6), labelling.suggest(24)
    assert len(others) == 3
    assert not labelling.page(exclude=others)
    labelling.assign({each: colour(each) for each in others})
    assert labelling.suggest(24) == drawn
