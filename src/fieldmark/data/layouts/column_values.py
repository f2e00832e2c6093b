"""Recognises a table's split column and its one-hot columns by the values in them."""

from collections import Counter
from collections.abc import Iterable, Mapping

from fieldmark.data.dataset import Split
from fieldmark.data.layouts.text import NumberedRow
from fieldmark.data.names import split_in_name, words

TRUE = frozenset(("1", "1.0", "true", "yes", "x"))
_FALSE = frozenset(("0", "0.0", "false", "no", ""))
_MAX_VALUES = 20  # a column with more different values holds neither splits nor flags


def count_values(rows: Iterable[NumberedRow], columns: Iterable[int]) -> dict[int, Counter[str]]:
    """How often each value occurs, in those of the columns that hold few different ones."""
    counts: dict[int, Counter[str]] = {column: Counter() for column in columns}
    for _, cells in rows:
        for column, values in list(counts.items()):
            values[cells[column] if column < len(cells) else ""] += 1
            if len(values) > _MAX_VALUES:
                del counts[column]
        if not counts:
            break
    return counts


def count_true(values: Mapping[str, int]) -> int | None:
    """How many of a column's cells say yes; None if some say neither yes nor no."""
    if any(value.lower() not in TRUE | _FALSE for value in values):
        return None
    return sum(count for value, count in values.items() if value.lower() in TRUE)


def splits_of_values(name: str, values: Counter[str]) -> dict[str, Split]:
    """Each value's split, if a column clearly divides training from held-out photos."""
    splits = {value: split for value in values if (split := split_in_name(value))}
    if splits.keys() == values.keys() - {""} and {"train"} < set(splits.values()):
        return splits
    marked, true = split_in_name(name), count_true(values)
    if not (marked and true and true < values.total() and words(name)[0] == "is"):
        return {}
    # In fastai's tables is_valid marks the few validation photos; in others, the many usable ones.
    if "valid" in words(name) and 2 * true >= values.total():
        return {}
    other: Split = "test" if marked == "train" else "train"
    return {value: marked if value.lower() in TRUE else other for value in values}


def may_hold_out(name: str, values: Counter[str]) -> bool:
    """Whether a column's name or values speak of splits, and not all its rows are alike."""
    by_name = split_in_name(name) or {"split", "fold", "kfold"} & set(words(name))
    by_value = any(split_in_name(value) in ("val", "test") for value in values)
    return len(values) > 1 and bool(by_name or by_value)
