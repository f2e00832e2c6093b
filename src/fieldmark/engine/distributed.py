"""Several processes, on one node or more, through Lightning Fabric."""

import atexit
import gc
import multiprocessing
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins import environments
from lightning_fabric.strategies import DDPStrategy
from torch.multiprocessing import ProcessRaisedException

from fieldmark.errors import FieldmarkError

T = TypeVar("T")


def launch_ranks(
    device: torch.device, launcher: str | None, nodes: int, devices: int, job: Callable[[Fabric], T]
) -> T:
    """Run `job` on every rank. Without a `launcher` that has started them, they are spawned."""
    present = torch.cuda.device_count() if device.type == "cuda" else 1
    if device.type != "cpu" and (devices > present or device.index is not None):
        raise FieldmarkError(
            f"{devices} devices were asked for, but '{device}' offers "
            f"{present if device.index is None else 1}. Lower --devices, or change --device."
        )
    clusters: dict[str | None, Callable[[], environments.ClusterEnvironment]] = {
        "torchrun": environments.TorchElasticEnvironment,
        "srun": partial(environments.SLURMEnvironment, auto_requeue=False),
        None: environments.LightningEnvironment,
    }
    strategy = DDPStrategy(
        start_method="popen" if launcher else "spawn",
        find_unused_parameters=True,
        broadcast_buffers=False,  # methods keep their own in step; queues are too large to send
    )
    fabric = Fabric(
        accelerator=device.type,
        strategy=strategy,
        devices=devices,
        num_nodes=nodes,
        plugins=[clusters[launcher]()],
    )
    # Only a traceback's text would come back from a spawned process, so it sends its error here.
    errors = None if launcher else multiprocessing.get_context("spawn").SimpleQueue()
    try:
        return fabric.launch(partial(_run, job=job, errors=errors))
    except ProcessRaisedException:
        if errors is None or errors.empty():
            raise
        raise errors.get() from None


def _run(fabric: Fabric, job: Callable[[Fabric], T], errors: Any) -> T:
    try:
        with warnings.catch_warnings():
            # Its replacement is newer than our oldest torch.
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
            return job(fabric)
    except FieldmarkError as error:
        if errors is not None:
            errors.put(error)
        raise
    finally:
        atexit.unregister(_leave_group)
        if errors is None:  # a launcher's script may train again, in the same group
            atexit.register(_leave_group)
        else:
            _leave_group()


def _leave_group() -> None:
    """Join Gloo's threads now. One that frees a tensor while Python shuts down aborts it."""
    gc.collect()  # DistributedDataParallel lies in reference cycles, and keeps the group alive
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
