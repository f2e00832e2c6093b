"""Photos that get one answer: a named group, or a burst taken in quick succession."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path, PurePath

from fieldmark.data.boxes import PhotoRef
from fieldmark.data.photos import capture_time
from fieldmark.errors import FieldmarkError

GAP = 5.0  # seconds


def burst_names(photos: Iterable[tuple[str, datetime | None]], gap: float = GAP) -> Iterator[str]:
    """Yield each photo's burst, named by the path of its first photo, in constant memory.

    `photos` are paths with their capture times, sorted by folder and then by time. A burst ends
    at a pause of more than `gap` seconds. A photo without a time is a burst of its own.
    """
    check_gap(gap)
    first, previous = "", None
    for path, time in photos:
        is_near = time and previous and abs((time - previous).total_seconds()) <= gap
        if not (is_near and PurePath(path).parent == PurePath(first).parent):
            first = path
        previous = time
        yield first


def check_gap(gap: object) -> None:
    if not (isinstance(gap, int | float) and 0 <= gap < math.inf):
        raise FieldmarkError(f"gap must be a number of seconds, such as 5, not {gap!r}.")


def group_photos(
    photos: Sequence[PhotoRef],
    gap: float = GAP,
    time_of: Callable[[Path], datetime | None] = capture_time,
) -> dict[str, list[int]]:
    """The indices of each group's photos, in order. A photo that names no group joins a burst."""
    loose = {photo.path for photo in photos if photo.group is None}
    times = {path: time_of(path) for path in loose}
    order = sorted(loose, key=lambda path: (path.parent, times[path] or datetime.min, path))
    bursts = burst_names(((str(path), times[path]) for path in order), gap)
    burst_of = dict(zip(order, bursts, strict=True))
    groups: dict[str, list[int]] = {}
    for index, photo in enumerate(photos):
        name = burst_of[photo.path] if photo.group is None else photo.group
        groups.setdefault(name, []).append(index)
    return groups
