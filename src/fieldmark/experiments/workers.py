"""Where tasks run: one at a time in this process, or all at once on a Ray cluster."""

import logging
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlsplit

import torch

from fieldmark.errors import FieldmarkError, require
from fieldmark.experiments.tasks import Failed, guarded
from fieldmark.progress import logger

RETRIES = 3  # of a task whose worker or node died


class Task(NamedTuple):
    work: Callable[[], Any]
    done: Callable[[Any], None]  # in this process, with the work's result or a Failed


class Workers(Protocol):
    def advance(self, ready: Iterator[Task]) -> bool:
        """Start what there is room for, and see one task through. False if there is none."""


class InProcess:
    def advance(self, ready: Iterator[Task]) -> bool:
        if task := next(ready, None):
            task.done(guarded(task.work))
        return task is not None


class OnRay:
    def __init__(self, device: str) -> None:
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpus = sum(node.get("GPU", 0) for node in nodes)
        if device.startswith("cuda:"):
            raise FieldmarkError(f"Ray gives each training its GPU. Give cuda, not {device}.")
        on_gpu = device == "cuda" or (device == "auto" and gpus > 0)
        if on_gpu and not gpus:
            logger.info("The cluster has no GPU yet; the study waits for one.")
        # Sums depend on the number of threads in their last bits, so workers use as many as we do.
        most = max(node.get("CPU", 0) for node in nodes) or torch.get_num_threads()
        self.threads = int(min(torch.get_num_threads(), most))
        needs = {"num_gpus": 1, "num_cpus": 1} if on_gpu else {"num_cpus": self.threads}
        self.remote = ray.remote(max_retries=RETRIES, **needs)(_with_threads)
        self.running: dict[Any, Task] = {}
        share = "one GPU" if on_gpu else f"{self.threads} core(s)"
        logger.info(f"Ray: {len(nodes)} node(s); each training takes {share}.")

    def advance(self, ready: Iterator[Task]) -> bool:
        import ray

        for task in ready:
            self.running[self.remote.remote(task.work, self.threads)] = task
        if not self.running:
            return False
        (finished,), _ = ray.wait(list(self.running))
        try:
            outcome = ray.get(finished)
        except ray.exceptions.RayError as error:
            last_line = str(error).strip().rpartition("\n")[2]
            outcome = Failed(f"Ray could not finish it: {last_line}", str(error))
        self.running.pop(finished).done(outcome)
        return True

    def cancel(self) -> None:
        import ray

        for reference in self.running:
            ray.cancel(reference, force=True)


@contextmanager
def workers(address: str | None, device: str) -> Iterator[Workers]:
    if address is None:
        yield InProcess()
        return
    require("ray", "--ray", "ray")
    import ray

    is_ours = not ray.is_initialized()  # a script's own connection is used, and left open
    if is_ours:
        _connect(address)
    cluster = None
    try:
        yield (cluster := OnRay(device))
    finally:
        if is_ours:
            ray.shutdown()
        elif cluster:
            cluster.cancel()


def _connect(address: str) -> None:
    """Join a cluster; never start one, which would open ports that the user did not ask for."""
    import ray

    try:
        if address != "auto":
            url = urlsplit(address if "://" in address else f"//{address}")
            if not (url.hostname and url.port):
                raise ValueError("an address is auto or HOST:PORT")
            # Ray itself would try a dead address for minutes.
            socket.create_connection((url.hostname, url.port), timeout=10).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise FieldmarkError(
            f"Cannot join a Ray cluster at '{address}': {str(error).rstrip('.')}. Start one with "
            "`ray start --head`, then give --ray auto or the address that it prints."
        ) from error


def _with_threads(work: Callable[[], Any], threads: int) -> Any:
    torch.set_num_threads(threads)
    return guarded(work)
