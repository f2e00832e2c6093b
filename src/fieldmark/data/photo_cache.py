"""A data set's photos, decoded once at reduced size."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fieldmark import progress
from fieldmark.data.cache import ArrayCache
from fieldmark.data.photos import UnreadablePhoto, decode
from fieldmark.data.threads import prefetch
from fieldmark.data.views import Pixels
from fieldmark.errors import FieldmarkError, truncate_list
from fieldmark.progress import logger


class PhotoCache:
    def __init__(self, root: Path, short_side: int, cache: ArrayCache) -> None:
        self.root = root
        self.short_side = short_side
        self.cache = cache

    def get(self, path: str) -> Pixels:
        pixels = self.cache.get((path, self.short_side))
        if pixels is None:
            pixels = np.asarray(decode(self.root / path, self.short_side))
            self.cache.put((path, self.short_side), pixels)
        return pixels

    def unreadable(self, paths: Sequence[str], *, keep: bool) -> dict[str, str]:
        """Decode these photos, into the cache if `keep`; return the reason for each that fails."""

        def failure(path: str) -> str | None:
            try:
                self.get(path) if keep else decode(self.root / path, self.short_side)
            except UnreadablePhoto as error:
                return error.reason
            return None

        reasons = {}
        with progress.bar("Reading photos", len(paths)) as advance:
            for path, reason in zip(paths, prefetch(failure, paths, depth=4), strict=True):
                if reason is not None:
                    reasons[path] = reason
                advance(1)
        return reasons


def report_unreadable(problems: Sequence[str], skip: bool) -> None:
    """Refuse these photos, or with `skip` say that they are left out."""
    if not problems:
        return
    count = f"{len(problems):,} photo{'s' * (len(problems) > 1)}"
    listed = truncate_list(problems, 10, "\n  ")
    if not skip:
        raise FieldmarkError(
            f"Cannot read {count}:\n  {listed}\n"
            "Replace or remove them, or add --skip-unreadable to go on without them."
        )
    logger.info(f"Skipping {count}:\n  {listed}")
