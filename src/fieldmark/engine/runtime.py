"""One process's share of the hardware, through Lightning Fabric."""

import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any, Literal, TypeVar

import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning_fabric.strategies import DDPStrategy
from torch.multiprocessing import ProcessRaisedException

from fieldmark import progress
from fieldmark.errors import FieldmarkError
from fieldmark.models.devices import choose_device, has_bf16, keep_freed_memory
from fieldmark.options import option

T = TypeVar("T")

_WORTH_COMPILING = 1_000_000  # photos: several minutes on a fast GPU, against one to compile


@dataclass(frozen=True, kw_only=True)
class RuntimeConfig:
    """Settings that may change when a run is resumed."""

    device: str = option("auto", "auto, cpu, mps, cuda or cuda:N")
    devices: int = option(
        1, "processes on this machine; torchrun and srun set it", at_least=1, at_most=64
    )
    precision: Literal["auto", "fp32", "tf32", "bf16"] = option(
        "auto", "auto: bf16 where it is native"
    )
    augment_on: Literal["auto", "host", "device"] = option(
        "auto", "where training views are cut; auto: on the device if it is CUDA"
    )
    compile: Literal["auto", "on", "off"] = option(
        "auto", "torch.compile the backbone; auto: in long runs on CUDA"
    )
    accumulate: int = option(1, "passes that share one batch, to save memory", at_least=1)
    cache_mb: int = option(1024, "memory for decoded photos and frozen features", at_least=0)


class Runtime:
    def __init__(self, fabric: Fabric, hardware: RuntimeConfig) -> None:
        precision, where = hardware.precision, hardware.augment_on
        self.fabric = fabric
        self.device = fabric.device
        self.rank = fabric.global_rank
        self.ranks = fabric.world_size
        self.bf16 = has_bf16(self.device) if precision == "auto" else precision == "bf16"
        self.augments = self.device.type == "cuda" if where == "auto" else where == "device"
        self._compile = hardware.compile

    def compiles(self, photos: int) -> bool:
        """Whether to compile a model that is to learn from this many photos in all."""
        if self._compile != "auto":
            return self._compile == "on"
        has_tools = bool(find_spec("triton") and shutil.which("gcc"))
        return self.device.type == "cuda" and photos >= _WORTH_COMPILING and has_tools

    def autocast(self) -> AbstractContextManager[Any]:
        # Not Fabric's precision plug-in, which would also round the inputs to 16 bits. No cache:
        # a weight first cast in a pass without gradient would get none in the next pass.
        return torch.autocast(self.device.type, torch.bfloat16, self.bf16, cache_enabled=False)

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        # On MPS a copy that does not block may read its source after that is freed.
        return tensor.to(self.device, non_blocking=self.device.type == "cuda")

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on the first rank alone; every rank gets its result or its refusal."""
        outcome: Any = None
        if self.rank == 0:
            try:
                outcome = action()
            except FieldmarkError as error:
                outcome = error
        outcome = self.fabric.broadcast(outcome)
        if isinstance(outcome, FieldmarkError):
            raise outcome
        return outcome


def launch(hardware: RuntimeConfig, job: Callable[[Runtime], T]) -> T:
    """Run `job` on every rank. With several it must be picklable, and its result small."""
    try:
        return _fabric(hardware).launch(partial(_run, job=job, hardware=hardware))
    except ProcessRaisedException as error:  # only the traceback's text crosses processes
        _, is_refusal, message = str(error).rpartition("\nfieldmark.errors.FieldmarkError: ")
        if is_refusal:
            raise FieldmarkError(message.strip()) from None
        raise


def _run(fabric: Fabric, job: Callable[[Runtime], T], hardware: RuntimeConfig) -> T:
    runtime = Runtime(fabric, hardware)
    tuned = _tuned(runtime.device, tf32=hardware.precision == "tf32")
    try:
        with progress.quiet_logging(runtime.rank > 0), tuned, warnings.catch_warnings():
            # Its replacement is newer than our oldest torch.
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
            return job(runtime)
    except FieldmarkError as error:
        if runtime.ranks == 1:
            raise
        raise FieldmarkError(str(error)) from error  # under the one name that `launch` looks for
    except RuntimeError as error:
        # Only CUDA has a class of its own for this.
        if not any(words in str(error) for words in ("out of memory", "can't allocate memory")):
            raise
        raise FieldmarkError(
            "The device ran out of memory. Add --accumulate 2 (or more) to resume with the same "
            "batch size, or start again with --overwrite and a lower --batch-size or --size."
        ) from error


@contextmanager
def _tuned(device: torch.device, tf32: bool) -> Iterator[None]:
    """Fast kernels for the length of a run; the caller's random state is given back after it."""
    if device.type == "cpu":
        keep_freed_memory()
    benchmark = torch.backends.cudnn.benchmark
    products = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cudnn.benchmark = True
    if tf32:
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        torch.backends.cudnn.benchmark = benchmark
        torch.backends.cuda.matmul.fp32_precision = products


def _fabric(hardware: RuntimeConfig) -> Fabric:
    device = choose_device(hardware.device)
    cluster, nodes, devices = _cluster(hardware.devices)
    if nodes * devices == 1:
        one = 1 if device.index is None else [device.index]
        return Fabric(accelerator=device.type, devices=one, plugins=[LightningEnvironment()])
    present = torch.cuda.device_count() if device.type == "cuda" else 1
    if device.type != "cpu" and (devices > present or device.index is not None):
        raise FieldmarkError(
            f"{devices} devices were asked for, but '{device}' offers "
            f"{present if device.index is None else 1}. Lower --devices, or change --device."
        )
    strategy = DDPStrategy(
        start_method="spawn" if isinstance(cluster, LightningEnvironment) else "popen",
        find_unused_parameters=True,
        broadcast_buffers=False,  # methods keep their own in step; queues are too large to send
    )
    return Fabric(
        accelerator=device.type,
        devices=devices,
        num_nodes=nodes,
        strategy=strategy,
        plugins=[cluster],
    )


def _cluster(devices: int) -> tuple[ClusterEnvironment, int, int]:
    """Who starts the processes, on how many nodes, and how many on each."""
    if TorchElasticEnvironment.detect():
        per_node = int(os.environ["LOCAL_WORLD_SIZE"])
        return TorchElasticEnvironment(), int(os.environ["WORLD_SIZE"]) // per_node, per_node
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))  # srun sets it; sbatch alone does not
    if tasks > 1:
        nodes = int(os.environ["SLURM_STEP_NUM_NODES"])
        return SLURMEnvironment(auto_requeue=False), nodes, tasks // nodes
    return LightningEnvironment(), 1, devices
