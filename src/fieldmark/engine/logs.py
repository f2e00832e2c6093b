"""Each epoch's figures for TensorBoard, through Fabric's logger."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_fabric.loggers import TensorBoardLogger


@contextmanager
def tensorboard(folder: Path) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yield what logs a row of the history. Nothing is written before the first."""
    logger = TensorBoardLogger(folder, name="tensorboard", version="")

    def log(row: dict[str, Any]) -> None:
        logger.log_metrics(dict(_numbers(row, row["stage"])), step=row["epoch"])

    try:
        yield log
    finally:
        logger.finalize("success")


def _numbers(values: dict[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}/{name}")
        elif isinstance(value, float):
            yield f"{prefix}/{name}", value
