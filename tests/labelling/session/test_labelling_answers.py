"""Answers, their history, labels.csv, and what can go wrong while they are stored."""

import errno
import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fieldmark import FieldmarkError
from fieldmark.data.layouts import read_dataset
from fieldmark.data.names import normalise_label
from fieldmark.features.encoder import Encoder
from fieldmark.labelling import session, worker
from fieldmark.labelling.results import ConflictError
from fieldmark.runs import files
from tests.labelling.session.helpers import eventually, names, rows, truth, write_table, written

_TRICKY = [
    "=1+1",
    "'=x",
    "-",
    "a;@b",
    'a,"b"',
    "007",
    "7",
    "1.0",
    "oak",
    "Oak",
    " o  ak",
    "NA",
    "é",
]
_NAMES = st.sampled_from(_TRICKY) | st.text(
    st.characters(exclude_categories=["C", "Z"]), min_size=1
)
_PHOTO, _CLASS = st.integers(0, 6), st.integers(0, 20)
_ACTIONS = st.one_of(
    st.tuples(st.just("assign"), st.dictionaries(_PHOTO, _NAMES | st.none(), min_size=1)),
    st.tuples(st.just("assign"), st.dictionaries(_PHOTO, _NAMES, min_size=3)),
    st.tuples(st.just("skip"), _PHOTO),
    st.tuples(st.just("rename"), _CLASS, _NAMES),
    st.tuples(st.just("merge"), _CLASS, _CLASS),
    st.sampled_from([("undo",), ("reopen",)]),
)
_FILES = ["=a.png", 'b,"c";-d.png', " 007 .png", "e\\f.png", "g\r\nh.png", "é.png", "\udcff.png"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux allows all these file names")
@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(_ACTIONS, min_size=5, max_size=12))
def test_the_table_reads_back_as_a_simple_model_says(start, heap, tmp_path, actions):
    paths = [tmp_path / "odd; =names" / name for name in _FILES]
    if not paths[0].parent.exists():
        paths[0].parent.mkdir()
        for source, path in zip(sorted(heap.iterdir()), paths, strict=False):
            shutil.copy(source, path)
    out = next(tmp_path / f"out{n}" for n in count() if not (tmp_path / f"out{n}").exists())
    labelling = start(paths[0].parent, out, quiet=True)
    history = [([], {})]  # the classes and the labels after each step that stands
    for action, *arguments in actions:
        classes, labels = history[-1]
        if action == "assign":
            labelling.assign({paths[number]: name for number, name in arguments[0].items()})
            new = {paths[n]: name and normalise_label(name) for n, name in arguments[0].items()}
            history.append(
                ([*dict.fromkeys(filter(None, [*classes, *new.values()]))], labels | new)
            )
        elif action == "skip":
            labelling.skip(paths[arguments[0]])
            history.append(history[-1])
        elif action == "undo":
            labelling.undo()
            history = history[:-1] or history
        elif action == "reopen":
            labelling = start(paths[0].parent, out, quiet=True)
        elif classes:
            old, new = (classes[a % len(classes)] if type(a) is int else a for a in arguments)
            change = labelling.merge_classes if action == "merge" else labelling.rename_class
            clean = normalise_label(new)
            if (old == clean) if action == "merge" else (clean in classes and old != clean):
                with pytest.raises(FieldmarkError):
                    change(old, new)
                continue
            change(old, new)
            kept = [c for c in classes if c != old or action == "rename"]
            renamed = {path: clean if name == old else name for path, name in labels.items()}
            history.append(([clean if c == old else c for c in kept], renamed))

        classes, labels = history[-1][0], {p: name for p, name in history[-1][1].items() if name}
        assert labelling.classes == classes
        assert labelling.labels == {str(path): name for path, name in labels.items()}
        for data in (out, out / "labels.csv") if labels else ():
            dataset = read_dataset(data)
            assert {(dataset.root / s.path).resolve(): s.label for s in dataset.samples} == labels
        assert labels or not rows(out / "labels.csv")


def test_an_assign_is_all_or_nothing(start, heap):
    labelling = start()
    for bad in ({heap / "absent.png": "oak"}, {99: "oak"}, {heap / "red1.png": " "}, {1: 7}):
        with pytest.raises(FieldmarkError):
            labelling.assign({heap / "red0.png": "red"} | bad)
    assert (labelling.labels, labelling.classes, labelling.step) == ({}, [], 0)


def test_none_and_skipped_photos_are_no_labels_and_can_be_found_again(start, heap, out):
    labelling = start()
    labelling.assign({heap / "red0.png": "red", heap / "red1.png": None})
    labelling.skip([heap / "red0.png", heap / "red2.png"])
    labelling = start()
    assert written(out) == {"red0.png": "red"}
    assert len(labelling.suggest(24)) == 9
    assert names(labelling.examples(None)) == ["red1.png"]
    assert names(labelling.page(skipped=True)) == ["red2.png"]
    assert [each.state for each in labelling.undo()] == ["unlabelled"]


def test_two_tabs_neither_repeat_nor_override_nor_revive(start, heap):
    labelling, (one, two, three) = start(), sorted(heap.iterdir())[:3]
    seen = labelling.assign({one: "oak"}, request="a")
    mine = labelling.assign({two: "elm"}, since=seen)
    labelling.rename_class("oak", "Quercus")
    assert labelling.assign({one: "ash"}, request="a") == seen
    with pytest.raises(ConflictError) as conflict:
        labelling.assign({two: "oak", three: "oak"}, since=seen)
    assert conflict.value.photos == [labelling.item(two).id]
    labelling.assign({two: "elm", three: "oak"}, since=seen)
    for _ in range(2):  # an earlier step than the last, whose class a later one needs
        labelling.undo(mine)
    assert start().labels == {str(one): "Quercus", str(two): "elm", str(three): "Quercus"}


def test_an_undo_that_would_give_two_classes_one_name_is_refused(start):
    labelling = start(classes=["oak"])
    step = labelling.rename_class("oak", "elm")
    labelling.add_class("oak")
    with pytest.raises(FieldmarkError, match="two classes called 'oak'"):
        labelling.undo(step)
    assert labelling.classes == start().classes == ["elm", "oak"]


def test_a_wrong_label_is_doubted_until_it_is_answered_again(start, photos):
    labelling, wrong = start(photos), photos / "train/red/0.png"
    labelling.assign({path: path.parent.name for path in photos.rglob("*.png")} | {wrong: "blue"})
    first = labelling.doubted()[0]
    assert (first.path, first.answer, first.label) == (str(wrong), "blue", "red")
    labelling.assign({wrong: "blue"})
    assert first.id not in [each.id for each in labelling.doubted()]


def test_a_page_has_one_guess_or_none(start, heap, monkeypatch):
    labelling = start()
    labelling.assign(truth(heap, "*[01].png"))
    assert len({each.label for each in labelling.page()}) == 1
    monkeypatch.setattr(session.Learner, "page", lambda *_: (None, list(range(12))))
    assert {(each.label, each.confidence) for each in labelling.page()} == {(None, None)}


def test_threads_lose_no_answer(start, heap, out):
    labelling = start()

    def answer(path):
        labelling.page(wait=False), labelling.status()
        return labelling.assign({path: path.stem}, wait=False)

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(answer, heap.iterdir())) == list(range(1, 13))
    eventually(lambda: len(rows(out / "labels.csv")) == 12)


def test_the_page_is_served_while_a_refit_runs_and_never_with_an_answered_photo(
    start, heap, monkeypatch
):
    labelling, learner, may_end = start(), session.Learner, threading.Event()
    labelling.suggest()
    monkeypatch.setattr(session, "Learner", lambda *given: may_end.wait(60) and learner(*given))
    try:
        labelling.assign(truth(heap, "*[012].png"), wait=False)
        assert names(labelling.page(wait=False)) == ["blue3.png", "green3.png", "red3.png"]
        assert labelling.status().is_fitting
    finally:
        may_end.set()
    eventually(lambda: not labelling.status().is_fitting)
    assert names(labelling.page(label="red", wait=False)) == ["red3.png"]


def test_labelling_starts_on_what_is_ready(start, heap, monkeypatch):
    compute, batches, may_go_on = Encoder._compute, count(), threading.Event()

    def held(self, views):
        assert not next(batches) or may_go_on.wait(60)
        return compute(self, views)

    monkeypatch.setattr(Encoder, "_compute", held)
    given = truth(heap, "*3.png")
    labelling = start(labels=given)
    try:
        eventually(lambda: len(labelling.suggest(wait=False)) == 8 - len(given))  # one batch
        assert labelling.status().is_encoding
    finally:
        may_go_on.set()
    labelling.wait()
    assert labelling.status().encoded == 12


def test_a_failure_of_the_encoding_reaches_the_caller_and_is_tried_again(start, heap, monkeypatch):
    monkeypatch.setattr(worker, "RETRY_SECONDS", 0.02)
    with monkeypatch.context() as broken:
        broken.setattr(Encoder, "_compute", lambda *_: 1 / 0)
        labelling = start(quiet=True)
        for call in (labelling.wait, labelling.suggest):
            with pytest.raises(ZeroDivisionError):
                call()
        assert "division by zero" in eventually(lambda: labelling.status().error)
        labelling.assign({heap / "red0.png": "red"})
    eventually(lambda: not labelling.status().error)
    assert len(labelling.suggest(24)) == 11


def test_a_full_disk_stores_nothing_of_a_step_and_loses_no_earlier_one(start, heap):
    labelling = start()
    labelling.wait()
    labelling.assign({heap / "red0.png": "red"})
    database = labelling._session.store.database
    with labelling._session.lock:
        assert database.read("PRAGMA synchronous") == [(2,)]  # FULL
        database.read("PRAGMA max_page_count = 1")
    with pytest.raises(FieldmarkError, match="disk is full"):
        labelling.assign({path: path.stem * 100 for path in heap.iterdir()})
    assert labelling.labels == {str(heap / "red0.png"): "red"}
    with labelling._session.lock:
        database.read("PRAGMA max_page_count = 100000")
    labelling.assign({heap / "blue0.png": "blue"})
    assert start().classes == ["red", "blue"]


@pytest.mark.parametrize("code", [errno.EACCES, errno.ENOSPC])
def test_a_table_that_cannot_be_replaced_loses_no_answer_and_catches_up(
    code, start, heap, out, monkeypatch
):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(files, "_RETRY_SECONDS", ())
    monkeypatch.setattr(worker, "RETRY_SECONDS", 0.02)
    labelling = start()
    with monkeypatch.context() as locked:
        locked.setattr(Path, "replace", refuse)
        labelling.assign({heap / "red0.png": "red"})
        assert "labels.csv" in labelling.status().error
        assert not rows(out / "labels.csv")
    eventually(lambda: not labelling.status().error)
    assert written(out) == {"red0.png": "red"}
    assert not list(out.glob(".*.partial"))


@pytest.mark.parametrize("is_open", [False, True])
def test_a_persons_edits_of_the_table_become_answers_and_their_file_is_kept(
    is_open, start, heap, out
):
    labelling = start()
    labelling.assign(truth(heap, "red*"))
    if not is_open:
        labelling.close()
    lines = ["red0.png;red;", "red1.png;pink;sure", "red2.png;;", "blue0.png;blue;"]
    edited = write_table(out / "labels.csv", "Image;Label;Notes", *(f"{heap}/{e}" for e in lines))
    content = edited.read_bytes()
    labelling = labelling if is_open else start()
    labelling.assign({heap / "green0.png": "green"})
    kept = {"red0.png": "red", "red3.png": "red", "green0.png": "green"}
    assert written(out) == kept | {"red1.png": "pink", "blue0.png": "blue"}
    assert (out / "labels.edited.csv").read_bytes() == content


def test_an_old_version_saved_from_a_spreadsheet_takes_no_answer_back(start, heap, out):
    labelling = start()
    labelling.assign(truth(heap, "red*") | {heap / "green0.png": "007"})
    in_spreadsheet = (out / "labels.csv").read_text().replace(",007,", ",7,")
    labelling.assign({heap / "red0.png": "pink", heap / "blue0.png": "blue"})
    labelling.rename_class("red", "rouge")
    (out / "labels.csv").write_text(in_spreadsheet.replace("red3.png,red", "red3.png,ruby"))
    labelling.close()
    now = {"red0": "pink", "red1": "rouge", "red2": "rouge", "red3": "ruby", "blue0": "blue"}
    now["green0"] = "007"
    assert written(out) == {f"{file}.png": label for file, label in now.items()}


def test_an_edit_that_cannot_be_read_is_kept(start, heap, out, log):
    labelling = start()
    labelling.assign({heap / "red0.png": "red"})
    (out / "labels.csv").write_bytes(b"\xff my notes")
    labelling.close()
    assert (out / "labels.edited.csv").read_bytes() == b"\xff my notes"
    assert "no label was taken" in log.text
    assert written(out) == {"red0.png": "red"}
