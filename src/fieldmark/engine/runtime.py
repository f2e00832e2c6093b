"""A run's device, precision and ranks."""

import math
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from fieldmark import progress
from fieldmark.errors import FieldmarkError
from fieldmark.models.devices import (
    choose_device,
    is_out_of_memory,
    keeping_freed_memory,
    torch_defaults,
)
from fieldmark.models.precision import Precision, allow_tf32, autocast, fastest_precision
from fieldmark.options import option
from fieldmark.parts.ranks import all_gather, without_collectives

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
    precision: Literal["auto", "fp32", "tf32", "bf16", "fp16"] = option(
        "auto", "auto: bf16 where it is native, fp16 on older GPUs with tensor cores"
    )
    deterministic: bool = option(
        False, "only kernels that repeat exactly; slower on a GPU", legacy=False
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
        self.precision: Precision = (
            fastest_precision(self.device) if precision == "auto" else precision
        )
        self.augments = self.device.type == "cuda" if where == "auto" else where == "device"
        self.cleanup = ExitStack()  # closed when the run ends
        is_auto = config.compile == "auto"
        self._compile = "off" if is_auto and config.deterministic else config.compile

    def __str__(self) -> str:
        count = f"{self.ranks} x " if self.ranks > 1 else ""
        name = f" ({torch.cuda.get_device_name(self.device)})" if self.device.type == "cuda" else ""
        return f"{count}{self.device.type}{name} in {self.precision}"

    @property
    def bf16(self) -> bool:
        return self.precision == "bf16"

    def should_compile(self, photos: int) -> bool:
        """Whether to compile a model that is to learn from this many photos in all."""
        if self._compile != "auto":
            return self._compile == "on"
        return self.device.type == "cuda" and photos >= _WORTH_COMPILING and _can_build_kernels()

    def compile(self, module: nn.Module) -> None:
        """Compile in place. Unless the user asked for it, a failure leaves the module as it was."""
        module.compile()
        if self._compile == "auto":
            self.cleanup.enter_context(torch._dynamo.config.patch(suppress_errors=True))

    def autocast(self) -> AbstractContextManager[Any]:
        return autocast(self.device, self.precision)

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

    @contextmanager
    def alone(self) -> Iterator["Runtime"]:
        """A runtime for work that this rank does by itself. All ranks meet again at the end."""
        own = copy(self)
        own.fabric, own.rank, own.ranks = None, 0, 1
        with without_collectives():
            yield own
        if self.fabric:
            self.fabric.barrier()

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

    with allow_tf32(False):  # Fabric reads torch's old flag, which the caller may have upset
        return launch_ranks(device, launcher, nodes, devices, partial(_run, job, config))


def _run(job: Callable[[Runtime], T], config: RuntimeConfig, fabric: "Fabric | None") -> T:
    runtime = Runtime(config, fabric)
    kernels = _kernel_settings(runtime, config.deterministic)
    try:
        with progress.quiet_logging(runtime.rank > 0), kernels, runtime.cleanup:
            return job(runtime)
    except RuntimeError as error:
        if advice := _advice(error, config):
            raise FieldmarkError(advice) from error
        raise


def _advice(error: RuntimeError, config: RuntimeConfig) -> str | None:
    """A message for those of torch's errors that a setting can cure."""
    if is_out_of_memory(error):
        return (
            f"The device ran out of memory. Add --accumulate {2 * config.accumulate} (or more) to "
            "resume with the same batch size, or start again with --overwrite and a lower "
            "--batch-size or --size."
        )
    if found := re.match(r"(.+?) does not have a deterministic implementation", str(error)):
        return (
            f"This run needs {found[1]}, which PyTorch cannot repeat exactly on this device. "
            "Resume with --set deterministic=false, or with --device cpu."
        )
    # The base of the compiler's errors. Its module is slow to import, and loaded if it was used.
    dynamo = sys.modules.get("torch._dynamo.exc")
    if dynamo and isinstance(error, dynamo.ShortenTraceback):
        cause = " ".join(str(error).strip().partition("\n\n")[0].split())[:300].rstrip(".")
        return f"torch.compile failed: {cause}. Resume with --set compile=off."
    return None


def _can_build_kernels() -> bool:
    """Triton builds its launcher with a C compiler, against Python's headers."""
    has_compiler = any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    return bool(find_spec("triton")) and has_compiler and has_headers


@contextmanager
def _kernel_settings(runtime: Runtime, deterministic: bool) -> Iterator[None]:
    """Set torch's flags for a run. The caller gets them back after it, and its random state too."""
    device, cudnn = runtime.device, torch.backends.cudnn
    with ExitStack() as stack:
        if device.type == "cpu":
            stack.enter_context(keeping_freed_memory())
        stack.enter_context(torch_defaults())
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # older torch demands it
            stack.callback(
                torch.use_deterministic_algorithms,
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            torch.use_deterministic_algorithms(True)
        stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        # The benchmark picks kernels by timing them, so two runs may pick differently.
        cudnn.benchmark = not torch.are_deterministic_algorithms_enabled()
        stack.enter_context(allow_tf32(runtime.precision == "tf32"))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        yield


def _cluster(devices: int) -> tuple[str | None, int, int]:
    """The launcher that started this process, if any; the nodes; and the processes on each."""
    if torch.distributed.is_available() and torch.distributed.is_torchelastic_launched():
        per_node = int(os.environ["LOCAL_WORLD_SIZE"])
        return "torchrun", int(os.environ["WORLD_SIZE"]) // per_node, per_node
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))  # srun sets it; sbatch alone does not
    if tasks > 1:
        nodes = int(os.environ["SLURM_STEP_NUM_NODES"])
        # Such as "4(x2)", or "3,1" where the nodes differ.
        layout = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
        if tasks % nodes or len(set(re.sub(r"\(x\d+\)", "", layout).split(","))) > 1:
            raise FieldmarkError(
                f"srun spread {tasks} tasks unevenly over {nodes} nodes. Give it "
                "--ntasks-per-node in place of --ntasks."
            )
        return "srun", nodes, tasks // nodes
    return None, 1, devices
