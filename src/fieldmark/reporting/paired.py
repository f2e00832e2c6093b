"""Two runs on the same photos."""

import filecmp
import os
from pathlib import Path

from fieldmark.errors import FieldmarkError
from fieldmark.runs.outputs import RunOutputs, ScoredSplit
from fieldmark.runs.run import Run, RunPath


def read_outputs(run: RunPath, split: ScoredSplit | None = None) -> RunOutputs:
    return Run.open(run).outputs(split)


def paired_outputs(
    a: RunPath, b: RunPath, split: ScoredSplit | None = None
) -> tuple[RunOutputs, RunOutputs]:
    """Two runs' outputs on the photos that both scored, in the same order."""
    runs = Run.open(a), Run.open(b)
    split = split or ("test" if all(run.metrics["test"] for run in runs) else "val")
    first, second = (run.outputs(split) for run in runs)
    by_place = {place: row for row, place in enumerate(_places(second))}
    by_path = {path: row for row, path in enumerate(second.paths)}
    pairs = []
    for row, place in enumerate(_places(first)):
        if place in by_place:
            pairs.append((row, by_place[place]))
        elif (other := by_path.get(first.paths[row])) is not None and _is_copy(
            first.photo(row), second.photo(other)
        ):
            pairs.append((row, other))
    if not pairs:
        raise FieldmarkError(
            f"{first.folder} and {second.folder} have no {split} photo in common. Compare runs "
            "on the same data."
        )
    return first.take([row for row, _ in pairs]), second.take([row for _, row in pairs])


def _places(outputs: RunOutputs) -> list[str]:
    root = outputs.root.resolve()
    return [os.path.normpath(root / path) for path in outputs.paths]


def _is_copy(one: Path, other: Path) -> bool:
    """Of two photos with one relative path under different roots."""
    try:
        return filecmp.cmp(one, other)
    except OSError:  # the data has moved, or is on another machine: the path is all there is
        return True
