"""Write docs/api.md from the public docstrings: python docs/make_api.py"""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fieldmark
from fieldmark import analysis

PAGE = Path(__file__).with_name("api.md")
OPENING = """# API reference

`import fieldmark` offers the names below; every other module may change. Each command calls the
function of its name, but `predict` calls `predict_archive`. Paths may be text or path objects,
and a `Run` serves as its folder. Input that you can fix raises `FieldmarkError`. This page is
generated from the docstrings, and `help(NAME)` adds the types.
"""
SECTIONS = {
    "Labelling": "label Labelling Suggestion LabellingStatus AuditResult AuditPlan "
    "LabellingSummary",
    "Training": "train demo check methods cache Run Callback FieldmarkError",
    "Using a model": "load predict embed evaluate add export serve Model Prediction Failure",
    "Archives and boxes": "predict_archive ArchiveSummary PhotoRef Box",
    "Reports and studies": "explain report compare tune reproduce",
    "For a method of your own": "Method Batch Task Net option",
    "Parts that need only torch": "protoreg_loss PrototypeBank PatchMatcher ClassQueue",
}
NOT_CALLED = {"Callback", "FieldmarkError", "Model", "Prediction", "Failure", "ArchiveSummary"}
NOT_CALLED |= {"Suggestion", "LabellingStatus", "AuditResult", "AuditPlan", "LabellingSummary"}


def signature(name: str, value: Any) -> str:
    """Without the types and `self`."""
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(value).parameters.values()
        if each.name not in ("self", "cls")
    ]
    text = f"{name}{inspect.Signature(parameters)}"
    return re.sub(r"<dataclasses\._MISSING_TYPE[^>]*>", "...", text)


def markdown(docstring: str) -> Iterator[str]:
    """The paragraphs of a docstring in Google's style."""
    for part in re.split(r"\n\n(?=\S)", docstring):
        title, _, body = part.partition(":\n")
        body = textwrap.dedent(body)
        if title == "Example":
            yield f"```pycon\n{body}\n```"
        elif title in ("Args", "Attributes", "Raises"):
            entries = re.sub(r"\n +", " ", body)
            heading = "Arguments" if title == "Args" else title
            yield f"{heading}:\n\n" + re.sub(r"(?m)^([^:\n]+):", r"- `\1`:", entries)
        elif title in ("Returns", "Yields"):
            yield f"{title}: {body}"
        else:
            yield part


def describe(name: str, value: Any) -> Iterator[str]:
    yield f"### `{name}`"
    if name not in NOT_CALLED:
        yield (
            "```text\n"
            + textwrap.fill(signature(name, value), 100, subsequent_indent="    ")
            + "\n```"
        )
    yield from markdown(inspect.getdoc(value) or "")
    for key, member in vars(value).items() if inspect.isclass(value) else ():
        is_member = isinstance(member, property | classmethod) or inspect.isfunction(member)
        if is_member and not key.startswith("_") and member.__doc__:
            call = key if isinstance(member, property) else signature(key, getattr(value, key))
            yield f"#### `{name}.{call}`"
            yield from markdown(inspect.cleandoc(member.__doc__))


def render() -> str:
    listed = " ".join(SECTIONS.values()).split()
    if sorted(listed) != sorted(fieldmark.__all__):
        raise SystemExit("SECTIONS must list each name of fieldmark.__all__ once.")
    parts = [OPENING.rstrip()]
    for title, names in SECTIONS.items():
        parts.append(f"## {title}")
        for name in names.split():
            parts += describe(name, getattr(fieldmark, name))
    parts += ["## Analyses", "`from fieldmark import analysis` offers these."]
    for name in analysis.__all__:
        parts += describe(f"analysis.{name}", getattr(analysis, name))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
