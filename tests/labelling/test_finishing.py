"""From labels to a model and to sorted folders. A photo's name begins with its true class."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

import fieldmark
from fieldmark import FieldmarkError
from fieldmark.data.layouts import read_dataset
from tests.photo_sets import COLOURS, snapshot, write_photo
from tests.training.test_auto_names import reader  # noqa: F401

PROBE = {"method": "probe", "report": False}


@pytest.fixture(scope="module")
def heap(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("heap"), np.random.default_rng(0)
    for name, colour in COLOURS.items():
        for number in range(50):
            write_photo(folder / f"{name}-{number:02}.png", colour, rng)
    return folder


def truth(path):
    return Path(path).name.partition("-")[0]


def opened(photos, out, settings, **options):
    encoder = {key: settings[key] for key in ("backbone", "architecture", "size", "device")}
    return fieldmark.Labelling(photos, out, **encoder, **options)


def label_first(labelling, heap, count, names=COLOURS):
    labelling.assign({heap / f"{n}-{i:02}.png": n for n in names for i in range(count)})


def answer(labelling, photos):
    labelling.assign({each: truth(each.path) for each in photos})


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def sorted_photos(folder):
    return {path.name: path.parent.relative_to(folder).as_posix() for path in folder.rglob("*.png")}


@pytest.fixture
def labelling(heap, tiny, tmp_path):
    with opened(heap, tmp_path / "labels", tiny["cnn"]) as labelling:
        label_first(labelling, heap, 10)
        yield labelling


def test_sorting_takes_labels_then_audited_guesses_and_leaves_the_data_as_it_is(labelling, heap):
    out, before = labelling.out, snapshot(heap)
    labelling.assign({heap / "red-49.png": None, heap / "red-48.png": "blue"})
    labelling.assign({heap / "red-48.png": "red"})
    first = labelling.sort(link=True)
    assert (first.labelled, first.none, first.to_review, first.error) == (31, 1, 118, None)
    assert "wrong" not in str(first)
    assert len(labelling.to_review(5)) == 5

    drawn = labelling.audit(50)
    assert {(each.label, each.confidence) for each in drawn} == {(None, None)}
    assert not {each.id for each in drawn} & {each.id for each in labelling.suggest(200)}
    answer(labelling, drawn)
    assert labelling.sort(max_error=0.01, link=True).audited == 0
    labelling.rename_class("red", "crimson")
    summary = labelling.sort(max_error=0.1)
    assert (summary.labelled, summary.audited, summary.to_review) == (81, 68, 0)
    assert summary.error == labelling.status().audit.error
    expected = {path.name: truth(path).replace("red", "crimson") for path in heap.iterdir()}
    assert sorted_photos(out / "sorted") == expected | {"red-49.png": "_review/_none_of_these"}
    rows = rows_of(out / "predictions.csv")
    by_people = {row["path"] for row in rows if row["source"] == "person" and row["label"]}
    assert (len(rows), by_people) == (150, set(labelling.labels))
    for data in (out, out / "labels.csv"):
        dataset = read_dataset(data)
        assert [each.sampling for each in dataset.samples].count("random") == 50
        assert len(dataset.samples) == 81
        assert not any("predictions" in n or "does not list" in n for n in dataset.notes)
    assert "count as labels here" in " ".join(read_dataset(out / "sorted").notes)
    assert snapshot(heap) == before


def test_the_trained_model_sorts_only_what_random_photos_let_it_accept(labelling):
    run = labelling.train(**PROBE)
    assert run.folder == labelling.out / "run"
    assert labelling.sort(max_error=0.1, link=True).predicted == 0
    answer(labelling, labelling.audit(25))
    assert labelling.status().audit.error > 0.1
    assert labelling.train(**PROBE).metrics["counts"] == {"train": 30, "val": 25, "test": 0}
    labelling.rename_class("red", "crimson")
    summary = labelling.sort(max_error=0.1, link=True)
    assert summary.predicted > 60
    assert (summary.error, "No audit has measured" in str(summary)) == (None, True)
    found = sorted_photos(summary.folder).items()
    assert all(to.replace("crimson", "red") in (truth(name), "_review") for name, to in found)


def test_a_cancelled_training_keeps_the_earlier_model(labelling, heap, trained, tmp_path):
    class Cancel(fieldmark.Callback):
        def on_stage_start(self, name, method):
            raise InterruptedError

    run = labelling.train(tmp_path / "own", **PROBE)
    before = run.model_path.read_bytes()
    label_first(labelling, heap, 12)
    with pytest.raises(InterruptedError):
        labelling.train(run.folder, callback=Cancel(), **PROBE)
    assert run.model_path.read_bytes() == before
    assert sum(labelling.train(run.folder, **PROBE).metrics["counts"].values()) == 36
    with pytest.raises(FieldmarkError, match="holds a finished run"):
        labelling.train(shutil.copytree(trained.folder, tmp_path / "other"), **PROBE)


def test_a_labelling_that_began_from_its_own_run_can_replace_it(labelling, heap):
    labelling.add_class("pink")
    run = labelling.train(**PROBE)
    labelling.close()
    with fieldmark.Labelling(heap, labelling.out, model=run, device="cpu") as again:
        label_first(again, heap, 11)
        assert again.train(**PROBE).metrics["classes"] == [*COLOURS]


def test_a_class_without_photos_is_learnt_from_its_description(reader, heap, tmp_path):  # noqa: F811
    (file := tmp_path / "classes.csv").write_text("label,description\nblue,\ngreen,\nR,red\n")
    with opened(heap, tmp_path / "labels", reader, classes=file) as labelling:
        label_first(labelling, heap, 4, ["blue"])
        with pytest.raises(FieldmarkError, match=r"at least two classes.*only 'blue'"):
            labelling.train()
        label_first(labelling, heap, 4, ["green"])
        labelling.rename_class("R", "=S")
        run = labelling.train(report=False)
    assert fieldmark.predict(run, heap / "red-00.png")[0].label == "=S"


def test_boxes_and_groups_are_trained_on_and_sorted(heap, tiny, tmp_path):
    rows = [
        f"{heap}/{name}-{n:02}.png,{name}{n // 2},{left},0,{left + 24},40"
        for name in COLOURS
        for n in range(8)
        for left in (0, 24)
    ]
    (table := tmp_path / "boxes.csv").write_text(
        "\n".join(["image,group,xmin,ymin,xmax,ymax", *rows])
    )
    with opened(table, tmp_path / "labels", tiny["cnn"]) as labelling:
        labelling.wait()
        answer(labelling, [each for each in labelling.suggest(12) if each.group != "red0"])
        assert sum(labelling.train(**PROBE).metrics["counts"].values()) == 44
        summary = labelling.sort()
    assert (summary.labelled, summary.to_review) == (11, 1)
    assert list(sorted_photos(summary.folder).values()).count("_review") == 2
    written = rows_of(labelling.out / "predictions.csv")
    assert (len(written), {float(row["xmin"]) for row in written}) == (48, {0, 24})


def test_folders_that_overlap_the_photos_or_the_labels_are_refused(labelling, heap):
    for out in (heap / "sorted", heap.parent, labelling.out):
        with pytest.raises(FieldmarkError, match=r"inside the data|lie in|holds the labels"):
            labelling.sort(out)
    with pytest.raises(FieldmarkError, match="inside the data"):
        labelling.train(heap / "run")
