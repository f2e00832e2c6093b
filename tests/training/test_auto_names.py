"""Class names as a prior, with a text encoder that knows the colours of the drawn sets."""

import shutil
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import normalize

import fieldmark
from fieldmark import FieldmarkError
from fieldmark.config.run_config import resolve
from fieldmark.features.encoder import Encoder
from fieldmark.heads import names
from fieldmark.models.cards import CARDS, BackboneCard
from fieldmark.training.context import load_run_backbone
from tests.photo_sets import COLOURS, write_photo, write_set

SHADES = COLOURS | {"yellow": (210, 210, 40)}


@pytest.fixture
def reader(tiny, monkeypatch):
    """Settings for a backbone that reads text. A colour's name has that colour's features."""
    config = resolve({"data": ".", **tiny["vit"]})
    encoder = Encoder(load_run_backbone(config), config.preprocessing, torch.device("cpu"), None)
    features = encoder.encode([Image.new("RGB", (32, 32), each) for each in SHADES.values()])
    known = dict(zip(SHADES, features - features.mean(0), strict=True))

    def encode(text):
        noise = torch.Generator().manual_seed(zlib.crc32(text.encode()))
        colours = (row for name, row in known.items() if name in text.lower())
        return next(colours, torch.ones(64) + 0.01 * torch.randn(64, generator=noise))

    monkeypatch.setitem(CARDS, "test", BackboneCard(pattern="test_vit", text_tokens=64))
    monkeypatch.setattr(
        names, "encode_texts", lambda _, texts: normalize(torch.stack([*map(encode, texts)]))
    )
    return tiny["vit"]


@pytest.fixture
def yellow(tmp_path):
    for number in range(4):
        write_photo(tmp_path / f"y/{number}.png", SHADES["yellow"], np.random.default_rng(number))
    return tmp_path / "y"


def labels(model, photos):
    return {each.label for each in fieldmark.predict(model, photos)}


def test_names_alone_give_a_model_that_says_it_is_uncalibrated(reader, photos, tmp_path):
    (file := tmp_path / "classes.csv").write_text("label;description\nB;blue\nG;green\nR;red\n")
    run = fieldmark.train(out=tmp_path / "run", classes=file, **reader | {"report": True})
    assert [labels(run, photos / "test" / name) for name in COLOURS] == [{"B"}, {"G"}, {"R"}]
    assert "not calibrated" in fieldmark.load(run).notes[0]
    assert (run.metrics["val"], run.metrics["counts"]["train"]) == (None, 0)
    assert "from the class names alone" in (run.folder / "report.html").read_text()

    again = fieldmark.train(config=run.folder / "config.toml", out=tmp_path / "again")
    assert again.model_path.read_bytes() == run.model_path.read_bytes()
    file.write_text("label;description\nB;blue\nG;red\nR;green\n")
    with pytest.raises(FieldmarkError, match="the class list changed"):
        fieldmark.train(out=run, classes=file, **reader)
    with pytest.raises(FieldmarkError, match="from names alone"):
        fieldmark.add(run, out=tmp_path / "more", classes=["yellow"])


def test_useless_names_leave_the_model_as_it_is(reader, photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data")
    for number, name in enumerate(COLOURS):
        for split in ("train", "test"):
            (data / split / name).rename(data / split / f"class_{number:02}")

    def model(folder, use_names):
        out = tmp_path / f"{folder.name}-{use_names}"
        return fieldmark.train(folder, out, use_names=use_names, **reader).model_path.read_bytes()

    assert model(data, True) == model(data, False)
    assert model(photos, True) != model(photos, False)


def test_a_named_class_stands_beside_classes_with_photos(reader, photos, yellow, tmp_path, capsys):
    settings = reader | {"report": True, "classes": ["Blue", "yellow"]}
    run = fieldmark.train(photos, tmp_path / "run", **settings)
    assert run.metrics["classes"] == ["blue", "green", "red", "yellow"]
    assert labels(run, yellow) == {"yellow"}
    assert (run.metrics["test"]["top1"], run.metrics["test"]["unscored_classes"]) == (1, 1)
    assert "known by their names alone: yellow" in capsys.readouterr().err
    assert "balanced over 3 of 4 classes" in (run.folder / "report.html").read_text()


def test_add_takes_a_name_with_or_without_photos_of_other_classes(reader, photos, yellow, tmp_path):
    run = fieldmark.train(photos, tmp_path / "run", **reader)
    added = fieldmark.add(run, out=tmp_path / "a", classes=["red", "yellow"])
    assert fieldmark.load(added).classes == ["blue", "green", "red", "yellow"]
    assert labels(added, yellow) == {"yellow"}
    assert fieldmark.evaluate(added, photos)["top1"] == 1

    write_photo(tmp_path / "new/black/0.png", (40, 40, 40), np.random.default_rng(0))
    both = fieldmark.add(run, tmp_path / "new", tmp_path / "b", classes=["yellow"])
    assert fieldmark.load(both).classes[3:] == ["black", "yellow"]
    with pytest.raises(FieldmarkError, match="has every class"):
        fieldmark.add(run, out=tmp_path / "c", classes=["Red"])


def test_with_one_photo_a_class_the_names_choose_the_backbone(
    reader, trained, tmp_path, monkeypatch
):
    monkeypatch.setattr(names, "_MIN_EVIDENCE", 2)  # three photos can give log 27 at most
    data = write_set(tmp_path / "data", train=1)
    with_text = fieldmark.train(data, tmp_path / "text", **reader).model_path
    run = fieldmark.train(data, tmp_path / "run", backbones=[trained, with_text], report=False)
    assert run.metrics["backbone"] == str(with_text)


def test_names_that_cannot_be_read_cost_only_the_prior(reader, photos, tmp_path, monkeypatch):
    def offline(*_):
        raise FieldmarkError("The text encoder is not cached.")

    monkeypatch.setattr(names, "encode_texts", offline)
    assert fieldmark.train(photos, tmp_path / "a", **reader).metrics["test"]["top1"] == 1
    with pytest.raises(FieldmarkError, match="not cached"):
        fieldmark.train(photos, tmp_path / "b", classes=["yellow"], **reader)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "ce"}, "--classes is for --method auto"),
        ({"steps": ["probe", "ce"]}, "cannot learn a class that has no photos"),
        ({"use_names": False}, "needs its name"),
        ({"classes": "absent.txt"}, "does not exist"),
        ({"classes": ["red", " "]}, "is blank"),
        ({"data": None}, "one class only"),
    ],
)
def test_a_wrong_request_is_refused_before_any_work(settings, message, reader, photos, tmp_path):
    with pytest.raises(FieldmarkError, match=message):
        fieldmark.train(
            out=tmp_path / "run", **{"data": photos, "classes": ["yellow"]} | settings, **reader
        )
    assert not (tmp_path / "run").exists()


def test_a_backbone_without_a_text_tower_takes_no_class_by_name(trained, tiny, photos, tmp_path):
    with pytest.raises(FieldmarkError, match="needs a backbone that reads text"):
        fieldmark.train(photos, tmp_path / "run", classes=["yellow"], **tiny["cnn"])
    with pytest.raises(FieldmarkError, match="cannot read a name"):
        fieldmark.add(trained, out=tmp_path / "more", classes=["yellow"])
