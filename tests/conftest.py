import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

import fieldmark
from fieldmark.engine.step import TrainStep
from fieldmark.training.trainer import Trainer
from tests.photo_sets import fit_statistics, write_set
from tests.support import tiny_weights

# Tiny models gain nothing from threads, and lose much when the cores are busy.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _no_user_cache(tmp_path_factory):
    os.environ["FIELDMARK_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("FIELDMARK_CACHE_MB", None)


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """Each test starts with an empty feature store."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FIELDMARK_CACHE", str(folder))
    return folder


@pytest.fixture(scope="session")
def public_data():
    folder = os.environ.get("FIELDMARK_DATA")
    if not folder:
        pytest.skip("FIELDMARK_DATA is not set")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="session")
def tiny(photos, tmp_path_factory):
    """Settings for a quick offline run, by kind of backbone."""
    folder = tmp_path_factory.mktemp("weights")
    shared = {"size": 32, "epochs": 2, "batch_size": 8, "device": "cpu", "precision": "fp32"}
    shared["report"] = False
    settings = {kind: tiny_weights(kind, folder) | shared for kind in ("cnn", "vit")}
    fit_statistics(settings["cnn"], photos)
    return settings


@pytest.fixture(scope="session")
def trained(photos, tiny, tmp_path_factory):
    """A finished run that no test changes."""
    return fieldmark.train(photos, tmp_path_factory.mktemp("run"), method="probe", **tiny["cnn"])


@pytest.fixture
def trainers(monkeypatch):
    """The method, loop and shipped net of every run that this test finishes."""
    seen, fit = [], Trainer.fit

    def recording(self, *stage):
        state = fit(self, *stage)
        seen.append(SimpleNamespace(loop=self.loop, method=self.method, net=self.net, state=state))
        return state

    monkeypatch.setattr(Trainer, "fit", recording)
    return seen


@pytest.fixture
def interrupt(monkeypatch):
    """interrupt(n): the nth optimiser step from now is stopped as by Ctrl-C."""
    step, left = TrainStep.step, []

    def counting(self, *arguments):
        if left and left.pop() == 1:
            raise KeyboardInterrupt
        return step(self, *arguments)

    monkeypatch.setattr(TrainStep, "step", counting)
    return lambda steps: left.extend(range(1, steps + 1))


@pytest.fixture(scope="class")
def browser():
    """Headless Chromium, from CHROMIUM or the PATH."""
    from playwright.sync_api import sync_playwright

    path = os.environ.get("CHROMIUM") or shutil.which("chromium")
    if not path:
        pytest.skip("Chromium is not installed")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=flags) as chromium,
    ):
        yield chromium


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Two nodes on loopback that contact nothing else."""
    # Without this, Ray listens on every interface and finds its address by a route to 8.8.8.8.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_memory_monitor_refresh_ms", "0")  # only the test kills workers
    monkeypatch.setenv("RAY_worker_niceness", "0")  # or other tests would starve them
    monkeypatch.setenv("HOME", str(tmp_path))  # for its token
    from ray._private import node, ray_constants
    from ray.cluster_utils import Cluster

    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)
    # Even with the dashboard and usage statistics off, its API server asks the clouds' metadata
    # addresses where it runs, unless this file exists. Tasks need no such server.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setattr(node.Node, "start_api_server", lambda self, **options: None)
    with TemporaryDirectory() as short:  # a socket's path has at most 103 bytes
        monkeypatch.setenv("RAY_TMPDIR", short)
        nodes, each = Cluster(), {"node_ip_address": "127.0.0.1", "include_log_monitor": False}
        try:
            nodes.add_node(include_dashboard=False, no_monitor=True, **each)
            nodes.add_node(**each)
            yield nodes.address
        finally:
            nodes.shutdown()
