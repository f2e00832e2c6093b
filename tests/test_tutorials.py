"""The tutorials and the README, run as written, with a tiny backbone in place of the real ones."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from typer.testing import CliRunner

import fieldmark
from fieldmark.cli.main import app
from tests.photo_sets import write_set

ROOT = Path(__file__).parents[1]


def label_by_folder(photos, out, *, host, port, open_browser, **options):
    """In place of a person at the page."""
    with fieldmark.Labelling(photos, out, **options) as labelling:
        labelling.wait()
        labelling.assign({each: Path(each.path).parent.name for each in labelling.suggest(100)})
        return labelling.status()


def update(page, tiny, monkeypatch, python=True):
    """Run each block in the working folder; return the commands that fieldmark ran."""
    small = {key: tiny["cnn"][key] for key in ("backbone", "architecture", "size")}
    sets = [f"--set={key}={value}" for key, value in (small | {"epochs": 1}).items()]
    extra = dict.fromkeys(("train", "demo", "compare"), sets)
    extra["check"] = [f"--{key}={value}" for key, value in small.items()]
    train, ran, names = fieldmark.train, [], {}
    monkeypatch.setattr(fieldmark, "train", lambda *a, **given: train(*a, **small | given), False)
    monkeypatch.setattr(fieldmark, "serve", lambda model, **_: fieldmark.load(model), False)
    monkeypatch.setattr(fieldmark, "label", label_by_folder, False)
    for name, kind, code in re.findall(
        r"(?s)(?:`(\S+)`:\n\n)?```(\w+)\n(.*?)```", page.read_text()
    ):
        if name:
            Path(name).write_text(code)
        elif kind == "python" and python:
            exec(code, names)
        elif kind != "python":
            for line in code.replace("\\\n", " ").splitlines():
                program, *words = shlex.split(line, comments=True)
                if program == "fieldmark":
                    given = [*words, *extra.get(words[0], ())]
                    if words[0] == "label" and "--model" not in words:
                        given += extra["check"]
                    result = CliRunner().invoke(app, given, catch_exceptions=False)
                    assert result.exit_code == 0, (line, result.output)
                    ran.append(words[0])
                elif program in ("mkdir", "cp"):
                    subprocess.run([program, *words], check=True)
    return ran


@pytest.mark.parametrize(
    ("page", "files"),
    [
        ("practitioner", "check.html run/report.html predictions.csv sorted why.html birds.onnx"),
        ("researcher", "figures/report.html study/table.tex study/plot.pdf"),
    ],
)
def test_a_tutorial_runs_as_written(page, files, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    update(ROOT / f"docs/tutorials/{page}.md", tiny, monkeypatch)
    assert [name for name in files.split() if not Path(name).exists()] == []


def test_the_readme_runs_as_written(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photos = write_set(Path("photos"))
    Path("new.jpg").write_bytes((photos / "test/red/0.png").read_bytes())
    shutil.copytree(photos / "test", "archive")
    assert {"label", "train", "predict"} <= set(update(ROOT / "README.md", tiny, monkeypatch))


def test_the_page_on_predicting_runs_as_written(trained, photos, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("runs/moths", "runs/deer"):
        shutil.copytree(trained, name)
    for name in ("more-photos", "archive", "traps"):
        shutil.copytree(photos / "test", name)
    rows = "".join(f"{path},{path.parent.name}\n" for path in Path("archive").glob("*/*"))
    Path("checked.csv").write_text(f"image,label\n{rows}")
    Path("specimens.csv").write_text(f"image,group\n{rows}")
    shutil.copy(photos / "test/red/0.png", "new.jpg")
    assert set(update(ROOT / "docs/predicting.md", tiny, monkeypatch)) == {"predict"}


def test_the_commands_on_shipping_run_as_written(trained, photos, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The tiny CNN's random weights amplify rounding.
    monkeypatch.setattr("fieldmark.inference.exporting.int8.MIN_COSINE", 0.9)
    shutil.copytree(trained, "runs/moths")
    shutil.copytree(photos / "test/red", "new-moths/scarlet")
    shutil.copytree(photos / "test", "archive/2024")
    ran = update(ROOT / "docs/shipping.md", tiny, monkeypatch, python=False)
    assert ran == ["add", "export", "export", "export"]
    assert "scarlet" in fieldmark.load("moths-2.safetensors").classes


def test_the_reference_names_the_whole_public_api():
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in fieldmark.__all__ if not re.search(rf"`{name}[`(]", text)] == []
