"""`fieldmark.report`."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from fieldmark import progress
from fieldmark.errors import FieldmarkError, truncate_list
from fieldmark.models.devices import choose_device
from fieldmark.progress import logger
from fieldmark.reporting import insides, pages, side_by_side
from fieldmark.reporting.figures import COLOURS, FORMATS, inline, save
from fieldmark.reporting.findings import wilson_interval
from fieldmark.reporting.run_page import describe_run
from fieldmark.reporting.scored_run import SPLIT_WORDS, ScoredRun
from fieldmark.reporting.sections import Charts, Section, Sheet
from fieldmark.runs.files import user_path
from fieldmark.runs.folder import REPORT
from fieldmark.runs.run import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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
    """Write the full analysis of one run, or of several side by side; return the page's path.

    `out` is an .html file or a folder. With `figures`, "pdf" or "svg", each figure is also saved
    in a folder beside the page. `saved_only` leaves out the analyses that run a model.
    """
    if figures not in (None, *FORMATS):
        raise FieldmarkError(f"Figures are saved as {' or '.join(FORMATS)}, not as {figures!r}.")
    choose_device(device)
    saved = _read_runs([runs] if isinstance(runs, str | PathLike) else runs, split)
    page = _page_path(out, saved)
    if page != saved[0].run.folder / REPORT:  # which is the run's own
        pages.check_replaceable(page, "report")
    drawn: list[tuple[str, Callable[[], Figure]]] = []

    def show(name: str, figure: "Figure") -> Markup:
        drawn.append((name, lambda: figure))
        return inline(figure, name)

    with progress.quiet_logging(quiet):
        is_one = len(saved) == 1
        values = describe_run(saved[0], show) if is_one else _describe_runs(saved)
        sections = [each for each in _sections(saved, saved_only, device) if each.blocks]
        pages.write_page(
            page,
            "one_run.html" if is_one else "several_runs.html",
            sections=sections,
            inline=inline,
            image_uri=pages.image_uri,
            **values,
        )
        if figures:
            folder = page.with_name(f"{page.stem}-figures")
            _save_figures([*drawn, *_figures_of(sections)], folder, figures)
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
    if path.suffix.lower() in (".html", ".htm"):
        return path
    if path.is_file() or path.suffix.lower().removeprefix(".") in FORMATS:
        raise FieldmarkError(
            f"Cannot write a report to {path}. Give --out an .html file or a folder; "
            "--figures saves PDF or SVG."
        )
    return path / REPORT


def _describe_runs(runs: Sequence[ScoredRun]) -> dict[str, Any]:
    best, second, *_ = sorted(runs, key=lambda run: -run.predictions.right.double().mean().item())
    return {
        "runs": runs,
        "split": best.split and SPLIT_WORDS[best.split],
        "best": best,
        "second": second,
        "lead": side_by_side.lead(best, second, runs),
        "intervals": [
            wilson_interval(int(run.predictions.right.sum()), len(run.predictions.right))
            for run in runs
        ],
    }


def _sections(runs: Sequence[ScoredRun], saved_only: bool, device: str) -> Iterator[Section]:
    if len(runs) > 1:
        logger.info("Comparing the runs' scores.")
        yield side_by_side.training(runs)
        yield side_by_side.classes(runs)
        yield side_by_side.wins(runs)
        yield side_by_side.harm(runs)
        yield side_by_side.confidence(runs)
    yield from insides.sections(runs, None if saved_only else device)
    if len(runs) == 1 and runs[0].split:
        yield side_by_side.harm(runs)


def _figures_of(sections: Iterable[Section]) -> Iterator[tuple[str, Callable[[], "Figure"]]]:
    for block in (block for section in sections for block in section.blocks):
        if isinstance(block, Sheet):
            yield block.name, block.figure
        elif isinstance(block, Charts):
            for chart in block.charts:
                yield chart.name, chart.standalone or partial(lambda each: each.figure, chart)


def _save_figures(
    drawn: Sequence[tuple[str, Callable[[], "Figure"]]], folder: Path, kind: str
) -> None:
    stems: list[str] = []
    for name, draw in drawn:
        stem = "-".join(re.findall(r"\w+", name.lower()))[:60]
        stems.append(stem)
        repeat = f"_{stems.count(stem)}" * (stems.count(stem) > 1)
        save(draw(), folder / f"{stem}{repeat}.{kind}")
    logger.info(f"Saved {len(drawn)} figures in {folder}.")
