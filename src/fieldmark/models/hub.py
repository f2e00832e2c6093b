"""Pretrained weights from the Hugging Face hub, cache first."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import Any

from huggingface_hub import (
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    metadata_load,
    try_to_load_from_cache,
)
from huggingface_hub.errors import GatedRepoError, RemoteEntryNotFoundError

from fieldmark.errors import FieldmarkError
from fieldmark.models.names import HUB
from fieldmark.progress import logger

WEIGHTS = ("model.safetensors", "pytorch_model.bin")
CONFIG, _CARD = "config.json", "README.md"
_MIN_LOGGED_BYTES = 1_000_000

_download_times: list[float] = []


def download_seconds() -> float:
    """The wall time that this process has spent in downloads, failed ones included."""
    return float(sum(_download_times))


@contextmanager
def timed_download() -> Iterator[None]:
    """Add the block's wall time to `download_seconds`."""
    start = monotonic()
    try:
        yield
    finally:
        _download_times.append(monotonic() - start)


def find_cached(repository: str, filenames: Sequence[str]) -> Path | None:
    """The first of `filenames` in the cache. Makes no request."""
    for filename in filenames:
        if isinstance(cached := try_to_load_from_cache(repository, filename), str):
            return Path(cached)
    return None


def fetch(name: str, repository: str, filenames: Sequence[str]) -> Path:
    """The first of `filenames` in the cache, without a request; else the first on the hub."""
    if cached := find_cached(repository, filenames):
        return cached
    for filename in filenames:
        try:
            with timed_download():
                # Fails at once without a network, where the download would retry for a long time.
                size = get_hf_file_metadata(hf_hub_url(repository, filename)).size
                if size and size >= _MIN_LOGGED_BYTES:
                    what = name if filename in WEIGHTS else f"{filename} of {name}"
                    logger.info(f"Downloading {what} ({_format_size(size)}) from {repository}.")
                return Path(hf_hub_download(repository, filename))
        except RemoteEntryNotFoundError:
            continue
        except Exception as error:  # the hub's, its HTTP client's and the disk's share no base
            raise unavailable(name, repository, error) from error
    raise unavailable(name, repository, FileNotFoundError(f"it has no {filenames[0]}"))


def _format_size(size: int) -> str:
    megabytes = round(size / 1e6)
    return f"{megabytes} MB" if megabytes < 1000 else f"{size / 1e9:.1f} GB"


def fetch_config(name: str, repository: str) -> Path:
    """A repository's config. The first download also brings its model card, for the licence."""
    is_new = not find_cached(repository, [CONFIG])
    path = fetch(name, repository, [CONFIG])
    if is_new:
        with suppress(FieldmarkError):  # it need not have one
            fetch(name, repository, [_CARD])
    return path


def card_licence(repository: str) -> str | None:
    """The licence in the cached model card, if it states one."""
    if path := find_cached(repository, [_CARD]):
        with suppress(Exception):  # YAML's errors, or a header that is no table
            card = metadata_load(path) or {}
            return str(card.get("license_name") or card["license"])
    return None


def origin(repository: str, licence: str | None) -> dict[str, Any]:
    """The record of a download, with the commit that the cache serves."""
    folder = Path(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"
    head = folder / "refs" / "main"
    revision = head.read_text(encoding="utf-8").strip() if head.is_file() else None
    return {"repository": repository, "revision": revision, "licence": licence}


def is_non_commercial(licence: str) -> bool:
    """Judged by its name. The last two are research licences of weights in timm."""
    return bool(re.search(r"\bnc\b|non-?commercial|apple-amlr|seer-license", licence.lower()))


def unavailable(name: str, source: str, error: Exception) -> FieldmarkError:
    if isinstance(error, GatedRepoError):
        return FieldmarkError(
            f"The weights of {name} are in a gated repository. Ask for access on the Hugging Face "
            f"page of {source}, then log in with `hf auth login` or set HF_TOKEN."
        )
    local = (
        "a copy of the repository: --backbone local-dir:FOLDER"
        if name.startswith(HUB)
        else f"a weights file: --backbone FILE --architecture {name}"
    )
    return FieldmarkError(
        f"The weights of {name} are not cached and could not be downloaded from {source} "
        f"({short_cause(error)}). Run once with network access, or give {local}."
    )


def short_cause(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
