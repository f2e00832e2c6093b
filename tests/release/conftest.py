import pytest

from tests.release import common


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    """The photos, weights and method file of every stored run, in a new place."""
    return common.unpack("inputs", tmp_path_factory.mktemp("release-inputs"))


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FIELDMARK_CACHE", str(tmp_path / "cache"))
