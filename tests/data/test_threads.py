import os

import pytest

from fieldmark import FieldmarkError
from fieldmark.data.threads import thread_count


@pytest.mark.parametrize(
    ("cores", "environment", "expected"),
    [
        (3, {}, 3),
        (64, {}, 16),
        (16, {"LOCAL_WORLD_SIZE": "4"}, 4),
        (2, {"LOCAL_WORLD_SIZE": "4"}, 1),
        (2, {"FIELDMARK_THREADS": "24"}, 24),
    ],
)
def test_threads_follow_the_cores_of_this_process(cores, environment, expected, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.setattr(os, "environ", environment)
    assert thread_count() == expected


@pytest.mark.parametrize("given", ["0", "-1", "many"])
def test_a_bad_count_is_refused(given, monkeypatch):
    monkeypatch.setenv("FIELDMARK_THREADS", given)
    with pytest.raises(FieldmarkError, match=f"FIELDMARK_THREADS .* not '{given}'"):
        thread_count()
