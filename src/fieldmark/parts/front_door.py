"""Concept-Tuning's neck: two attentions over the feature map, then an information bottleneck."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention, softplus

from fieldmark.parts.precision import full_precision

# The bottleneck's layers store their weights this many times too large and shrink their inputs to
# match. They then move more slowly; otherwise SGD diverges at rates that suit a linear head.
_DAMPING = 4


class PositionAttention(nn.Module):
    """The spatial mean of X + gamma * V(X) softmax(Q(X)'K(X))', for X of shape (B, d, hw)."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.query = nn.Linear(dim, max(1, dim // 8))
        self.key = nn.Linear(dim, max(1, dim // 8))
        self.value = nn.Linear(dim, dim)
        self.gamma = nn.Parameter(torch.zeros(1))

    def forward(self, positions: Tensor) -> Tensor:
        tokens = positions.mT  # (B, hw, d)
        weights = _attention_received(self.query(tokens), self.key(tokens))  # (B, hw)
        # The value layer is affine and the weights sum to 1, so it runs once, after the average.
        return positions.mean(2) + self.gamma * self.value((positions * weights[:, None]).sum(2))


class ChannelAttention(nn.Module):
    """The spatial mean of X + gamma * softmax(-XX') X, for X of shape (B, d, hw)."""

    def __init__(self) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.zeros(1))

    def forward(self, positions: Tensor) -> Tensor:
        return positions.mean(2) + self.gamma * _channel_attention_mean(positions)


class FrontDoor(nn.Module):
    """Map (B, dim, h, w) to the mean (B, out) of a Gaussian code. `config` rebuilds the module.

    The paper derives it from the front-door adjustment of causal inference, hence the name.
    Unless it is `damped`, its layers are ordinary ones with PyTorch's initialisation.
    """

    def __init__(
        self,
        dim: int,
        out: int = 512,
        hidden: int = 1024,
        merge: str = "concat",
        position: bool = True,
        channel: bool = True,
        damped: bool = True,
    ) -> None:
        super().__init__()
        if merge not in ("concat", "sum"):
            raise ValueError(f"merge must be 'concat' or 'sum', not {merge!r}.")
        if min(dim, out, hidden) < 1 or hidden % 2:
            raise ValueError(f"Widths must be positive and hidden even, not {dim, out, hidden}.")
        self.config: dict[str, Any] = {
            "dim": dim,
            "out": out,
            "hidden": hidden,
            "merge": merge,
            "position": position,
            "channel": channel,
        }
        self.position = PositionAttention(dim) if position else None
        self.channel = ChannelAttention() if channel else None
        self.hidden = nn.Linear(2 * dim, hidden) if merge == "concat" else None
        self.mean = nn.Linear(dim if self.hidden is None else hidden, out)
        self.spread = nn.Linear(self.mean.in_features, out)  # the std, before its softplus
        self.damping = _DAMPING if damped else 1
        self.sum_divisor = 2 * _DAMPING if damped else 1
        if damped:
            self._start_as_projection()
        else:
            self.config["damped"] = False  # only then, so that older readers can load the rest

    def forward(self, features: Tensor) -> Tensor:
        return self.mean(self._merged(features))

    def distribution(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The code's mean and standard deviation, for training."""
        merged = self._merged(features)
        return self.mean(merged), _deviation(self.spread(merged))

    def _merged(self, features: Tensor) -> Tensor:
        positions = features.flatten(2)
        by_position = positions.mean(2) if self.position is None else self.position(positions)
        by_channel = positions.mean(2) if self.channel is None else self.channel(positions)
        if self.hidden is None:
            return (by_position + by_channel) / self.sum_divisor
        joined = torch.cat([by_position, by_channel], 1)
        return self.hidden(joined / self.damping).relu() / self.damping

    @torch.no_grad()
    def _start_as_projection(self) -> None:
        """Make the mean an orthogonal map of the pooled feature, so that short runs learn too."""
        dim, out = self.config["dim"], self.config["out"]
        if self.hidden is None:
            self.mean.weight.copy_(_orthogonal(out, dim))
        else:
            half = self.hidden.out_features // 2
            first, second = _orthogonal(half, dim).repeat(1, 2) / 2, _orthogonal(out, half)
            self.hidden.weight.copy_(torch.cat([first, -first]))  # relu(x) - relu(-x) = x
            self.hidden.bias.zero_()
            self.mean.weight.copy_(torch.cat([second, -second], 1))
        for parameter in (self.mean.bias, self.spread.weight, self.spread.bias):
            parameter.zero_()


@full_precision
def bottleneck_kl(mean: Tensor, deviation: Tensor) -> Tensor:
    """The batch mean of KL(N(mean, deviation^2) || N(0, I)), for (B, out) inputs."""
    return (mean.square() + deviation.square() - 1 - 2 * deviation.log()).sum(1).mean() / 2


@full_precision
def _deviation(raw: Tensor) -> Tensor:
    return softplus(raw - 5).clamp_min(1e-12)  # its logarithm stays finite


@full_precision
def _attention_received(queries: Tensor, keys: Tensor) -> Tensor:
    return (queries @ keys.mT).softmax(2).mean(1)


@full_precision
def _channel_attention_mean(positions: Tensor) -> Tensor:
    # The fused kernels never store the d x d matrix; on a GPU they want a multiple of 8 columns.
    count = positions.shape[2]
    rows = pad(positions, (0, -count % 8)).contiguous()[:, None]
    return scaled_dot_product_attention(-rows, rows, rows, scale=1.0)[:, 0].sum(2) / count


def _orthogonal(rows: int, columns: int) -> Tensor:
    return nn.init.orthogonal_(torch.empty(rows, columns), gain=_DAMPING)
