import re
from pathlib import Path

import pytest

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
