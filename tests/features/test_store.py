import json
import multiprocessing
import os
import random
import sqlite3
import sys
import time
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from typer.testing import CliRunner

import fieldmark
from fieldmark.cli.main import app
from fieldmark.features import store as module
from fieldmark.features.store import FeatureStore, make_key


def entry(number, length=1000):
    return make_key(number), np.full(length, number, np.float32)


def put(numbers, length=1000):
    with closing(FeatureStore()) as store:
        store.update(dict(entry(number, length) for number in numbers))


def served(numbers, length=1000):
    """Those that the store has. Each must be exactly what was put."""
    with closing(FeatureStore()) as store:
        found = {number: store.get(make_key(number)) for number in numbers}
    for number, array in found.items():
        assert array is None or np.array_equal(array, entry(number, length)[1])
    return [number for number, array in found.items() if array is not None]


@given(arrays.arrays(st.sampled_from(["f2", "f4", "u1"]), arrays.array_shapes()), st.booleans())
def test_an_array_comes_back_as_it_went_in(array, transposed):
    array = array.T if transposed else array
    with closing(FeatureStore()) as store:
        store.update({b"key": array})
    with closing(FeatureStore()) as store:
        np.testing.assert_array_equal(store.get(b"key"), array, strict=True)


def test_it_keeps_its_bound_and_evicts_what_was_used_longest_ago(monkeypatch):
    monkeypatch.setenv("FIELDMARK_CACHE_MB", "1")
    for start in range(0, 600, 20):
        put(range(start, start + 20))
        assert served([0]) == [0]
        assert fieldmark.cache()["bytes"] <= 2**20
    kept = served(range(1, 600))
    assert set(range(450, 600)) <= set(kept) <= set(range(300, 600))
    put([1000], length=2**20)  # larger than the whole store
    assert fieldmark.cache()["bytes"] <= 2**20


@pytest.mark.parametrize("seed", range(12))
def test_damage_anywhere_is_never_served_and_the_store_recovers(seed):
    put(range(40))
    path, rng = FeatureStore().path, random.Random(seed)
    content = bytearray(path.read_bytes())
    if seed % 3 == 0:
        del content[rng.randrange(len(content)) :]
    for _ in range(60 if seed % 3 else 0):
        content[rng.randrange(len(content) if seed % 3 == 1 else 24_000)] ^= rng.randrange(1, 256)
    path.write_bytes(content)
    served(range(40))
    for _ in range(2):  # the first may only find the damage
        put(range(40))
    assert served(range(40)) == list(range(40))


def test_a_row_under_another_key_is_not_served():
    put([1])
    with closing(sqlite3.connect(FeatureStore().path)) as database, database:
        database.execute("UPDATE arrays SET key = ?", [make_key(2)])
    assert served([1, 2]) == []


def write_for_ever(first):
    for start in range(first, first + 10**6, 4):
        put(range(start % 300, start % 300 + 4), length=20_000)


@pytest.mark.skipif(sys.platform == "win32", reason="no fork")
def test_two_writers_and_kills_leave_it_whole(monkeypatch):
    monkeypatch.setenv("FIELDMARK_CACHE_MB", "8")
    context, rng = multiprocessing.get_context("fork"), random.Random(0)
    for _ in range(8):
        writers = [context.Process(target=write_for_ever, args=(first,)) for first in (0, 150)]
        for writer in writers:
            writer.start()
        time.sleep(rng.uniform(0.05, 0.2))
        for writer in writers:
            writer.kill()
            writer.join()
            assert writer.exitcode == -9
        kept = served(range(304), length=20_000)
        with closing(sqlite3.connect(FeatureStore().path)) as database:
            assert database.execute("PRAGMA integrity_check").fetchone() == ("ok",)
    assert len(kept) == fieldmark.cache()["entries"] > 0


def test_a_store_that_another_process_holds_is_passed_over(monkeypatch):
    put([1])
    monkeypatch.setattr(module, "_LOCK_TIMEOUT", 0.01)
    with closing(sqlite3.connect(FeatureStore().path)) as other:
        other.execute("BEGIN EXCLUSIVE")
        put([2])
        assert served([1, 2]) == []
    assert served([1, 2]) == [1]


def test_the_command_shows_it_and_clears_nothing_else(cache_folder):
    (cache_folder / "mine.txt").write_text("mine")
    put(range(5))
    shown = json.loads(CliRunner().invoke(app, ["cache", "--json"]).stdout)
    assert (shown["folder"], shown["entries"]) == (str(cache_folder), 5)
    assert shown["bytes"] > 5 * 4000
    assert "0 entries" in CliRunner().invoke(app, ["cache", "--clear"]).stdout
    assert os.listdir(cache_folder) == ["mine.txt"]  # noqa: PTH208


def test_the_environment_turns_it_off_or_is_named(cache_folder, monkeypatch):
    monkeypatch.setenv("FIELDMARK_CACHE_MB", "0")
    put([1])
    assert not any(cache_folder.iterdir())
    monkeypatch.setenv("FIELDMARK_CACHE_MB", "5 GB")
    with pytest.raises(fieldmark.FieldmarkError, match="FIELDMARK_CACHE_MB must be a whole number"):
        fieldmark.cache()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have their own folders")
def test_by_default_it_lies_in_the_users_cache_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("FIELDMARK_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert fieldmark.cache()["folder"] == str(tmp_path / "fieldmark")


def test_a_schema_that_is_no_longer_text_is_damage_too():
    put([1])
    path = FeatureStore().path
    path.write_bytes(path.read_bytes().replace(b"CREATE INDEX", b"CREATE \xff\xfeDEX"))
    assert served([1]) == []
    put([1])
    assert served([1]) == [1]


def test_large_entries_do_not_evict_the_small_ones(monkeypatch):
    monkeypatch.setenv("FIELDMARK_CACHE_MB", "4")
    put(range(50))
    for number in range(100, 200):
        put([number], length=20_000)
    assert served(range(50)) == list(range(50))
    assert served([100, 199], length=20_000) == [199]
