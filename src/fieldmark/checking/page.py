"""The findings as a page of pictures."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fieldmark.checking.findings import KINDS, Finding
from fieldmark.data.dataset import Dataset
from fieldmark.reporting.html import thumbnails, write_page

MAX_FINDINGS = 60  # of a kind
MAX_PHOTOS = 4  # of a finding
_WITHOUT_PICTURES = ("bad-row", "missing-file", "unreadable")


def write_check_page(
    path: Path, result: Mapping[str, Any], found: Sequence[Finding], dataset: Dataset
) -> None:
    samples = {sample.path: sample for sample in dataset.samples}
    sections: list[dict[str, Any]] = []
    pictured = []
    for kind, title in KINDS.items():
        of_kind = [finding for finding in found if finding.kind == kind]
        shown = []
        for finding in of_kind[:MAX_FINDINGS]:
            paths = () if kind in _WITHOUT_PICTURES else finding.paths[:MAX_PHOTOS]
            photos = [samples[each] for each in paths if each in samples]
            pictured += [photo.path for photo in photos]
            shown.append({"message": finding.message, "photos": photos})
        if shown:
            sections.append({"kind": kind, "title": title, "count": len(of_kind), "shown": shown})
    uris = thumbnails(dataset.root / each for each in pictured)
    pictures = {each: uris[dataset.root / each] for each in pictured}
    write_page(
        path, "check.html", name=dataset.root.name, sections=sections, pictures=pictures, **result
    )
