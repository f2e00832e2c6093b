"""Pretrained weights from the Hugging Face hub, cache first."""

from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import (
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.errors import RemoteEntryNotFoundError

from fieldmark.errors import FieldmarkError


def fetch(name: str, repository: str, filenames: Sequence[str]) -> Path:
    """The first of `filenames` in the cache, without a request; else the first on the hub."""
    for filename in filenames:
        if isinstance(cached := try_to_load_from_cache(repository, filename), str):
            return Path(cached)
    for filename in filenames:
        try:
            # Fails at once without a network, where the download would retry for a long time.
            get_hf_file_metadata(hf_hub_url(repository, filename))
            return Path(hf_hub_download(repository, filename))
        except RemoteEntryNotFoundError:
            continue
        except Exception as error:  # the hub's, its HTTP client's and the disk's share no base
            raise unavailable(name, repository, error) from error
    raise unavailable(name, repository, FileNotFoundError(f"it has no {filenames[0]}"))


def unavailable(name: str, source: str, error: Exception) -> FieldmarkError:
    cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return FieldmarkError(
        f"The weights of {name} are not cached and could not be downloaded from {source} "
        f"({cause}). Run once with network access, or give a weights file: "
        f"--backbone FILE --architecture {name}."
    )
