"""`fieldmark.check`: what was read, and what is wrong with it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from os import PathLike
from pathlib import Path
from typing import Any

from fieldmark import progress
from fieldmark.checking import findings
from fieldmark.checking.findings import KINDS, Finding
from fieldmark.data.dataset import Dataset, Sample
from fieldmark.data.duplicates import find_copies, grouped
from fieldmark.data.layouts import read_dataset
from fieldmark.data.layouts.table import FaultyRows
from fieldmark.data.likeness import survey
from fieldmark.data.names import pluralise
from fieldmark.data.splits import class_names
from fieldmark.errors import FieldmarkError
from fieldmark.progress import logger
from fieldmark.runs.files import user_path

DEFAULT_BACKBONE = "dinov2-small"


def check(
    data: str | PathLike[str],
    *,
    doubts: bool = True,
    page: str | PathLike[str] | None = None,
    backbone: str | None = None,
    architecture: str | None = None,
    size: int | None = None,
    device: str = "auto",
    image_column: str | None = None,
    label_column: str | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """DATA's layout, root, classes, counts, notes and findings. It changes nothing in DATA.

    `doubts=False` skips the one slow part, which passes every photo through `backbone` to find
    doubtful labels. `page` is an HTML file to write, with the findings as pictures.
    """
    with progress.quiet_logging(quiet):
        page_path = None if page is None else _page_path(user_path(page), user_path(data))
        dataset, found = _read(user_path(data), image_column, label_column)
        classes = class_names(dataset, dataset.samples)
        logger.info(f"Checking {pluralise(len(dataset.samples), 'photo')} ({dataset.layout}).")

        seen = survey(dataset.root, [sample.path for sample in dataset.samples])
        readable = [sample for sample in dataset.samples if sample.path in seen.prints]
        copies, notes = find_copies(seen, readable)
        found += findings.of_files(dataset, seen)
        found += findings.of_classes(classes, readable)
        found += (finding for each in copies for finding in findings.of_copies(each))
        found += findings.of_groups(dataset.samples)

        doubted = None
        if len({sample.label for sample in readable}) < 2:
            notes.append("Training needs readable photos of at least two classes.")
        elif doubts:
            samples = grouped(readable, copies)  # or a copy would vouch for its twin
            doubted = _doubted(dataset.root, samples, backbone, architecture, size, device, notes)
        found += doubted or ()
        found.sort(key=lambda finding: list(KINDS).index(finding.kind))

        sizes = Counter(sample.split for sample in dataset.samples)
        result = {
            "layout": dataset.layout,
            "root": str(dataset.root),
            "classes": list(classes),
            "counts": {split: sizes[split] for split in ("train", "val", "test")},
            "notes": [*dataset.notes, *notes],
            "labels_checked": doubted is not None,
            "findings": [
                {"kind": kind, "paths": [str(dataset.root / p) for p in paths], "message": message}
                for kind, paths, message in found
            ],
        }
        if page_path is not None:
            from fieldmark.checking.page import write_check_page

            write_check_page(page_path, result, found, dataset)
            logger.info(f"Wrote {page_path}")
        return result


def _page_path(page: Path, data: Path) -> Path:
    if page.suffix.lower() not in (".html", ".htm"):
        raise FieldmarkError(f"The page {page} needs a name that ends in .html.")
    if data.is_dir() and page.resolve().is_relative_to(data.resolve()):
        raise FieldmarkError(
            f"The page {page} lies inside the data folder {data}, which fieldmark never writes "
            "to. Give --page a place outside it."
        )
    return page


def _read(
    data: Path, image_column: str | None, label_column: str | None
) -> tuple[Dataset, list[Finding]]:
    try:
        return read_dataset(data, image_column=image_column, label_column=label_column), []
    except FaultyRows as error:
        samples = tuple(sorted(error.dataset.samples, key=attrgetter("path")))
        return replace(error.dataset, samples=samples), list(findings.of_rows(error))


def _doubted(
    root: Path,
    samples: Sequence[Sample],
    name: str | None,
    architecture: str | None,
    size: int | None,
    device: str,
    notes: list[str],
) -> list[Finding] | None:
    """None, with a note, where the default weights cannot be had: the rest is still of use."""
    from fieldmark.checking.doubts import doubts, encode  # torch takes seconds to import
    from fieldmark.models.devices import choose_device
    from fieldmark.models.loading import load_backbone

    place = choose_device(device)
    try:
        backbone = load_backbone(name or DEFAULT_BACKBONE, architecture=architecture, size=size)
    except FieldmarkError as error:
        if name or architecture or size is not None:
            raise
        notes.append(f"The labels were not checked. {error}")
        return None
    logger.info("Looking for doubtful labels; --no-doubts skips this slow part.")
    return doubts(samples, encode(backbone, root, [sample.path for sample in samples], place))
