"""`fieldmark.report`."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from fieldmark.errors import FieldmarkError, truncate_list
from fieldmark.models.devices import choose_device
from fieldmark.progress import logger, quiet_logging
from fieldmark.reporting import comparison, html, representations
from fieldmark.reporting.blocks import Chart, Charts, Section, Sheet
from fieldmark.reporting.plot_style import COLOURS, FORMATS, save
from fieldmark.reporting.run_page import describe_run
from fieldmark.reporting.saliency import saliency_section
from fieldmark.reporting.scored_run import SPLIT_WORDS, ScoredRun
from fieldmark.runs.files import user_path
from fieldmark.runs.folder import REPORT
from fieldmark.runs.run import Run

MAX_RUNS = len(COLOURS)

AnyPath = str | PathLike[str]


def report(
    runs: AnyPath | Iterable[AnyPath],
    out: AnyPath | None = None,
    *,
    figures: str | None = None,
    split: str | None = None,
    saved_only: bool = False,
    device: str = "auto",
    quiet: bool = False,
) -> Path:
    """Write the full analysis of one run, or of several side by side, and return the page's path.

    Args:
        runs: One to eight finished runs. The others are set against the first.
        out: An .html file or a folder. The default is the first run's folder.
        figures: "pdf" or "svg", to also save each figure in a folder beside the page.
        split: "test" or "val". The default is "test" if every run has one.
        saved_only: Leave out the analyses that run a model.
        device: Where the models run.
        quiet: Log no progress or notes.

    Example:
        >>> fieldmark.report(["runs/probe", "runs/protoreg"], "paper", figures="pdf")
    """
    if figures not in (None, *FORMATS):
        raise FieldmarkError(f"Figures are saved as {' or '.join(FORMATS)}, not as {figures!r}.")
    choose_device(device)
    saved = _read_runs([runs] if isinstance(runs, str | PathLike) else runs, split)
    page = _page_path(out, saved)
    if page != saved[0].run.folder / REPORT:  # which is the run's own
        html.check_replaceable(page, "report")
    with quiet_logging(quiet):
        if len(saved) == 1:
            template, values = "run.html", describe_run(saved[0])
        else:
            template, values = "several_runs.html", _describe_runs(saved)
        sections = [
            each for each in _sections(saved, None if saved_only else device) if each.blocks
        ]
        html.write_page(page, template, sections=sections, **values)
        if figures:
            charts = [*values.get("curves", ()), values.get("reliability")]
            blocks = [*charts, *(block for section in sections for block in section.blocks)]
            _save_figures(blocks, page.with_name(f"{page.stem}-figures"), figures)
    return page


def _read_runs(paths: Iterable[AnyPath], split: str | None) -> list[ScoredRun]:
    runs = list({run.folder.resolve(): run for run in map(Run.open, paths)}.values())
    if not 1 <= len(runs) <= MAX_RUNS:
        raise FieldmarkError(
            f"A report takes 1 to {MAX_RUNS} runs, not {len(runs)}. "
            "For more, use `fieldmark compare`."
        )
    if split not in (None, *SPLIT_WORDS):
        raise FieldmarkError(f"The split is test or val, not {split!r}.")
    asked = [each for each in SPLIT_WORDS if split in (None, each)]
    shared = next((each for each in asked if all(run.metrics[each] for run in runs)), None)
    if shared is None and (split or len(runs) > 1):
        lacking = "; ".join(
            f"{truncate_list(without)}: no {SPLIT_WORDS[each]} photos"
            for each in asked
            if (without := [run.folder for run in runs if not run.metrics[each]])
        )
        raise FieldmarkError(f"{lacking}. Give runs that were all scored on the same split.")
    names = _distinct_names([run.folder for run in runs])
    return [ScoredRun(run, name, shared) for run, name in zip(runs, names, strict=True)]


def _distinct_names(folders: Sequence[Path]) -> list[str]:
    """As few of the paths' last parts as tell them apart."""
    paths, depth = [folder.resolve().parts for folder in folders], 1
    while len({parts[-depth:] for parts in paths}) < len(paths):
        depth += 1
    return ["/".join(parts[-depth:]) for parts in paths]


def _page_path(out: AnyPath | None, runs: Sequence[ScoredRun]) -> Path:
    if out is None:
        return runs[0].run.folder / (REPORT if len(runs) == 1 else "comparison.html")
    path = user_path(out)
    if path.suffix.lower() in html.SUFFIXES:
        return path
    if path.is_file() or path.suffix.lower().removeprefix(".") in FORMATS:
        raise FieldmarkError(
            f"Cannot write a report to {path}. Give --out an .html file or a folder; "
            "--figures saves PDF or SVG."
        )
    return path / REPORT


def _describe_runs(runs: Sequence[ScoredRun]) -> dict[str, Any]:
    best, second, *_ = sorted(runs, key=lambda run: -run.predictions.top1)
    split, lead = best.split and SPLIT_WORDS[best.split], comparison.lead(best, second, runs)
    return {"runs": runs, "split": split, "best": best, "second": second, "lead": lead}


def _sections(runs: Sequence[ScoredRun], device: str | None) -> Iterator[Section]:
    """With a `device` of None, no model is run."""
    if len(runs) > 1:
        logger.info("Comparing the runs' scores.")
        yield comparison.training_section(runs)
        yield comparison.class_section(runs)
        yield comparison.win_ratio_section(runs)
        yield comparison.negative_transfer_section(runs)
        yield comparison.calibration_section(runs)
    if runs[0].split:
        logger.info("Analysing features.")
        yield representations.tsne_section(runs, device)
        yield representations.retrieval_section(runs, device)
    logger.info("Measuring prototypes.")
    yield representations.geometry_section(runs, device)
    if runs[0].split and device:
        logger.info("Comparing layers.")
        yield representations.cka_section(runs, device)
        logger.info("Mapping the evidence.")
        yield saliency_section(runs, device)
    if len(runs) == 1 and runs[0].split:
        yield comparison.negative_transfer_section(runs)


def _figures(blocks: Iterable[object]) -> Iterator[tuple[str, Figure]]:
    for block in blocks:
        if isinstance(block, Charts):
            yield from _figures(block.charts)
        elif isinstance(block, Chart):
            yield block.name, block.standalone() if block.standalone else block.figure
        elif isinstance(block, Sheet):
            yield block.name, block.figure()


def _save_figures(blocks: Iterable[object], folder: Path, kind: str) -> None:
    counts: Counter[str] = Counter()
    for name, figure in _figures(blocks):
        stem = "-".join(re.findall(r"\w+", name.lower()))[:60]
        counts[stem] += 1
        repeat = f"_{counts[stem]}" if counts[stem] > 1 else ""
        save(figure, folder / f"{stem}{repeat}.{kind}")
    logger.info(f"Saved {counts.total()} figures in {folder}.")
