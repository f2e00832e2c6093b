"""The wheel and the git URL install outside the checkout and run the main job."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fieldmark

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]
# The dependencies, several gigabytes, come from this environment.
ALONE = ["--no-deps", "--no-build-isolation", "--no-index"]


def wheel(folder):
    subprocess.run([*PIP, "wheel", *ALONE, "--wheel-dir", folder, ROOT], check=True)
    return next(folder.glob("fieldmark-*.whl"))


def git_url(folder):
    if not ((ROOT / ".git").exists() and shutil.which("git")):
        pytest.skip("not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_it_installs_and_trains(source, photos, tiny, tmp_path):
    site = tmp_path / "site"
    subprocess.run([*PIP, "install", *ALONE, "--target", site, source(tmp_path)], check=True)
    there = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = [sys.executable, "-c", "import fieldmark; print(fieldmark.__file__)"]
    assert subprocess.check_output(where, text=True, **there).startswith(str(site))
    assert (site / "fieldmark" / "py.typed").exists()
    if source is wheel:  # a git URL gives the last commit's files
        pages = [
            path for path in (ROOT / "src/fieldmark/web").rglob("*.*") if path.suffix != ".pyc"
        ]
        assert [
            path for path in pages if not (site / path.relative_to(ROOT / "src")).exists()
        ] == []

    flags = [f"--set={key}={value}" for key, value in tiny["cnn"].items()]
    command = [site / "bin" / "fieldmark", "train", photos, "--out", "run", *flags]
    subprocess.run(command, check=True, **there)
    assert fieldmark.evaluate(tmp_path / "run", photos)["top1"] > 0.6
