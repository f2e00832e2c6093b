"""Several processes, on one node or more, through Lightning Fabric."""

import atexit
import gc
import logging
import multiprocessing
import os
import warnings
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins import environments
from lightning_fabric.strategies import DDPStrategy
from torch.multiprocessing import ProcessRaisedException
from torch.nn.parallel import DistributedDataParallel

from fieldmark.errors import FieldmarkError

T = TypeVar("T")

# The other ranks wait while the first reads the photos or scores the test set.
_TIMEOUT = timedelta(hours=6)

# Fabric would print its own advice on TF32 and a banner, even in a quiet run.
logging.getLogger("lightning_fabric").setLevel(logging.WARNING)


class _SameStreamDDP(DDPStrategy):
    """Fabric builds DDP on a side stream, which every backward pass then has to wait for."""

    def setup_module(self, module: torch.nn.Module) -> DistributedDataParallel:
        device_ids = None if self.root_device.type == "cpu" else [self.root_device.index]
        return DistributedDataParallel(
            module,
            device_ids=device_ids,
            find_unused_parameters=True,
            broadcast_buffers=False,  # methods keep their own in step; queues are too large to send
        )


def launch_ranks(
    device: torch.device, launcher: str | None, nodes: int, devices: int, job: Callable[[Fabric], T]
) -> T:
    """Run `job` on every rank. Without a `launcher` that has started them, they are spawned."""
    _check_devices(device, launcher, devices)
    if launcher == "srun":  # Fabric insists on this, which `srun --ntasks` does not set
        os.environ["SLURM_NTASKS_PER_NODE"] = str(devices)
    clusters: dict[str | None, Callable[[], environments.ClusterEnvironment]] = {
        "torchrun": environments.TorchElasticEnvironment,
        "srun": partial(environments.SLURMEnvironment, auto_requeue=False),
        None: environments.LightningEnvironment,
    }
    has_nccl = device.type == "cuda" and torch.distributed.is_nccl_available()  # not on Windows
    strategy = _SameStreamDDP(
        start_method="popen" if launcher else "spawn",
        process_group_backend="nccl" if has_nccl else "gloo",
        timeout=_TIMEOUT,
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


def _check_devices(device: torch.device, launcher: str | None, devices: int) -> None:
    present = torch.cuda.device_count() if device == torch.device("cuda") else 1
    if device.type == "cpu" or (devices <= present and device.index is None):
        return
    remedy = {
        None: "Lower --devices",
        "torchrun": "Lower torchrun's --nproc-per-node",
        "srun": "Every task must see all of its node's GPUs: give srun --gpus-per-node in place of "
        "--gpus-per-task, start fewer tasks",
    }[launcher]
    raise FieldmarkError(
        f"{devices} devices were asked for, but '{device}' offers {present}. {remedy}, or change "
        "--device."
    )


def _run(fabric: Fabric, job: Callable[[Fabric], T], errors: Any) -> T:
    if errors is not None:  # as torchrun does, so that the ranks share the cores for decoding
        os.environ["LOCAL_WORLD_SIZE"] = str(fabric.world_size)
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
