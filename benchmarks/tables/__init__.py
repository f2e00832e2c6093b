"""Rewrite the tables of the README and the docs from the records in benchmarks/results.

    python -m benchmarks.tables

To add a table, write a function in one of these modules that returns `markdown(rows, record)` and
decorate it with `@table`. Then put these two lines where it belongs in one of PAGES, with
the function's name:

    <!-- table: NAME -->
    <!-- end table -->
"""

import re

# Importing these registers their tables.
from benchmarks.tables import accuracy, labelling, methods, speed, study, using  # noqa: F401
from benchmarks.tables.records import ROOT, TABLES

PAGES = [ROOT / "README.md", ROOT / "docs/results.md", ROOT / "docs/study.md"]
# The body may not hold another marker, or a missing end marker would swallow the prose after it.
BLOCK = re.compile(r"<!-- table: (\w+) -->\n(?:(?!<!-- table: ).)*?<!-- end table -->", re.DOTALL)


def render(page: str) -> str:
    """Return the page's text with every marked table generated afresh."""
    text, count = BLOCK.subn(
        lambda block: f"<!-- table: {block[1]} -->\n\n{TABLES[block[1]]()}\n\n<!-- end table -->",
        page,
    )
    if count != page.count("<!-- table: "):
        raise ValueError("Each <!-- table: NAME --> line needs an <!-- end table --> after it.")
    return text
