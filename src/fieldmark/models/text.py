"""The text tower of a vision-language backbone, which turns class names into features."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fieldmark import progress
from fieldmark.errors import FieldmarkError, require
from fieldmark.models import hub
from fieldmark.models.cards import find_card
from fieldmark.models.names import describe
from fieldmark.models.weights import read_state_dict

_BATCH_SIZE = 32
_FILES = (hub.CONFIG, "tokenizer.json", "model.safetensors")


def reads_text(architecture: str) -> bool:
    """Whether a canonical architecture has a text tower that `encode_texts` can use."""
    return find_card(architecture).text_tokens > 0


def encode_texts(architecture: str, texts: Sequence[str]) -> Tensor:
    """Embed texts in the space of the architecture's pretrained image features.

    Args:
        architecture: A canonical name for which `reads_text` is true.
        texts: They are lower-cased, and cut to the tower's input length.

    Returns:
        A float32 tensor of shape (len(texts), dim) on the CPU, with rows of unit length.

    Raises:
        FieldmarkError: If there is no text tower, or its files cannot be downloaded.

    Example:
        >>> encode_texts("siglip2-base", ["a photo of a jay.", "a photo of a rook."]).shape
        torch.Size([2, 768])
    """
    config_file, tokenizer_file, weights_file = _fetch(architecture)
    token_ids = _tokenize(tokenizer_file, texts, find_card(architecture).text_tokens)
    tower = _load_tower(config_file, weights_file)
    features = torch.empty(len(texts), tower.config.projection_size, dtype=torch.float32)
    with torch.no_grad(), progress.bar("Reading class names", len(texts)) as advance:
        for start in range(0, len(texts), _BATCH_SIZE):
            batch = torch.tensor(token_ids[start : start + _BATCH_SIZE])
            # The tower's own positions are in no weights file, so they stay on the meta device.
            positions = torch.arange(batch.shape[1])[None]
            # SigLIP was trained without an attention mask, and pools the last padding token.
            output = tower(input_ids=batch, position_ids=positions)
            features[start : start + _BATCH_SIZE] = output.pooler_output
            advance(len(batch))
    return normalize(features, dim=1)


def _fetch(architecture: str) -> list[Path]:
    if not (reads_text(architecture) and (repository := describe(architecture).repository)):
        raise FieldmarkError(f"{architecture} cannot read text. Use --backbone siglip2-base.")
    require("", "Reading class names", "tokenizers", "transformers")
    try:
        return [hub.fetch(architecture, repository, [filename]) for filename in _FILES]
    except FieldmarkError as error:  # its remedy, a local weights file, brings no text tower
        raise FieldmarkError(
            f"The text encoder of {architecture} is not cached and could not be downloaded from "
            f"{repository} ({hub.short_cause(error.__cause__ or error)}). "
            "Run once with network access."
        ) from error


def _tokenize(file: Path, texts: Sequence[str], length: int) -> list[list[int]]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(file))
    tokenizer.encode_special_tokens = True  # "<eos>" in a name is text
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length, pad_id=tokenizer.token_to_id("<pad>"))
    # `encode_batch` would start threads, which make tokenizers warn at each later fork.
    return [tokenizer.encode(text.lower()).ids for text in texts]


def _load_tower(config_file: Path, weights_file: Path) -> Any:
    from transformers import SiglipConfig, SiglipTextModel  # takes seconds

    with torch.device("meta"):  # no memory and no random draws for weights that are replaced
        tower = SiglipTextModel(SiglipConfig.from_json_file(config_file).text_config)
    weights = read_state_dict(weights_file, dropped=r"(?!text_model\.)")
    # Assigned tensors stay memory-mapped, so most of the token embedding is never read.
    tower.load_state_dict(
        {key.removeprefix("text_model."): value for key, value in weights.items()}, assign=True
    )
    return tower.eval()
