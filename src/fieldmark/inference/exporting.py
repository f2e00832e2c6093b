"""`fieldmark.export`."""

from os import PathLike
from pathlib import Path

from fieldmark import progress
from fieldmark.errors import FieldmarkError, require
from fieldmark.evaluation.calibration import COVERAGE, UNKNOWN_RATE
from fieldmark.inference.model import load
from fieldmark.inference.onnx_file import write_onnx
from fieldmark.inference.timm_folder import write_timm
from fieldmark.progress import logger
from fieldmark.runs.files import user_path


def export(
    model: str | PathLike[str],
    *,
    onnx: str | PathLike[str] | None = None,
    timm: str | PathLike[str] | None = None,
    coverage: float = COVERAGE,
    unknown_rate: float = UNKNOWN_RATE,
    quiet: bool = False,
) -> list[Path]:
    """Write a model for other runtimes. A file appears only once it has given PyTorch's outputs.

    Args:
        model: A run folder or its model.safetensors.
        onnx: The file for the whole classifier.
        timm: The folder for the backbone, which timm loads.
        coverage: How often the ONNX file's `candidates` should hold the true class.
        unknown_rate: How often it may flag a photo of a known class as `unknown`.
        quiet: Log nothing.

    Returns:
        The paths that were written.

    Example:
        >>> fieldmark.export("runs/moths", onnx="moths.onnx")
    """
    file, folder = (None if path is None else user_path(path) for path in (onnx, timm))
    targets = [path for path in (folder, file) if path]
    if not targets:
        raise FieldmarkError("Say what to write: --onnx FILE, --timm FOLDER, or both.")
    if file:
        require("onnx", "Exporting to ONNX", "onnx", "onnxruntime", "onnxscript")
        if file.exists() and not (file.is_file() and file.suffix.lower() == ".onnx"):
            raise FieldmarkError(f"{file} exists and is not an .onnx file. Give --onnx a new name.")
    if folder and folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise FieldmarkError(f"{folder} exists and is not an empty folder. Give --timm a new name.")
    loaded = load(model, device="cpu", coverage=coverage, unknown_rate=unknown_rate)
    with progress.quiet_logging(quiet):
        if folder:
            write_timm(folder, loaded.bundle)
            logger.info("timm loads the backbone and gives the same features.")
        if file:
            logger.info("Converting to ONNX.")
            gap = write_onnx(file, loaded.bundle)
            logger.info(f"ONNX Runtime gives PyTorch's outputs, to within {gap:.0e}.")
            for note in loaded.notes:
                logger.warning(f"Note: {note}")
    return targets
