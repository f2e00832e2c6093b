import inspect
import re
import textwrap
from pathlib import Path

import pytest

import fieldmark
from docs import make_api
from fieldmark import analysis
from fieldmark.heads.selection import HEADS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_page_and_heading(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / path if path else page).read_text(errors="replace")
        headings = [re.sub(r"[^\w -]", "", each) for each in re.findall(r"(?m)^#+ (.*)", text)]
        assert not anchor or anchor in [each.lower().replace(" ", "-") for each in headings]


@pytest.mark.parametrize(("page", "leaf"), [("protoreg", "features"), ("concept-tuning", None)])
def test_the_parts_run_as_shown(page, leaf):
    (code,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / f"docs/methods/{page}.md").read_text())
    names = {}
    exec(code, names)
    assert names[leaf].grad.any() if leaf else names["loss"] > 0


def test_the_api_reference_is_up_to_date():
    assert (ROOT / "docs/api.md").read_text() == make_api.render(), "Run python docs/make_api.py"


PUBLIC = {name: module for module in (fieldmark, analysis) for name in module.__all__}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_documents_its_arguments_its_result_and_an_example(name):
    value = getattr(PUBLIC[name], name)
    assert "Example:" in value.__doc__
    if inspect.isfunction(value):
        signature = inspect.signature(value)
        for argument in signature.parameters:
            assert re.search(rf"\b{argument}[:,]|`{argument}`", value.__doc__), argument
        assert "return" in value.__doc__.lower() or signature.return_annotation is None


def test_the_head_of_the_guide_trains(photos, tiny, tmp_path, monkeypatch):
    code = re.search(r"(?s)```python\n(.*?)   ```", (ROOT / "docs/extending.md").read_text())[1]
    names = {}
    exec(textwrap.dedent(code), names)
    monkeypatch.setitem(HEADS, "lda", names["CosineMeans"])
    run = fieldmark.train(photos, tmp_path, method="probe", probe_solver="lda", **tiny["cnn"])
    assert run.metrics["test"]["top1"] == 1
