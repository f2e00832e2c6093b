"""Cross-validation folds that start with the run's own validation split."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from hashlib import blake2b

from fieldmark.data.dataset import Sample, Splits

_MORE = 4  # the training photos are dealt into this many


def make_folds(splits: Splits, seed: int) -> list[Splits]:
    """No photo is held out twice, a group stays whole, and every fold trains on every class."""
    sizes = Counter(sample.label for sample in splits.train)
    held: list[set[Sample]] = [set() for _ in range(_MORE)]
    counts: list[Counter[str]] = [Counter() for _ in range(_MORE)]
    in_val = {sample.group for sample in splits.val} - {None}
    for unit in shuffled_units(splits.train, seed):
        labels = Counter(sample.label for sample in unit)
        fold = min(range(_MORE), key=lambda k: (sum(counts[k][n] for n in labels), len(held[k])))
        leaves_some = all(counts[fold][name] + n < sizes[name] for name, n in labels.items())
        if leaves_some and unit[0].group not in in_val:
            held[fold].update(unit)
            counts[fold].update(labels)
    others = [
        replace(
            splits,
            train=tuple(sample for sample in splits.train if sample not in photos) + splits.val,
            val=tuple(sample for sample in splits.train if sample in photos),
        )
        for photos in held
        if photos
    ]
    return [splits, *others]


def shuffled_units(samples: Sequence[Sample], seed: int) -> list[list[Sample]]:
    """Groups and single photos, in an order that does not depend on how they were listed."""
    units: dict[tuple[bool, str], list[Sample]] = {}
    for sample in samples:
        key = (False, sample.path) if sample.group is None else (True, sample.group)
        units.setdefault(key, []).append(sample)
    order = sorted(units, key=lambda key: blake2b(ascii((seed, key)).encode()).digest())
    return [units[key] for key in order]


def enough(folds: list[Splits], photos: int) -> list[Splits]:
    """The first folds that hold out this many photos between them, or all."""
    for count in range(1, len(folds)):
        if sum(len(fold.val) for fold in folds[:count]) >= photos:
            return folds[:count]
    return folds
