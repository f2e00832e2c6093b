"""The rungs of tuning, from the cheapest up, and the text that names a step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from fieldmark.errors import FieldmarkError

PLANNED = ("size", "decode_side", "blocks", "cached_views", "epochs")  # unless the user gives them

_LARGER = {"dinov2-small": "dinov2-base"}


@dataclass(frozen=True, kw_only=True)
class Rung:
    backbone: str
    size: int
    blocks: int
    cached_views: int
    epochs: range  # it is worth no fewer, and gains little from more

    @property
    def prefix(self) -> tuple[str, int, int]:
        """Rungs with equal prefixes share their cache."""
        return self.backbone, self.size, self.blocks


def rungs(backbone: str, size: int, pinned: Mapping[str, Any]) -> list[Rung]:
    """`pinned` is what the user gave; it holds on every rung."""
    rung = Rung(backbone=backbone, size=size, blocks=2, cached_views=1, epochs=range(2, 9))
    ladder = [
        rung,
        rung := replace(rung, cached_views=2, epochs=range(8, 12)),
        rung := replace(rung, cached_views=3, epochs=range(11, 17)),
        rung := replace(rung, size=round(1.44 * size)),
        rung := replace(rung, blocks=4, cached_views=4),
        replace(rung, backbone=_LARGER.get(backbone, backbone)),
    ]
    fixed = {
        key: pinned[key] for key in ("backbone", "size", "blocks", "cached_views") if key in pinned
    }
    if "epochs" in pinned:
        fixed["epochs"] = range(pinned["epochs"], pinned["epochs"] + 1)
    return list(dict.fromkeys(replace(rung, **fixed) for rung in ladder))


def write_step(method: str, **values: object) -> str:
    return " ".join([method, *(f"{key}={value}" for key, value in values.items())])


def read_step(text: str) -> dict[str, str]:
    method, *assignments = text.split() or [""]
    if not method or not all("=" in assignment for assignment in assignments):
        raise FieldmarkError(
            f"A step is METHOD KEY=VALUE ..., such as 'ce epochs=3', not '{text}'."
        )
    return {"method": method} | dict(assignment.split("=", 1) for assignment in assignments)
