"""Stratified cross-validation folds that keep groups whole.

Not scikit-learn's StratifiedGroupKFold: these must not depend on how the photos were listed, and
every fold must leave a photo of each class to train on.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from hashlib import blake2b

from fieldmark.data.dataset import Sample, Splits

FOLDS = 5


def stratified_group_folds(
    samples: Sequence[Sample], count: int, seed: int, train_only: Collection[str | None] = ()
) -> list[set[Sample]]:
    """The photos that each fold holds out. The groups in `train_only` are never held out."""
    sizes = Counter(sample.label for sample in samples)
    held: list[set[Sample]] = [set() for _ in range(count)]
    counts: list[Counter[str]] = [Counter() for _ in range(count)]
    for group in shuffled_groups(samples, seed):
        labels = Counter(sample.label for sample in group)
        fold = min(range(count), key=lambda k: (sum(counts[k][n] for n in labels), len(held[k])))
        leaves_some = all(counts[fold][name] + n < sizes[name] for name, n in labels.items())
        if leaves_some and group[0].group not in train_only:
            held[fold].update(group)
            counts[fold].update(labels)
    return [photos for photos in held if photos]


def cross_validation_splits(splits: Splits, seed: int) -> list[Splits]:
    """The run's own split, then folds of its training photos. No photo is held out twice."""
    in_val = {sample.group for sample in splits.val} - {None}
    folds = stratified_group_folds(splits.train, FOLDS - 1, seed, in_val)
    return [splits, *(hold_out(splits, held) for held in folds)]


def hold_out(splits: Splits, held: Collection[Sample]) -> Splits:
    """Validate on these training photos, and train on all the others."""
    return replace(
        splits,
        train=tuple(sample for sample in splits.train if sample not in held) + splits.val,
        val=tuple(sample for sample in splits.train if sample in held),
    )


def first_folds(folds: Sequence[Splits], photos: int) -> Sequence[Splits]:
    """The first folds that hold out this many photos between them, or all."""
    for count in range(1, len(folds)):
        if sum(len(fold.val) for fold in folds[:count]) >= photos:
            return folds[:count]
    return folds


def shuffled_groups(samples: Sequence[Sample], seed: int) -> list[list[Sample]]:
    """The groups in seeded order. A photo without a group is one of its own."""
    groups: dict[tuple[bool, str], list[Sample]] = {}
    for sample in samples:
        key = (False, sample.path) if sample.group is None else (True, sample.group)
        groups.setdefault(key, []).append(sample)
    order = sorted(groups, key=lambda key: blake2b(ascii((seed, key)).encode()).digest())
    return [groups[key] for key in order]
