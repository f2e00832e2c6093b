"""What a comparison's table means, in words."""

from collections.abc import Mapping, Sequence
from typing import Any

from fieldmark.data.names import pluralise
from fieldmark.errors import truncate_list
from fieldmark.experiments.cells import Result
from fieldmark.experiments.statistics import ALPHA
from fieldmark.experiments.summary import METRICS, Row


def headline(comparison: Mapping[str, Any]) -> str:
    rows, baseline = comparison["rows"], comparison["baseline"]
    has_amounts = len({row["amount"] for row in rows}) > 1
    openings = {
        "better": f"Better than {baseline}",
        "worse": f"Worse than {baseline}",
        "within noise": f"Within noise of {baseline}, so this study cannot tell them apart",
        "not tested": "Not tested",
        "failed": "Failed",
    }
    sentences = []
    for verdict, opening in openings.items():
        amounts: dict[str, list[str]] = {}
        for row in rows:
            if row["verdict"] == verdict:
                amounts.setdefault(row["arm"], []).append(row["amount"])
        names = [arm + f" ({', '.join(at)})" * has_amounts for arm, at in amounts.items()]
        sentences += [f"{opening}: {', '.join(names)}."] * bool(names)
    return " ".join(sentences) or "With one method there is nothing to test."


def notes_on(
    results: Sequence[Result], rows: Sequence[Row], baseline: str, metric: str, trials: int
) -> list[str]:
    notes = []
    if scored := [result for result in results if result.test]:
        notes.append(
            f"Scores are {METRICS[metric]} in percent on "
            f"{pluralise(scored[0].counts['test'], 'test photo')}: the mean, ± its 95% interval "
            "over seeds."
        )
    if tests := sum(row.p is not None for row in rows):
        notes.append(
            f"A difference from {baseline} is paired by seed and by photo, and its 95% interval "
            f"counts the noise of both. p is corrected by Holm's method for "
            f"{pluralise(tests, 'test')}; at {ALPHA} or more, the difference is within noise."
        )
    if any(row.verdict == "not tested" for row in rows):
        notes.append(
            f"A test needs two or more seeds that both the method and {baseline} finished."
        )
    if trials:
        notes.append(
            f"Each method had up to {pluralise(trials, 'trial')} at each amount of data, on the "
            "validation photos of the first seed. Time leaves that tuning out."
        )
        if fewer := sorted({row.arm for row in rows if row.seeds and row.trials < trials}):
            notes.append(f"Fewer settings than that were open to search in {truncate_list(fewer)}.")
    else:
        notes.append("No method was tuned. To give each the same search, add --trials.")
    if any(result.method == "auto" for result in results):
        notes.append("auto plans by the clock, so its scores can differ when it is run again.")
    failures: dict[tuple[str, str, str], list[int]] = {}
    for result in results:
        if result.error:
            failures.setdefault((result.arm, result.amount, result.error), []).append(result.seed)
    for (arm, amount, error), seeds in failures.items():
        notes.append(
            f"Left out: {arm} ({amount}), seed{'s' * (len(seeds) > 1)} {truncate_list(seeds)}. "
            f"{error}"
        )
    return notes
