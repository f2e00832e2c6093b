import json
import shutil
from dataclasses import make_dataclass
from pathlib import Path

import pytest
from torch import nn

import fieldmark
from fieldmark import FieldmarkError

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "centre_loss.py"


def test_the_docs_show_the_example_whole_in_under_40_lines():
    assert EXAMPLE.read_text() in (ROOT / "docs" / "methods" / "your-own.md").read_text()
    assert len(EXAMPLE.read_text().splitlines()) < 40


def test_the_example_trains_and_its_model_needs_the_file_no_more(photos, tiny, tmp_path):
    file = Path(shutil.copy(EXAMPLE, tmp_path))
    method = f"{file}:CentreLoss"
    assert fieldmark.methods(method)[0]["options"]["weight"]["default"] == 1
    run = fieldmark.train(photos, tmp_path / "run", method=method, weight=3, **tiny["cnn"])
    assert json.loads((run.folder / "history.json").read_text())["epochs"][0]["loss"]["centre"] > 0
    again = fieldmark.train(config=run.folder / "config.toml", out=tmp_path / "again")
    assert again.metrics["test"] == run.metrics["test"]

    file.write_text(file.read_text().replace(".square()", ".abs()"))
    with pytest.raises(FieldmarkError, match="the method's code changed"):
        fieldmark.train(config=run.folder / "config.toml", out=run.folder)
    file.unlink()
    assert fieldmark.evaluate(run, photos)["top1"] == run.metrics["test"]["top1"]


def test_an_installed_package_adds_a_name(photos, tiny, tmp_path, monkeypatch):
    shutil.copy(EXAMPLE, tmp_path / "their_package.py")
    info = tmp_path / "their_package-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: their-package\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[fieldmark.methods]\ncentre = their_package:CentreLoss")
    monkeypatch.syspath_prepend(tmp_path)
    assert fieldmark.methods()[-1]["name"] == "centre"
    run = fieldmark.train(photos, tmp_path / "run", method="centre", **tiny["vit"])
    assert run.metrics["method"] == "centre"


def test_a_class_can_be_passed(photos, tiny, tmp_path):
    class Halved(fieldmark.Method):
        def forward(self, batch):
            return {"half": self.ce(self.net(batch.images), batch.labels) / 2}

    run = fieldmark.train(photos, tmp_path, method=Halved, **tiny["cnn"])
    assert run.metrics["method"].endswith("Halved")


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("absent.py:Thing", "No such file"),
        (f"{EXAMPLE}:Thing", "no attribute 'Thing'"),
        (f"{EXAMPLE}:CentreOptions", "must be a subclass"),
        ("absent_package:Thing", "No module named"),
    ],
)
def test_a_method_that_cannot_be_loaded_is_named(method, message):
    with pytest.raises(FieldmarkError, match=message):
        fieldmark.methods(method)


class Bare(fieldmark.Method):
    def forward(self, batch):
        return self.ce(self.net(batch.images), batch.labels)


class OwnHead(fieldmark.Method):
    def __init__(self, net, options, task):
        super().__init__(net, options, task)
        net.head = nn.Sequential(nn.Dropout(), net.head)


class PlainOptions(fieldmark.Method):
    class Options:
        weight = 1


class Clashing(fieldmark.Method):
    Options = make_dataclass("Options", [("momentum", float, 0.999)])


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (Bare, "dict of scalar tensors"),
        (OwnHead, "a model file cannot hold"),
        (PlainOptions, "must be a dataclass"),
        (Clashing, "'momentum' is also a run setting"),
    ],
)
def test_a_mistake_in_a_method_is_named(method, message, photos, tiny, tmp_path):
    with pytest.raises(FieldmarkError, match=message):
        fieldmark.train(photos, tmp_path, method=method, **tiny["cnn"])
