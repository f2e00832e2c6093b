"""Devices, precision and ranks, through Lightning Fabric."""

import math
import multiprocessing
import os
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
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
from torch import Tensor
from torch.multiprocessing import ProcessRaisedException

from fieldmark import progress
from fieldmark.errors import FieldmarkError
from fieldmark.models.devices import choose_device, has_bf16, keep_freed_memory
from fieldmark.options import option
from fieldmark.parts.ranks import all_gather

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
    """One process's device and precision, and its way to the other ranks."""

    def __init__(self, fabric: Fabric, config: RuntimeConfig) -> None:
        precision, where = config.precision, config.augment_on
        self.fabric = fabric
        self.device = fabric.device
        self.rank = fabric.global_rank
        self.ranks = fabric.world_size
        self.bf16 = has_bf16(self.device) if precision == "auto" else precision == "bf16"
        self.augments = self.device.type == "cuda" if where == "auto" else where == "device"
        self._compile = config.compile

    def __str__(self) -> str:
        count = f"{self.ranks} x " if self.ranks > 1 else ""
        return f"{count}{self.device.type} in {'bf16' if self.bf16 else 'fp32'}"

    def should_compile(self, photos: int) -> bool:
        """Whether to compile a model that is to learn from this many photos in all."""
        if self._compile != "auto":
            return self._compile == "on"
        has_tools = bool(find_spec("triton") and shutil.which("gcc"))
        return self.device.type == "cuda" and photos >= _WORTH_COMPILING and has_tools

    def autocast(self) -> AbstractContextManager[Any]:
        # Not Fabric's precision plug-in, which would also round the inputs to 16 bits. No cache:
        # a weight first cast in a pass without gradient would get none in the next pass.
        return torch.autocast(self.device.type, torch.bfloat16, self.bf16, cache_enabled=False)

    def put(self, tensor: Tensor) -> Tensor:
        # On MPS a copy that does not block may read its source after that is freed.
        return tensor.to(self.device, non_blocking=self.device.type == "cuda")

    def sharded(self, function: Callable[[Sequence[T]], Tensor], items: Sequence[T]) -> Tensor:
        """`function(items)`, a row for each item, with the items shared among the ranks."""
        # The shards must be equal, so the last is padded.
        size = math.ceil(len(items) / self.ranks)
        places = range(self.rank * size, (self.rank + 1) * size)
        rows = function([items[min(place, len(items) - 1)] for place in places])
        return all_gather(rows.to(self.device))[: len(items)]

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


def launch(config: RuntimeConfig, job: Callable[[Runtime], T]) -> T:
    """Run `job` on every rank. With several it must be picklable, and its result small."""
    fabric = _fabric(config)
    # Only a traceback's text would come back from a spawned process, so it sends its error here.
    is_spawned = fabric.world_size > 1 and isinstance(_cluster(1)[0], LightningEnvironment)
    errors = multiprocessing.get_context("spawn").SimpleQueue() if is_spawned else None
    try:
        return fabric.launch(partial(_run, job=job, config=config, errors=errors))
    except ProcessRaisedException:
        if errors is None or errors.empty():
            raise
        raise errors.get() from None


def _run(fabric: Fabric, job: Callable[[Runtime], T], config: RuntimeConfig, errors: Any) -> T:
    runtime = Runtime(fabric, config)
    kernels = _fast_kernels(runtime.device, tf32=config.precision == "tf32")
    try:
        with progress.quiet_logging(runtime.rank > 0), kernels, warnings.catch_warnings():
            # Its replacement is newer than our oldest torch.
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
            try:
                return job(runtime)
            except RuntimeError as error:
                if not _is_out_of_memory(error):
                    raise
                raise FieldmarkError(
                    "The device ran out of memory. Add --accumulate 2 (or more) to resume with the "
                    "same batch size, or start again with --overwrite and a lower --batch-size or "
                    "--size."
                ) from error
    except FieldmarkError as error:
        if errors is not None:
            errors.put(error)
        raise


def _is_out_of_memory(error: RuntimeError) -> bool:
    # The CPU's and MPS's allocators raise a plain RuntimeError.
    has_words = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    return isinstance(error, torch.OutOfMemoryError) or has_words


@contextmanager
def _fast_kernels(device: torch.device, tf32: bool) -> Iterator[None]:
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


def _fabric(config: RuntimeConfig) -> Fabric:
    device = choose_device(config.device)
    cluster, nodes, devices = _cluster(config.devices)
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
