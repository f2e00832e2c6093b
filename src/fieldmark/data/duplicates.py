"""Copies of one picture: finding them by a perceptual hash, and keeping them in one split."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fieldmark.data.dataset import Dataset, Sample
from fieldmark.data.names import pluralise
from fieldmark.data.photos import UnreadablePhoto, decode
from fieldmark.data.threads import prefetch
from fieldmark.errors import truncate_list

MAX_VERSIONS = 8  # of one picture; more are frames of a burst, or parts on one rig

_THUMBNAIL, _HASH_SIDE = 32, 6  # sides, in pixels
# How far a copy may be from its original, in levels of 255. Chosen on cars and aircraft.
_HASH_RMS = 3
_THUMBNAIL_RMS = 8
_PATCH_RMS = 16  # in the worst 4 x 4 pixels: a small object on a plain ground differs only there
_ORDERS, _WINDOW, _NEAREST = 12, 4, 4  # sortings, neighbours compared in each, pairs kept a row
_BLOCK = 4096  # rows held as floats at once


@dataclass
class Survey:
    """What is known of each photo of a data set, by its path."""

    root: Path
    digests: dict[str, str] = field(default_factory=dict)  # of the files
    hashes: dict[str, bytes] = field(default_factory=dict)  # perceptual, of the readable photos
    unreadable: dict[str, str] = field(default_factory=dict)  # the reasons


@dataclass(frozen=True)
class DuplicateSet:
    """Files that show one picture."""

    samples: tuple[Sample, ...]  # sorted by path
    exact: bool  # all the files have the same bytes

    @property
    def labels(self) -> list[str]:
        return sorted({sample.label for sample in self.samples})

    @property
    def splits(self) -> set[str]:
        return {sample.split for sample in self.samples}


def join_duplicates(dataset: Dataset, survey: Survey) -> Dataset:
    """The data set with each picture's training and validation copies in one group, and notes.

    Photos that cannot be read are passed over. Test photos change nothing but the notes.
    """
    not_test = [sample for sample in dataset.samples if sample.split != "test"]
    copies, notes = find_duplicates(survey, not_test)
    samples = grouped(dataset.samples, copies)
    if copies:
        notes.append(
            f"{pluralise(len(copies), 'picture')} with copies, each counted as one group: "
            f"{_examples(copies)}."
        )
    if len(not_test) < len(samples):
        copies, _ = find_duplicates(survey, dataset.samples)
    if leaks := [each for each in copies if "test" in each.splits and len(each.splits) > 1]:
        notes.append(
            f"{pluralise(len(leaks), 'picture')} both in test and in training or validation, so "
            f"test scores may be too high: {_examples(leaks)}. `fieldmark check` lists all."
        )
    if conflicts := [each for each in copies if len(each.labels) > 1]:
        notes.append(
            f"{pluralise(len(conflicts), 'picture')} with more than one label: "
            f"{_examples(conflicts)}. `fieldmark check` lists all."
        )
    before_grouping = tuple(
        old for old, new in zip(dataset.samples, samples, strict=True) if old != new
    )
    return replace(
        dataset, samples=samples, notes=(*dataset.notes, *notes), before_grouping=before_grouping
    )


def find_duplicates(
    survey: Survey, samples: Sequence[Sample]
) -> tuple[list[DuplicateSet], list[str]]:
    """The sets of copies, and a note if some photos are too alike to tell copies among them."""
    by_digest: dict[str, list[Sample]] = {}
    for sample in sorted(samples, key=attrgetter("path")):
        if sample.path in survey.hashes:
            by_digest.setdefault(survey.digests[sample.path], []).append(sample)
    versions = {same[0].path: same for same in by_digest.values()}  # each with its exact copies

    sizes = Counter(sample.label for sample in samples)
    copies, look_alikes = [], []
    for linked in _components(_near_pairs(survey, list(versions))):
        members = [sample for path in linked for sample in versions[path]]
        counts = Counter(sample.label for sample in members)
        is_most_of_a_class = any(n > max(2, sizes[label] / 2) for label, n in counts.items())
        if len(linked) > MAX_VERSIONS or (len(linked) > 2 and is_most_of_a_class):
            look_alikes += linked
        else:
            copies.append(DuplicateSet(tuple(sorted(members, key=attrgetter("path"))), exact=False))
            for path in linked:
                del versions[path]
    copies += [DuplicateSet(tuple(same), exact=True) for same in versions.values() if len(same) > 1]
    copies.sort(key=lambda each: each.samples[0].path)
    if not look_alikes:
        return copies, []
    return copies, [
        f"{pluralise(len(look_alikes), 'photo')} look too much alike to tell copies among them, "
        f"other than identical files: {truncate_list(look_alikes, 3)}. If they are bursts or "
        "frames of one subject, list them in a table with a group column."
    ]


def grouped(samples: Sequence[Sample], copies: Iterable[DuplicateSet]) -> tuple[Sample, ...]:
    """The samples, with each set of copies and all the groups that it touches as one group."""
    given: dict[str, str] = {}
    links = []
    for each in copies:
        name = f"copies of {each.samples[0].path}"
        given |= {sample.path: name for sample in each.samples}
        links += [(name, sample.group) for sample in each.samples if sample.group is not None]
    merged = {name: names[0] for names in _components(links) for name in names}

    def regrouped(sample: Sample) -> Sample:
        name = given.get(sample.path, sample.group)
        name = None if name is None else merged.get(name, name)
        return sample if name == sample.group else replace(sample, group=name)

    return tuple(map(regrouped, samples))


def _components(links: Iterable[tuple[str, str]]) -> list[list[str]]:
    """The sets of names that the links connect, sorted."""
    neighbours: dict[str, list[str]] = {}
    for one, other in links:
        neighbours.setdefault(one, []).append(other)
        neighbours.setdefault(other, []).append(one)
    components = []
    while neighbours:
        start, waiting = neighbours.popitem()
        reached = [start]
        while waiting:
            if (name := waiting.pop()) in neighbours:
                reached.append(name)
                waiting += neighbours.pop(name)
        components.append(sorted(reached))
    return sorted(components)


def _examples(copies: Sequence[DuplicateSet]) -> str:
    return truncate_list(
        [truncate_list([s.path for s in each.samples], 3, " = ") for each in copies], 3, "; "
    )


def perceptual_hash(path: Path) -> NDArray[np.uint8]:
    """The picture in 6 x 6 colours."""
    return np.asarray(_thumbnail(path).resize((_HASH_SIDE,) * 2, Image.Resampling.BILINEAR))


def _thumbnail(path: Path) -> Image.Image:
    return decode(path, _THUMBNAIL * 3 // 2).resize((_THUMBNAIL,) * 2, Image.Resampling.BILINEAR)


def _near_pairs(survey: Survey, paths: Sequence[str]) -> list[tuple[str, str]]:
    """The pairs that differ by no more than resizing and recompression would explain."""
    if len(paths) < 2:
        return []
    hashes = np.frombuffer(b"".join(survey.hashes[path] for path in paths), np.uint8)
    close = close_rows(hashes.reshape(len(paths), -1), _HASH_RMS)
    pairs = [(paths[one], paths[other]) for one, other in close.tolist()]

    def pixels(path: str) -> NDArray[np.uint8] | None:
        try:
            return np.asarray(_thumbnail(survey.root / path))
        except UnreadablePhoto:  # gone since the survey; whoever reads it next says so
            return None

    involved = sorted({path for pair in pairs for path in pair})
    thumbnails = dict(zip(involved, prefetch(pixels, involved, depth=8), strict=True))
    return [(one, other) for one, other in pairs if _agree(thumbnails[one], thumbnails[other])]


def _agree(one: NDArray[np.uint8] | None, other: NDArray[np.uint8] | None) -> bool:
    if one is None or other is None:
        return False
    squares = np.square(one.astype(np.float32) - other)
    patches = squares.reshape(_THUMBNAIL // 4, 4, _THUMBNAIL // 4, -1).mean((1, 3))
    return bool(patches.mean() <= _THUMBNAIL_RMS**2 and patches.max() <= _PATCH_RMS**2)


def close_rows(rows: NDArray[np.uint8], rms: float) -> NDArray[np.intp]:
    """Pairs (i, j), i < j, of rows at most `rms` apart: a few for each row, in n log n time.

    Sorting by the signs of random projections puts close rows next to each other in most orders
    (Charikar, "Similarity estimation techniques from rounding algorithms", 2002).
    """
    count, width = rows.shape
    centre = rows.mean(0).astype(np.float32)
    starts = range(0, count, _BLOCK)
    nearest = np.full((count, _NEAREST), -1)
    gaps = np.full((count, _NEAREST), np.inf, np.float32)

    def offer(to: NDArray[np.intp], others: NDArray[np.intp], gap: NDArray[np.float32]) -> None:
        worst = gaps[to].argmax(1)
        better = (gap < gaps[to, worst]) & (nearest[to] != others[:, None]).all(1)
        place = to[better], worst[better]
        nearest[place], gaps[place] = others[better], gap[better]

    rng = np.random.default_rng(0)
    for _ in range(_ORDERS):
        planes = rng.standard_normal((width, 64), np.float32)
        signs = [np.packbits((rows[at : at + _BLOCK] - centre) @ planes > 0) for at in starts]
        order = np.concatenate(signs).view(">u8").argsort(kind="stable")
        for at in starts:
            block = order[at : at + _BLOCK + _WINDOW]
            points = rows[block].astype(np.float32)
            for step in range(1, _WINDOW + 1):
                difference = points[step:] - points[:-step]
                gap = np.einsum("ij,ij->i", difference, difference)
                hits = np.flatnonzero(gap <= width * rms**2)
                offer(block[hits], block[hits + step], gap[hits])
                offer(block[hits + step], block[hits], gap[hits])
    found, slots = np.nonzero(nearest >= 0)
    return np.unique(np.sort(np.stack([found, nearest[found, slots]], 1)), axis=0)
