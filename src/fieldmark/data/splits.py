"""Seeded, stratified splits, and the ways to train on fewer photos."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from fractions import Fraction
from hashlib import blake2b
from operator import attrgetter, itemgetter

from fieldmark.data.dataset import CHOSEN, RANDOM, SPLITS, Dataset, Sample, Splits
from fieldmark.data.folds import shuffled_groups
from fieldmark.data.names import natural_key, pluralise
from fieldmark.errors import FieldmarkError, truncate_list

MAX_CLASSES = 20_000


def make_splits(
    dataset: Dataset,
    *,
    seed: int,
    shots: int | None = None,
    rate: float | None = None,
    val_fraction: float = 0.2,
    named: Collection[str] = (),
) -> Splits:
    """Choose the photos to train and validate on. Test photos take no part in the choice.

    `shots` keeps that many photos a class, validation included. `rate` keeps that share of each
    class's training photos, after validation is set aside. The `named` classes need no photos.
    """
    _check_settings(shots, rate, val_fraction)
    train, val, test = (
        [sample for sample in dataset.samples if sample.split == split] for split in SPLITS
    )
    classes = _classes(dataset, train, val)
    every_class = class_names(dataset, (Sample("", name) for name in (*classes, *named)))
    notes = _straddling_notes(dataset.samples) + _unknown_class_notes(test, every_class)
    has_own_val = bool(val)

    if shots is not None:
        sizes = _sizes([*train, *val])
        if short := [name for name in classes if sizes[name] < shots]:
            notes.append(f"Fewer than {shots} photos in {_listed(short)}.")
        train, val = _keep_shots(train, val, shots, val_fraction, seed)
    train, drawn = _hold_out_random(train, seed) if val_fraction > 0 else (train, [])
    if drawn:  # the others make up what these lack of the share
        val_fraction -= (1 - val_fraction) * len(drawn) / len(train)
    if not has_own_val and val_fraction > 0:
        train, val, divided = _hold_out_copies(train, dataset.before_grouping, val_fraction, seed)
        notes += divided
        validated = _sizes([*val, *drawn])
        if unvalidated := [name for name in classes if name not in validated]:
            notes.append(
                f"No validation photos for {_listed(unvalidated)}: "
                "a class's only photo, or only group, is kept for training."
            )
    val += drawn
    if count := sum(sample.sampling == CHOSEN for sample in val):
        notes.append(
            f"{count:,} of the {pluralise(len(val), 'validation photo')} were chosen for labelling "
            "and not drawn at random, so the validation score is not the archive's accuracy."
        )
    if rate is not None:
        quotas = {name: max(1, _share(rate, size)) for name, size in _sizes(train).items()}
        train = _draw(train, quotas, seed)

    return Splits(every_class, _sorted(train), _sorted(val), _sorted(test), tuple(notes))


def priority_order(splits: Splits, seed: int) -> list[Sample]:
    """The training and validation photos, so that any first part is the best to learn from.

    The classes take turns, beginning with a training photo each. Validation keeps its share.
    """
    key = _random_key(seed, "priority")
    pace = len(splits.train) / max(1, len(splits.val))
    turns: dict[Sample, tuple[float, bytes]] = {}
    is_mixed = any(sample.sampling != RANDOM for sample in splits.train)
    for samples, first, step in ((splits.train, 0.0, 1.0), (splits.val, pace / 4, pace)):
        taken: Counter[str | None] = Counter()
        for random, sample in sorted(((key(s.key), s) for s in samples), key=itemgetter(0)):
            # Random photos come regardless of class, so that any first part of them is random too.
            is_drawn = is_mixed and samples is splits.val and sample.sampling == RANDOM
            name, stride = (None, step / len(splits.classes)) if is_drawn else (sample.label, step)
            turns[sample] = first + stride * taken[name], random
            taken[name] += 1
    return sorted(turns, key=turns.__getitem__)


def keep_first(splits: Splits, photos: int, seed: int) -> Splits:
    """With only the first of `priority_order`, but at least a photo of each class."""
    kept = set(priority_order(splits, seed)[: max(photos, len(_sizes(splits.train)))])
    train, val = (tuple(s for s in part if s in kept) for part in (splits.train, splits.val))
    return replace(splits, train=train, val=val)


def _check_settings(shots: int | None, rate: float | None, val_fraction: float) -> None:
    if shots is not None and rate is not None:
        raise FieldmarkError("--shots and --rate both choose how many photos to keep. Give one.")
    if shots is not None and shots < 1:
        raise FieldmarkError(f"--shots must be 1 or more, not {shots}.")
    if rate is not None and not 0 < rate <= 1:
        raise FieldmarkError(f"--rate must be above 0 and at most 1 (0.15 for 15%), not {rate}.")
    if not 0 <= val_fraction < 1:
        raise FieldmarkError(f"val_fraction must be at least 0 and below 1, not {val_fraction}.")


def class_names(dataset: Dataset, samples: Iterable[Sample]) -> tuple[str, ...]:
    """The labels of these samples, in the order of a model's outputs."""
    names = _sizes(samples)
    if len(names) > MAX_CLASSES:
        raise FieldmarkError(
            f"{dataset.root} has {len(names):,} classes, and the limit is {MAX_CLASSES:,}. Check "
            "that the labels name classes rather than single photos, or keep fewer classes."
        )
    return tuple(sorted(names, key=natural_key))


def _classes(dataset: Dataset, train: list[Sample], val: list[Sample]) -> tuple[str, ...]:
    classes = class_names(dataset, train)
    if not classes:
        raise FieldmarkError(
            f"{dataset.root} has no training photos. Add a train folder, or rows with split train."
        )
    if len(classes) == 1:
        raise FieldmarkError(
            f"{dataset.root} has training photos of one class only, '{classes[0]}', and training "
            "needs at least two classes. Add a class, or give the folder that holds the class "
            f"folders. {' '.join(dataset.notes)}".strip()
        )
    if unseen := sorted(set(_sizes(val)) - set(classes), key=natural_key):
        raise FieldmarkError(
            f"{dataset.root} has validation photos but no training photos of {_listed(unseen)}."
            " Spell the names alike in both splits, add training photos, or remove the class."
        )
    return classes


def _keep_shots(
    train: list[Sample], val: list[Sample], shots: int, val_fraction: float, seed: int
) -> tuple[list[Sample], list[Sample]]:
    """No photo changes sides: the data's own validation split, if any, supplies its share."""
    val_sizes = _sizes(val)
    from_train, from_val = {}, {}
    for name, size in _sizes(train).items():
        total = min(shots, size + val_sizes[name])
        from_train[name] = min(size, total - min(_val_size(total, val_fraction), val_sizes[name]))
        from_val[name] = total - from_train[name] if val_fraction > 0 else 0
    return _draw(train, from_train, seed), _draw(val, from_val, seed)


def _draw(samples: list[Sample], quotas: dict[str, int], seed: int) -> list[Sample]:
    """The first of each class in one seeded order, so a larger quota extends a smaller one."""
    key = _random_key(seed, "draw")
    left = dict(quotas)
    drawn = []
    for sample in sorted(samples, key=lambda sample: key(sample.key)):
        if left[sample.label] > 0:
            left[sample.label] -= 1
            drawn.append(sample)
    return drawn


def _hold_out_random(samples: list[Sample], seed: int) -> tuple[list[Sample], list[Sample]]:
    """Set aside the photos that were drawn at random, if there are others, with their groups.

    Half of all photos and one of each class stay for training.
    """
    if len({sample.sampling == RANDOM for sample in samples}) < 2:
        return samples, []
    left, held = _sizes(samples), set[Sample]()
    for group in shuffled_groups(samples, seed):
        sizes = _sizes(group)
        has_room = 2 * (len(held) + len(group)) <= len(samples)
        leaves_some = all(left[name] > count for name, count in sizes.items())
        if has_room and leaves_some and any(sample.sampling == RANDOM for sample in group):
            held.update(group)
            left.subtract(sizes)
    return [s for s in samples if s not in held], [s for s in samples if s in held]


def _hold_out_copies(
    samples: list[Sample], before_grouping: Sequence[Sample], fraction: float, seed: int
) -> tuple[list[Sample], list[Sample], list[str]]:
    """Copies stay together, unless that costs half of the classes all their validation photos.

    A class of synthetic pictures may consist of copies alone, and still needs validation photos.
    """
    train, val = _hold_out(samples, fraction, seed)
    unvalidated = _sizes(samples).keys() - _sizes(val).keys()
    if not unvalidated or not before_grouping:
        return train, val, []
    before = {sample.key: sample for sample in before_grouping}
    possible = _sizes(_hold_out([before.get(s.key, s) for s in samples], fraction, seed)[1])
    lost = unvalidated & possible.keys()
    if not lost or 2 * len(lost) < len(possible):
        return train, val, []
    undone = {sample.group for sample in samples if sample.label in lost}
    freed = [before.get(s.key, s) if s.group in undone else s for s in samples]
    note = (
        f"The photos of {_listed(sorted(lost, key=natural_key))} are copies of one another. They "
        "are on both sides of the split, so validation scores may be too high. Add different "
        "photos."
    )
    return *_hold_out(freed, fraction, seed), [note]


def _hold_out(
    samples: list[Sample], fraction: float, seed: int
) -> tuple[list[Sample], list[Sample]]:
    """Move whole groups to validation, in seeded order, while that nears each class's share."""
    sizes = _sizes(samples)
    wanted = {name: _val_size(size, fraction) for name, size in sizes.items()}
    held = dict.fromkeys(sizes, 0)
    groups: dict[str, dict[str, int]] = {}  # a group may span classes
    for sample in samples:
        if sample.group is not None:
            counts = groups.setdefault(sample.group, {})
            counts[sample.label] = counts.get(sample.label, 0) + 1
    chosen: set[str] = set()

    def choose(group: str) -> None:
        if all(held[name] + count < sizes[name] for name, count in groups[group].items()):
            chosen.add(group)
            for name, count in groups[group].items():
                held[name] += count

    def gain(group: str) -> int:
        return sum(
            abs(wanted[name] - held[name]) - abs(wanted[name] - held[name] - count)
            for name, count in groups[group].items()
        )

    key = _random_key(seed, "hold out")
    units: list[Sample | str] = [*groups, *(sample for sample in samples if sample.group is None)]
    units.sort(key=lambda unit: key(f"\0{unit}" if isinstance(unit, str) else unit.key))
    train, val = [], []
    for unit in units:
        if isinstance(unit, str):
            if gain(unit) > 0:
                choose(unit)
        elif held[unit.label] < wanted[unit.label]:
            held[unit.label] += 1
            val.append(unit)
        else:
            train.append(unit)

    # A class whose groups all overshoot its share still validates, on the smallest that can go.
    empty = {name for name, count in held.items() if count == 0}
    spare = (unit for unit in units if isinstance(unit, str) and not empty.isdisjoint(groups[unit]))
    for group in sorted(spare, key=lambda group: sum(groups[group].values())):
        if any(held[name] == 0 for name in groups[group]):
            choose(group)
    for sample in samples:
        if sample.group is not None:
            (val if sample.group in chosen else train).append(sample)
    return train, val


def _random_key(seed: int, purpose: str) -> Callable[[str], bytes]:
    """A random sort key for a name, whatever other names there are and on any machine."""
    salt = f"{seed}/{purpose}/"
    return lambda name: blake2b(
        (salt + name).encode(errors="surrogatepass"), digest_size=12
    ).digest()


def _val_size(size: int, fraction: float) -> int:
    return min(size - 1, max(1, _share(fraction, size))) if fraction > 0 else 0


def _share(fraction: float, size: int) -> int:
    """Halves round to even. Exact, because in floats 0.35 * 90 falls short of 31.5."""
    return round(Fraction(str(fraction)) * size)


def _straddling_notes(samples: Sequence[Sample]) -> list[str]:
    places = {(sample.group, sample.split) for sample in samples if sample.group is not None}
    spread = Counter(group for group, _ in places)
    straddling = sorted(group for group, count in spread.items() if count > 1)
    if not straddling:
        return []
    return [
        f"The data's own split puts {pluralise(len(straddling), 'group')} on more than one side "
        f"({truncate_list(straddling)}), so scores may be too high."
    ]


def _unknown_class_notes(test: list[Sample], classes: tuple[str, ...]) -> list[str]:
    sizes = _sizes(test)
    unknown = sorted(set(sizes) - set(classes), key=natural_key)
    if not unknown:
        return []
    photos = pluralise(sum(sizes[name] for name in unknown), "test photo")
    return [f"No training photos of {_listed(unknown)}, so {photos} will count as wrong."]


def _sizes(samples: Iterable[Sample]) -> Counter[str]:
    return Counter(map(attrgetter("label"), samples))


def _sorted(samples: list[Sample]) -> tuple[Sample, ...]:
    return tuple(sorted(samples, key=attrgetter("path", "key")))


def _listed(classes: list[str]) -> str:
    return f"{pluralise(len(classes), 'class')} ({truncate_list(classes)})"
