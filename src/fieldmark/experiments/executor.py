"""Where a study's work runs: piece by piece in this process, or all at once on a Ray cluster."""

import logging
import socket
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import torch

from fieldmark.errors import FieldmarkError, require
from fieldmark.progress import logger

RETRIES = 3  # of work whose worker or node died

# A function for a worker, and one for this process that takes its result or a `WorkerError`.
Work = tuple[Callable[[], Any], Callable[[Any], None]]


@dataclass(frozen=True)
class WorkerError:
    """An exception as text, since a user's own exception class may not cross processes."""

    message: str
    details: str


def catching(function: Callable[[], Any]) -> Any:
    """The function's result, or a `WorkerError`."""
    try:
        return function()
    except Exception as error:  # a researcher's own method may raise anything
        kind = "" if isinstance(error, FieldmarkError) else f"{type(error).__name__}: "
        return WorkerError(f"{kind}{error}", traceback.format_exc())


def execute(ready: Callable[[], Iterator[Work]], address: str | None, device: str) -> None:
    """Run work until there is none. `ready` is asked anew after each piece that ends."""
    if address is None:
        while work := next(ready(), None):
            function, on_done = work
            on_done(catching(function))
        return
    require("ray", "--ray", "ray")
    import ray

    is_ours = not ray.is_initialized()  # a script's own connection is used, and left open
    if is_ours:
        _connect(address)
    running: dict[Any, Callable[[Any], None]] = {}
    try:
        submit = _submitter(device)
        while True:
            running.update((submit(function), on_done) for function, on_done in ready())
            if not running:
                return
            (finished,), _ = ray.wait(list(running))
            try:
                outcome = ray.get(finished)
            except ray.exceptions.RayError as error:
                last_line = str(error).strip().rpartition("\n")[2]
                outcome = WorkerError(f"Ray could not finish it: {last_line}", str(error))
            running.pop(finished)(outcome)
    finally:
        if is_ours:
            ray.shutdown()
        else:
            for reference in running:
                ray.cancel(reference, force=True)


def _submitter(device: str) -> Callable[[Callable[[], Any]], Any]:
    """The function that starts work on the cluster, with one GPU or with several cores."""
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = sum(node.get("GPU", 0) for node in nodes)
    if device.startswith("cuda:"):
        raise FieldmarkError(f"Ray gives each training its GPU. Give cuda, not {device}.")
    on_gpu = device == "cuda" or (device == "auto" and gpus > 0)
    if on_gpu and not gpus:
        logger.info("The cluster has no GPU yet; the study waits for one.")
    # Rounding depends on the number of threads, so workers use as many as this process.
    most = max(node.get("CPU", 0) for node in nodes) or torch.get_num_threads()
    threads = int(min(torch.get_num_threads(), most))
    needs = {"num_gpus": 1, "num_cpus": 1} if on_gpu else {"num_cpus": threads}
    remote = ray.remote(max_retries=RETRIES, **needs)(_with_threads)
    share = "one GPU" if on_gpu else f"{threads} core(s)"
    logger.info(f"Ray: {len(nodes)} node(s); each training takes {share}.")
    return lambda function: remote.remote(function, threads)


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


def _with_threads(function: Callable[[], Any], threads: int) -> Any:
    torch.set_num_threads(threads)
    return catching(function)
