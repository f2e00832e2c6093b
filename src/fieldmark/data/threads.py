"""Decode ahead of the model, in threads: Pillow releases the GIL, and threads share one cache."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from fieldmark.errors import FieldmarkError

T = TypeVar("T")
R = TypeVar("R")

_MAX_THREADS = 16  # each holds a decoded photo, and their Python parts take turns


def thread_count() -> int:
    """FIELDMARK_THREADS, or else this process's share of the cores that it may use."""
    if given := os.environ.get("FIELDMARK_THREADS", "").strip():
        if not given.isdecimal() or int(given) < 1:
            raise FieldmarkError(
                f"FIELDMARK_THREADS must be a whole number of 1 or more, not '{given}'."
            )
        return int(given)
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return max(1, min(_MAX_THREADS, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def prefetch(
    function: Callable[[T], R], items: Iterable[T], depth: int = 1
) -> Generator[R, None, None]:
    """`map` in order, with at most `depth` results a thread waiting."""
    threads = thread_count()
    pool = ThreadPoolExecutor(threads)
    waiting: deque[Future[R]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > depth * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk
