"""A run as each format wrote it must open whole. Never write these archives again."""

import json
import shutil
from pathlib import Path

import pytest

import fieldmark
from tests.photo_sets import snapshot


@pytest.fixture(params=["format-1.zip", "format-2.zip"])
def stored(request, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name(request.param), tmp_path)
    return tmp_path


def test_its_model_predicts_as_it_did(stored):
    expected = json.loads((stored / "expected.json").read_text())
    predictions = fieldmark.predict(stored / "run", stored / "photos" / "test")
    for prediction, top in zip(predictions, expected, strict=True):
        assert prediction.top == [pytest.approx(guess, abs=1e-3) for guess in top]


def test_format_2_doubts_as_it_did(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-2.zip"), tmp_path)
    predictions = fieldmark.predict(tmp_path / "run", tmp_path / "strangers")
    expected = json.loads((tmp_path / "doubts.json").read_text())
    assert [[each.unknown, each.candidates] for each in predictions] == expected


def test_the_ensemble_of_format_3_predicts_as_it_did(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-3.zip"), tmp_path)
    predictions = fieldmark.predict(tmp_path / "model.safetensors", tmp_path / "photos")
    expected = json.loads((tmp_path / "expected.json").read_text())
    for prediction, (top, unknown) in zip(predictions, expected, strict=True):
        assert prediction.top == [pytest.approx(guess, abs=1e-3) for guess in top]
        assert prediction.unknown == unknown


def test_its_config_still_names_the_finished_run(stored):
    run, before = stored / "run", snapshot(stored)
    files = {"data": stored / "photos", "backbone": stored / "tiny-vit.safetensors"}
    again = fieldmark.train(out=run, config=run / "config.toml", architecture="test_vit", **files)
    assert again.metrics["counts"]["test"] == 3
    after = snapshot(stored)
    assert "green" in after.pop(run / "report.html").decode()  # it had none
    assert after == before
