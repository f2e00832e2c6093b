"""Each epoch's figures for TensorBoard, through Fabric's logger."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning_fabric.loggers import TensorBoardLogger

from fieldmark.progress import Callback


class TensorBoard(Callback):
    """Logs the history to `folder`/tensorboard. Nothing is written before its first row."""

    def __init__(self, folder: Path) -> None:
        self.logger = TensorBoardLogger(folder, name="tensorboard", version="")

    def on_epoch_end(self, row: dict[str, Any]) -> None:
        self.logger.log_metrics(dict(_numbers(row, row["stage"])), step=row["epoch"])

    def close(self) -> None:
        self.logger.finalize("success")


def _numbers(values: dict[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}/{name}")
        elif isinstance(value, float):
            yield f"{prefix}/{name}", value
