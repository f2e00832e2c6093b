"""`embed`: the features of any number of photos, as a Parquet file."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fieldmark import progress
from fieldmark.data.boxes import PhotoRef
from fieldmark.data.names import pluralise
from fieldmark.data.threads import batched
from fieldmark.data.views import Preprocessing, default_decode_side
from fieldmark.errors import FieldmarkError, require
from fieldmark.features.encoder import Encoder
from fieldmark.inference.model import Model, Reading, load, read_photos
from fieldmark.inference.sources import Photo
from fieldmark.models.devices import choose_device
from fieldmark.models.loading import load_backbone, resolve_backbone
from fieldmark.models.weights import read_header
from fieldmark.options import field_names, parse_options
from fieldmark.progress import logger
from fieldmark.runs.files import check_outside, user_path
from fieldmark.runs.folder import IDENTITY, MODEL
from fieldmark.runs.protected import check_replaceable, replacing

FORMAT = 1
_KIND = "table of embeddings"
_ROW_GROUP = 2048  # rows that wait in memory

_Row = tuple[PhotoRef | None, Tensor]


def embed(
    model: Model | str | PathLike[str],
    photos: Photo | Iterable[Photo],
    out: str | PathLike[str],
    *,
    architecture: str | None = None,
    size: int | None = None,
    skip_unreadable: bool = False,
    device: str = "auto",
    quiet: bool = False,
    **reading: Unpack[Reading],
) -> Path:
    """Write a Parquet file with `path`, `embedding` and `box` for each photo, in constant memory.

    Args:
        model: A loaded model, a run folder, its model.safetensors, or a backbone's name.
        photos: As for `Model.predict`.
        out: The .parquet file. Only an unchanged file that `embed` wrote is replaced.
        architecture: The model that a plain weights file is for.
        size: The side of a backbone's input, in pixels.
        skip_unreadable: Raise no error for photos that cannot be read.
        device: auto, cpu, mps, cuda or cuda:N.
        quiet: Log nothing.
        **reading: As for `Model.predict`.

    Returns:
        The file. Each embedding has length 1.

    Raises:
        FieldmarkError: If a photo cannot be read. The others are written, unless that would
            replace an earlier file.

    Example:
        >>> pandas.read_parquet(fieldmark.embed("dinov2-small", "archive/", "archive.parquet"))
    """
    require("tables", "Writing Parquet", "pyarrow")
    path = _checked_target(user_path(out), photos)
    with progress.quiet_logging(quiet):
        encoder, width = open_encoder(model, architecture, size, device)
        failures = 0

        def rows() -> Iterator[_Row]:
            nonlocal failures
            with progress.bar("Embedding", lambda: None) as advance:
                for photo, row in encoder.stream(read_photos(photos, reading)):
                    if isinstance(row, FieldmarkError):
                        failures += 1
                        logger.warning(str(row))
                    else:
                        yield photo, row
                    advance(1)

        with replacing(path, _KIND) as partial:
            count = _write(partial, rows(), width)
            if not count:
                raise FieldmarkError(f"No photo could be read, so {path} was not written.")
            if failures and not skip_unreadable and path.exists():
                raise FieldmarkError(
                    f"{failures:,} of the paths could not be read, so the earlier {path} is kept. "
                    "Add --skip-unreadable to replace it."
                )
        logger.info(f"Wrote {pluralise(count, 'embedding')} of {width:,} numbers to {path}.")
    if failures and not skip_unreadable:
        raise FieldmarkError(
            f"{failures:,} of the paths could not be read; the rest are in {path}."
        )
    return path


def _checked_target(out: Path, photos: Any) -> Path:
    if out.suffix.lower() != ".parquet":
        raise FieldmarkError(f"{out} would hold Parquet. Give --out a name that ends in .parquet.")
    for each in photos if isinstance(photos, list | tuple) else [photos]:
        if isinstance(each, str | PathLike):
            check_outside(out, user_path(each))
    check_replaceable(out, _KIND)
    return out


def open_encoder(
    model: Model | str | PathLike[str], architecture: str | None, size: int | None, device: str
) -> tuple[Encoder, int]:
    """The encoder of a trained model or of a bare backbone, and the length of its rows."""
    if not isinstance(model, Model) and not _is_model(user_path(model)):
        name = fspath(model)
        info = resolve_backbone(name, architecture=architecture, size=size)
        backbone = load_backbone(name, architecture=architecture, size=size)
        # Training's defaults, so that both can use the same stored features.
        view = {"resize": "squash", "eval_crop": 1.0, **asdict(info.inputs), **info.recipe}
        view = {"decode_side": default_decode_side(info.inputs.size), **view}
        known = {key: view[key] for key in field_names(Preprocessing) if key in view}
        preprocessing = parse_options(Preprocessing, known)
        return Encoder.for_backbone(backbone, preprocessing, choose_device(device)), backbone.dim
    if architecture or size:
        raise FieldmarkError("A trained model has its own architecture and size. Leave them out.")
    loaded = model if isinstance(model, Model) else load(model, device=device)
    return loaded.encoder, loaded.bundle.net.head.in_features


def _is_model(path: Path) -> bool:
    if path.is_dir():
        return (path / IDENTITY).exists() or bool(read_header(path / MODEL))
    return bool(read_header(path))


def _write(path: Path, rows: Iterable[_Row], width: int) -> int:
    """Return how many rows were written."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    columns = {
        "path": pa.string(),
        "embedding": pa.list_(pa.float32(), width),
        "box": pa.list_(pa.float64()),
    }
    schema, count = pa.schema(columns, metadata={"fieldmark_format": str(FORMAT)}), 0
    with path.open("wb") as file, ParquetWriter(file, schema, use_dictionary=False) as writer:
        for batch in batched(rows, _ROW_GROUP):
            photos, features = zip(*batch, strict=True)
            values = normalize(torch.stack(features)).numpy().ravel()
            # Parquet's text is UTF-8, which a file's name need not be.
            names = [each and str(each.path).encode(errors="backslashreplace") for each in photos]
            boxes = [list(each.box) if each and each.box else None for each in photos]
            embeddings = pa.FixedSizeListArray.from_arrays(values, width)
            writer.write_table(pa.table([names, embeddings, boxes], schema=schema))
            count += len(batch)
    return count
