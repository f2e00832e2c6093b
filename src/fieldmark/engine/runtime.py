"""A run's device, precision and ranks."""

import math
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from torch import Tensor

from fieldmark import progress
from fieldmark.errors import FieldmarkError
from fieldmark.models.devices import choose_device, has_bf16, keep_freed_memory
from fieldmark.options import option
from fieldmark.parts.ranks import all_gather

if TYPE_CHECKING:
    from lightning_fabric import Fabric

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

    def __init__(self, config: RuntimeConfig, fabric: "Fabric | None" = None) -> None:
        precision, where = config.precision, config.augment_on
        self.fabric = fabric  # only with several processes
        self.device = fabric.device if fabric else choose_device(config.device)
        if self.device == torch.device("cuda"):  # threads and tensors need it to name its GPU
            self.device = torch.device("cuda", 0)
        self.rank, self.ranks = (fabric.global_rank, fabric.world_size) if fabric else (0, 1)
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
        # No cache: a weight first cast in a pass without gradient would get none in the next.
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
        if self.fabric is None:
            return action()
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
    device, (launcher, nodes, devices) = choose_device(config.device), _cluster(config.devices)
    if nodes * devices == 1:
        return _run(job, config, None)
    # Fabric can take longer to import than a run on stored features takes in all.
    from fieldmark.engine.distributed import launch_ranks

    return launch_ranks(device, launcher, nodes, devices, partial(_run, job, config))


def _run(job: Callable[[Runtime], T], config: RuntimeConfig, fabric: "Fabric | None") -> T:
    runtime = Runtime(config, fabric)
    kernels = _fast_kernels(runtime.device, tf32=config.precision == "tf32")
    try:
        with progress.quiet_logging(runtime.rank > 0), kernels:
            return job(runtime)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise FieldmarkError(
            "The device ran out of memory. Add --accumulate 2 (or more) to resume with the same "
            "batch size, or start again with --overwrite and a lower --batch-size or --size."
        ) from error


def is_out_of_memory(error: RuntimeError) -> bool:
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
        is_cuda = device.type == "cuda"
        current = torch.cuda.device(device) if is_cuda else nullcontext()
        with current, torch.random.fork_rng([device] if is_cuda else []):
            yield
    finally:
        torch.backends.cudnn.benchmark = benchmark
        torch.backends.cuda.matmul.fp32_precision = products


def _cluster(devices: int) -> tuple[str | None, int, int]:
    """The launcher that started this process, if any; the nodes; and the processes on each."""
    if torch.distributed.is_available() and torch.distributed.is_torchelastic_launched():
        per_node = int(os.environ["LOCAL_WORLD_SIZE"])
        return "torchrun", int(os.environ["WORLD_SIZE"]) // per_node, per_node
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))  # srun sets it; sbatch alone does not
    if tasks > 1:
        nodes = int(os.environ["SLURM_STEP_NUM_NODES"])
        return "srun", nodes, tasks // nodes
    return None, 1, devices
