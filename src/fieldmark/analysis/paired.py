"""Two runs on the same photos."""

import filecmp
import math
import os
from pathlib import Path

from torch import Tensor

from fieldmark.errors import FieldmarkError
from fieldmark.runs.outputs import RunOutputs, ScoredSplit
from fieldmark.runs.run import Run, RunPath

_CHI_SQUARED_95 = 3.841


def paired_outputs(
    a: RunPath, b: RunPath, split: ScoredSplit | None = None
) -> tuple[RunOutputs, RunOutputs]:
    """Return two runs' `read_outputs` on the photos that both scored, in the same order.

    Args:
        a: A finished run.
        b: Another.
        split: "val" or "test". The default is "test" if both runs have one.

    Example:
        >>> probe, tuned = analysis.paired_outputs("runs/probe", "runs/moths")
    """
    runs = Run.open(a), Run.open(b)
    split = split or ("test" if all(run.metrics["test"] for run in runs) else "val")
    first, second = (run.outputs(split) for run in runs)
    by_absolute = {full: row for row, full in enumerate(_absolute_paths(second))}
    by_path = {path: row for row, path in enumerate(second.paths)}
    pairs = []
    for row, full in enumerate(_absolute_paths(first)):
        if full in by_absolute:
            pairs.append((row, by_absolute[full]))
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


def mcnemar_significant(a_hits: Tensor, b_hits: Tensor) -> bool:
    """McNemar's test at 5%, with the continuity correction."""
    only_a, only_b = int((a_hits & ~b_hits).sum()), int((b_hits & ~a_hits).sum())
    return max(abs(only_a - only_b) - 1, 0) > math.sqrt(_CHI_SQUARED_95 * (only_a + only_b))


def _absolute_paths(outputs: RunOutputs) -> list[str]:
    root = outputs.root.resolve()
    return [os.path.normpath(root / path) for path in outputs.paths]


def _is_copy(one: Path, other: Path) -> bool:
    """Whether two photos with one relative path, under different roots, are the same."""
    try:
        return filecmp.cmp(one, other)
    except OSError:  # the data has moved, or is on another machine: the path is all there is
        return True
