"""Entropic optimal transport for many small problems at once."""

import math

import torch
from torch import Tensor

from fieldmark.parts.precision import full_precision

# exp(-cost / epsilon) does not fit float32, so the iterations run in rounds on a kernel that has
# absorbed the potentials so far. A scaling drifts by up to about exp(_DRIFT) in a round. An entry
# raised to exp(_FLOOR) therefore stays negligible, and products keep clear of slow denormals.
_DRIFT = 22.0
_FLOOR = -60.0
_LONGEST_ROUND = 10
_WARM_UP = (9, 3)  # multiples of epsilon: potentials travel much faster on a blurred problem
_CPU_CHUNK = 2**18  # entries: a kernel that stays in cache through a round
_GPU_CHUNK = 2**24


@full_precision
@torch.no_grad()
def sinkhorn(
    cost: Tensor,
    epsilon: float = 0.01,
    iterations: int = 200,
    tolerance: float = 1e-3,
    *,
    drop_solved: bool | None = None,
) -> Tensor:
    """The transport plans (..., n, m) between uniform marginals, without gradient.

    After two warm-up rounds of up to ten iterations, at most `iterations` run at `epsilon`. A
    problem stops after the first round whose last iteration moved its row potential by less than
    `tolerance` in L1. `drop_solved` spares the work on such problems and leaves the result as it
    is; it forces a device sync, so by default only a CPU does it.
    """
    if epsilon <= 0 or iterations < 1:
        raise ValueError(f"Sinkhorn needs epsilon > 0 and iterations >= 1: {epsilon, iterations}.")
    count, (rows, columns) = math.prod(cost.shape[:-2]), cost.shape[-2:]
    on_cpu = cost.device.type == "cpu"
    drop_solved = on_cpu if drop_solved is None else drop_solved
    chunk = max(1, (_CPU_CHUNK if on_cpu else _GPU_CHUNK) // (rows * columns))
    # One iteration changes a scaling by a factor of at most max(n, m).
    length = min(_LONGEST_ROUND, max(1, int(_DRIFT / math.log(max(rows, columns, 2)))))

    # Problems go last, so that every operation runs along contiguous memory.
    log_plan = cost.new_empty(rows, columns, count)
    costs = cost.reshape(count, rows, columns).permute(1, 2, 0)
    for source, target in zip(costs.split(chunk, 2), log_plan.split(chunk, 2), strict=True):
        target.copy_(_warm_start(source.contiguous() / -epsilon, length))

    everything = torch.arange(count, device=cost.device)
    unsolved = torch.ones_like(everything, dtype=torch.bool)
    log_u, log_v = cost.new_zeros(rows, count), cost.new_zeros(columns, count)
    for done in range(0, iterations, length):
        todo = everything[unsolved] if drop_solved else everything
        if len(todo) == 0:
            break
        for part in todo.split(chunk):
            log_kernel = _absorb(_take(log_plan, part), _take(log_u, part), _take(log_v, part))
            row_step, column_step, change = _round(log_kernel, min(length, iterations - done))
            live = unsolved[part]
            log_u.index_add_(1, part, row_step * live)
            log_v.index_add_(1, part, column_step * live)
            unsolved[part] = live & (epsilon * change >= tolerance)
    plan = _absorb(log_plan, log_u, log_v).clamp_min_(_FLOOR).exp_().div_(rows)
    return plan.permute(2, 0, 1).contiguous().view(cost.shape)


def _warm_start(log_kernel: Tensor, steps: int) -> Tensor:
    log_kernel -= log_kernel.amax(1, keepdim=True)
    log_kernel -= log_kernel.amax(0)  # every row and column of the kernel now holds a 1
    for blur in _WARM_UP:
        log_u, log_v, _ = _round(log_kernel / blur, steps)
        _absorb(log_kernel, log_u * blur, log_v * blur)
    return log_kernel


def _round(log_kernel: Tensor, steps: int) -> tuple[Tensor, Tensor, Tensor]:
    """Scale exp(log_kernel), (n, m, P), towards rows that sum to 1. Overwrites `log_kernel`.

    Gives log u (n, P), log v (m, P) and the L1 change of log u in the last iteration (P,).
    """
    rows, columns = log_kernel.shape[:2]
    kernel = log_kernel.clamp_min_(_FLOOR).exp_()
    product = torch.empty_like(kernel)
    u = previous = torch.ones_like(kernel[:, 0])
    v = torch.ones_like(kernel[0])
    for _ in range(steps):
        previous, u = u, torch.mul(kernel, v, out=product).sum(1).reciprocal_()
        v = torch.mul(kernel, u[:, None], out=product).sum(0).reciprocal_()
        if rows != columns:
            v *= rows / columns
    return u.log(), v.log(), (u / previous).log_().abs_().sum(0)


def _absorb(log_kernel: Tensor, log_u: Tensor, log_v: Tensor) -> Tensor:
    return log_kernel.add_(log_u[:, None]).add_(log_v)


def _take(whole: Tensor, problems: Tensor) -> Tensor:
    return whole.gather(-1, problems.expand(*whole.shape[:-1], -1))
