"""What the page is told about photos and about the state of the work."""

from collections.abc import Iterable
from dataclasses import asdict
from itertools import islice
from typing import Any

from fieldmark.labelling.api import Labelling, Suggestion

_LISTED = 50  # unreadable or missing photos


def photo_json(item: Suggestion) -> dict[str, Any]:
    """`guess` is the model's, and `answer` a person's, whose label is null for "none of these"."""
    return {
        "id": item.id,
        "path": item.path,
        "guess": item.label,
        "answer": {"label": item.answer} if item.state in ("labelled", "none") else None,
        "box": item.box is not None,
        "group": item.group,
        "count": len(item.photos),
    }


def status_json(labelling: Labelling) -> dict[str, Any]:
    status = labelling.status()
    fields = {name: value for name, value in vars(status).items() if name != "counts"}
    unreadable = (f"{path}: {reason}" for path, reason in status.unreadable.items())
    return fields | {
        "id": labelling.id,
        "out": str(labelling.out),
        "unreadable": _first(unreadable, len(status.unreadable)),
        "missing": _first(status.missing, len(status.missing)),
        "audit": status.audit and asdict(status.audit) | {"sentence": str(status.audit)},
        # As pairs, since a JavaScript object treats keys such as "2" and "__proto__" specially.
        "classes": list(status.counts.items()),
    }


def _first(lines: Iterable[str], count: int) -> dict[str, Any]:
    return {"count": count, "first": list(islice(lines, _LISTED))}
