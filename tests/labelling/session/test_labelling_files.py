"""Labels stay with their photos, whatever happens to the files."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fieldmark import FieldmarkError
from fieldmark.data import digests
from fieldmark.features import encoder
from tests.labelling.session.helpers import names, truth, write_table, written
from tests.photo_sets import COLOURS, write_photo


@pytest.fixture
def labelling(start, heap):
    labelling = start()
    labelling.wait()
    labelling.assign(truth(heap, "[br]*0.png"))
    return labelling


@pytest.mark.parametrize("is_open", [False, True])
def test_labels_follow_photos_that_swap_names_or_move(is_open, labelling, start, heap, out):
    number = labelling.item(heap / "red0.png").id
    if not is_open:
        labelling.close()
    (heap / "deep").mkdir()
    (heap / "red0.png").rename(heap / "deep/moved.png")
    (heap / "blue0.png").rename(heap / "red0.png")
    (heap / "green0.png").rename(heap / "blue0.png")
    labelling = labelling if is_open else start()
    labelling.assign({heap / "green1.png": "green"})
    assert written(out) == {"moved.png": "red", "red0.png": "blue", "green1.png": "green"}
    assert labelling.item(number).path == str(heap / "deep/moved.png")
    assert "blue0.png" in names(labelling.suggest(24))


def test_a_photo_that_moves_between_question_and_answer_gets_its_label(labelling, heap, out):
    first, second = labelling.suggest(2)
    labelling._session.encoding.worker.stop()  # so that they are not hashed again in time
    for number, each in enumerate((first, second)):
        Path(each.path).rename(heap / f"moved{number}.png")
    labelling._session.relist()
    labelling.assign({first: "oak", second.path: "elm"})
    assert written(out).items() >= {"moved0.png": "oak", "moved1.png": "elm"}.items()


def test_no_photo_is_suggested_at_a_path_that_it_has_left(labelling, heap):
    (heap / "green0.png").rename(heap / "moved.png")
    assert all(Path(each.path).exists() for each in labelling.suggest(24))


def test_photos_that_move_before_they_are_encoded_are_not_unreadable(start, heap, monkeypatch):
    stored = encoder.Encoder.stored

    def after_a_move(self, keys):
        for path in heap.glob("red*"):
            path.rename(heap / f"moved-{path.name}")
        return stored(self, keys)

    monkeypatch.setattr(encoder.Encoder, "stored", after_a_move)
    labelling = start()
    assert names(labelling.suggest(24)) == sorted(path.name for path in heap.iterdir())
    assert not labelling.status().unreadable


def test_a_label_follows_a_photo_that_leaves_the_path_in_its_table(start, heap, out, tmp_path):
    table = write_table(tmp_path / "t.csv", "image", "heap/red0.png", "heap/red1.png")
    start(table).assign({heap / "red0.png": "red"})
    start(table).close()
    (heap / "red0.png").rename(tmp_path / "moved.png")
    start(table)
    assert written(out) == {"moved.png": "red"}


def test_labels_follow_an_archive_that_is_moved_while_open(labelling, start, heap, out, tmp_path):
    green = labelling.item(heap / "green0.png")
    shutil.copytree(heap, tmp_path / "drive")  # so that no file keeps its status
    shutil.rmtree(heap)
    labelling.assign({green: "green"})
    assert "does not exist" in labelling.status().error
    assert (out / "labels.csv").read_text().count(str(heap)) == 3
    assert start(tmp_path / "drive").labels == {
        str(path): name for path, name in truth(tmp_path / "drive", "*0.png").items()
    }
    assert len(written(out)) == 3


def test_a_folder_that_is_moved_while_open_takes_no_answer_and_loses_none(
    labelling, start, heap, out, tmp_path
):
    out.rename(tmp_path / "moved")
    assert len(written(tmp_path / "moved")) == 2
    with pytest.raises(FieldmarkError, match="was moved or deleted"):
        labelling.assign({heap / "green0.png": "green"})
    assert len(start(folder=tmp_path / "moved").labels) == 2
    assert not out.exists()


def test_a_vanished_photo_is_reported_and_its_label_returns_with_it(
    labelling, start, heap, out, tmp_path, log
):
    (heap / "red0.png").rename(tmp_path / "away.png")
    labelling.close()
    assert written(out) == {"blue0.png": "blue"}
    assert "cannot find 1 labelled photo" in log.text
    assert start().status().missing == (str(heap / "red0.png"),)
    (tmp_path / "away.png").rename(heap / "back.png")
    assert not start().status().missing
    assert written(out) == {"blue0.png": "blue", "back.png": "red"}


def test_an_edited_photo_keeps_its_label_and_its_namesake_gets_none(
    labelling, start, heap, out, tmp_path, log
):
    labelling.close()
    Image.open(heap / "red0.png").rotate(90, expand=True).save(heap / "red0.png")
    write_photo(heap / "blue0.png", COLOURS["green"], np.random.default_rng(1))
    labelling = start(labels=write_table(tmp_path / "t.csv", "image,label", "heap/red0.png,old"))
    assert written(out) == {"red0.png": "red"}
    assert "kept the labels of 1 edited photo" in log.text
    assert labelling.status().missing == (str(heap / "blue0.png"),)
    assert "blue0.png" in names(labelling.suggest(24))


def test_exact_copies_are_asked_about_once_and_share_a_label(start, heap, out):
    shutil.copy(heap / "red0.png", heap / "copy.png")
    labelling = start()
    assert len(labelling.suggest(24)) == labelling.status().total == 12
    labelling.assign({heap / "copy.png": "red"})
    assert written(out) == {"copy.png": "red", "red0.png": "red"}
    (heap / "copy.png").unlink()
    assert not start().status().missing
    assert written(out) == {"red0.png": "red"}


def test_copies_that_a_table_labels_differently_are_asked_about(start, heap, log):
    shutil.copy(heap / "red0.png", heap / "copy.png")
    given = {heap / "red0.png": "red", heap / "copy.png": "blue", heap / "blue0.png": "blue"}
    assert start(labels=given).labels == {str(heap / "blue0.png"): "blue"}
    assert "(blue or red)" in log.text


def test_unreadable_photos_are_counted_named_and_kept_out_of_the_table(start, heap, out, log):
    (heap / "cut.png").write_bytes((heap / "red0.png").read_bytes()[:200])
    (heap / "link.png").symlink_to(heap / "absent.png")
    labelling = start(labels={heap / "cut.png": "red", heap / "red0.png": "red"})
    labelling.wait()
    status = labelling.status()
    assert status.total == status.encoded == len(labelling.suggest(24)) + 1 == 12
    assert sorted(Path(path).name for path in status.unreadable) == ["cut.png", "link.png"]
    labelling.close()
    assert all(path in log.text for path in status.unreadable)
    assert written(out) == {"red0.png": "red"}


def test_reopening_reads_no_photo_even_after_a_move(labelling, start, heap, tmp_path, monkeypatch):
    before = [(each.id, each.label) for each in labelling.suggest(24)]
    labelling.close()
    heap.rename(tmp_path / "moved")
    read = []
    monkeypatch.setattr(digests.FileDigest, "__init__", lambda _, path: read.append(path))
    monkeypatch.setattr(encoder, "decode", lambda photo, *_: read.append(photo))
    labelling = start(tmp_path / "moved")
    assert sorted((each.id, each.label) for each in labelling.suggest(24)) == sorted(before)
    labelling.close()
    assert not read


def swap(one, other):
    spare = one.rename(one.with_name("spare"))
    other.rename(one)
    spare.rename(other)


def test_a_table_given_again_does_not_relabel_renamed_photos(start, heap, out, tmp_path):
    table = write_table(tmp_path / "t.csv", "image,label", "red0.png,red", "blue0.png,blue")
    start(labels=table).close()
    swap(heap / "red0.png", heap / "blue0.png")
    start(labels=table)
    assert written(out) == {"red0.png": "blue", "blue0.png": "red"}


@pytest.mark.parametrize("is_open", [False, True])
def test_an_edited_row_is_of_the_photo_that_it_was_written_for(
    is_open, labelling, start, heap, out
):
    labelling.assign({heap / "green0.png": "green", heap / "green1.png": "true"})
    if not is_open:
        labelling.close()
    text = (out / "labels.csv").read_text()
    swap(heap / "red0.png", heap / "blue0.png")
    (heap / "green0.png").rename(heap / "moved.png")
    (out / "labels.csv").write_text(text.replace(",green,", ",lime,").replace(",true,", ",TRUE,"))
    start()
    now = {"red0": "blue", "blue0": "red", "moved": "lime", "green1": "true"}
    assert written(out) == {f"{file}.png": label for file, label in now.items()}


def test_copies_take_one_answer_and_an_edit_of_either_row(start, heap, out):
    shutil.copy(heap / "red0.png", heap / "copy.png")
    labelling = start()
    with pytest.raises(FieldmarkError, match="share one label"):
        labelling.assign({heap / "red0.png": "red", heap / "copy.png": "pink"})
    labelling.assign({heap / "red0.png": "red"})
    table = out / "labels.csv"
    table.write_text(table.read_text().replace("red0.png,red", "red0.png,pink"))
    labelling.close()
    assert written(out) == {"copy.png": "pink", "red0.png": "pink"}


def test_a_database_from_a_backup_takes_in_the_newer_table(labelling, start, heap, out):
    labelling.close()
    backup = (out / "labels.sqlite").read_bytes()
    start().assign({heap / "green0.png": "green", heap / "red0.png": "pink"})
    start().close()
    (out / "labels.sqlite").write_bytes(backup)
    start()
    assert written(out) == {"red0.png": "pink", "blue0.png": "blue", "green0.png": "green"}
