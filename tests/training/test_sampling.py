"""Photos that were chosen for labelling never pass for a random sample."""

import math
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fieldmark
from fieldmark import FieldmarkError
from fieldmark.data.dataset import Dataset, Sample
from fieldmark.data.digests import digest_of_splits
from fieldmark.data.layouts import read_dataset
from fieldmark.data.splits import keep_first, make_splits
from fieldmark.evaluation.calibration import calibrate
from fieldmark.progress import logger
from tests.photo_sets import write_set

SAMPLINGS = st.sampled_from(["chosen", "random", ""])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    found = write_set(tmp_path_factory.mktemp("photos"), train=20, test=0).rglob("*.png")
    return sorted(found, key=lambda path: (int(path.stem), path))


@pytest.fixture
def notes(monkeypatch):
    monkeypatch.setattr(logger, "warning", (said := []).append)
    return said


def table(path, files, cells):
    rows = (f"{file},{file.parent.name},{cell}" for file, cell in zip(files, cells, strict=False))
    path.write_text("\n".join(["image,label,sampling", *rows]))
    return path


def split(rows, **options):
    samples = tuple(Sample(str(n), label, sampling=how) for n, (label, how) in enumerate(rows))
    return make_splits(Dataset("table", Path(), samples), seed=0, **options)


def test_the_column_is_read_only_with_our_values(files, tmp_path):
    def read(*cells):
        return read_dataset(table(tmp_path / "t.csv", files, cells))

    ours = read("Chosen", " random", "")
    assert [each.sampling for each in ours.samples] == ["chosen", "random", ""]
    assert not any("sampling" in note for note in ours.notes)
    assert {each.sampling for each in read("random", "transect", "").samples} == {""}
    assert "will count as a random sample" in " ".join(read("chosen", "choosen", "").notes)
    merged = read_dataset([table(tmp_path / "u.csv", files, ["chosen", "random"])])
    assert [each.sampling for each in merged.samples] == ["chosen", "random"]


def test_only_chosen_photos_change_a_fingerprint_by_themselves():
    def digest(sampling):
        splits = split([(label, sampling) for label in "ab" * 9])
        return digest_of_splits(splits.by_name().values(), Counter())

    assert digest("") == digest("random") != digest("chosen")


@given(st.lists(st.tuples(st.sampled_from("abcdef"), SAMPLINGS), max_size=40))
def test_every_class_keeps_a_training_photo_and_no_photo_is_lost(rows):
    rows = [("a", "random"), ("b", "chosen"), *rows]
    splits = split(rows)
    assert {each.label for each in splits.train} == {label for label, _ in rows}
    assert sorted(int(each.path) for each in splits.train + splits.val) == [*range(len(rows))]


def test_random_photos_are_held_out_up_to_half_of_all_and_others_fill_the_share():
    def held(chosen, random, **options):
        rows = [(n, "chosen") for n in "ab" * chosen] + [(n, "random") for n in "ab" * random]
        return Counter(each.sampling for each in split(rows, **options).val)

    assert held(30, 20) == {"random": 40}
    assert held(5, 45) == {"random": 50}
    assert held(45, 5) == {"random": 10, "chosen": 10}
    assert held(30, 20, val_fraction=0) == {}


def test_a_budget_does_not_even_out_the_classes_of_the_random_photos():
    rows = [(n, "chosen") for n in "ab" * 200] + [(n, "random") for n in ("a" * 9 + "b") * 20]
    kept = Counter(each.label for each in keep_first(split(rows), 120, seed=0).val)
    assert kept["a"] > 4 * kept["b"]


@pytest.mark.parametrize(
    ("random", "blank", "counted"), [(25, 30, 25), (5, 30, 35), (0, 20, 20), (19, 0, 0)]
)
def test_rates_come_from_random_photos_or_else_from_all_but_the_chosen(random, blank, counted):
    generator = torch.Generator().manual_seed(0)
    logits, ood = torch.randn(100, 3, generator=generator), torch.rand(100, generator=generator)
    labels, sampling = torch.arange(100) % 3, ["random"] * random + [""] * blank + ["chosen"] * 100
    found, plain = calibrate(logits, labels, ood, sampling[:100]), calibrate(logits, labels, ood)
    if counted:
        assert found.ood_scores == tuple(sorted(ood[:counted].tolist()))
        assert sum(found.is_wrong) == (logits.argmax(1) != labels)[:counted].sum()
        assert (len(found.conformity_scores), found.on_chosen) == (counted, False)
    else:
        assert found == replace(plain, confidences=(), is_wrong=(), on_chosen=True)


def test_a_model_of_chosen_photos_works_promises_nothing_and_says_so(files, tiny, tmp_path, notes):
    data = table(tmp_path / "t.csv", files, ["chosen"] * 30)
    run = fieldmark.train(data, tmp_path / "run", steps=["probe"], **tiny["cnn"] | {"report": True})
    model = fieldmark.load(run, max_error=0.2)
    assert model.rule.threshold == math.inf
    assert "no guarantee" in model.notes[0]
    assert "chosen for labelling" in model.notes[-1]
    assert model.rule.calibration.unknown_below is not None
    assert all(each.label == Path(each.path).parent.name for each in model.predict(files[30:]))
    page = (run.folder / "report.html").read_text()
    assert "not the archive's accuracy" in page
    assert "accepts nothing" in page
    assert any("not the archive's accuracy" in note for note in notes)

    assert fieldmark.evaluate(run, data)["chosen"] == 30
    assert "not the archive's" in notes[-1]
    with pytest.raises(FieldmarkError, match="was chosen for labelling"):
        fieldmark.load(run, max_error=0.2, audit=data)
    audit = table(tmp_path / "a.csv", files[30:], ["chosen"] * 4 + [""] + ["random"] * 25)
    assert len(fieldmark.load(run, max_error=0.2, audit=audit).rule.audit.labels) == 25
    assert "left 5 photos out of the audit: chosen" in notes[-1]


@pytest.mark.parametrize("settings", [{"method": "ce", "epochs": 1}, {"steps": ["probe"]}])
def test_only_the_random_photos_set_the_rates(files, tiny, tmp_path, settings):
    data = table(tmp_path / "t.csv", files, ["chosen"] * 36 + ["random"] * 24)
    run = fieldmark.train(data, tmp_path / "run", **tiny["cnn"] | settings)
    calibration = fieldmark.load(run).rule.calibration
    assert (calibration.photos, len(calibration.is_wrong), calibration.on_chosen) == (24, 24, False)
    assert "chosen" not in run.metrics["val"]
    notes = fieldmark.load(run, max_error=0.6).notes
    assert "new photos may fare far worse" in notes[0]
    assert "not for new photos" in notes[-1]
