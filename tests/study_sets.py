"""What the tests of `compare` and `tune` share."""

import numpy as np

from tests.photo_sets import write_photo

_TIMES = ("seconds", "tuning_seconds", "cost")


def write_close_set(folder, splits=(("train", 12), ("test", 8))):
    """Colours that overlap, so that seeds and settings change the scores."""
    rng = np.random.default_rng(0)
    for number, name in enumerate("abc"):
        for split, count in splits:
            for photo in range(count):
                colour = rng.normal(120 + 30 * np.eye(3)[number], 20).clip(40, 215)
                write_photo(folder / split / name / f"{photo}.png", colour, rng)
    return folder


def untimed(content):
    if isinstance(content, dict):
        return {key: untimed(value) for key, value in content.items() if key not in _TIMES}
    return [untimed(item) for item in content] if isinstance(content, list) else content
