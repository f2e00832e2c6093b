"""Chooses a labelling's encoder, and what it knows before the first label."""

import math
from collections.abc import Mapping
from contextlib import closing
from os import PathLike, fspath
from typing import Any

import torch
from torch import Tensor

from fieldmark.config.auto import TEXT_BACKBONE
from fieldmark.errors import FieldmarkError
from fieldmark.features.store import FeatureStore, make_key
from fieldmark.inference.embedding import open_encoder
from fieldmark.inference.model import Model, load
from fieldmark.labelling.classes import Classes
from fieldmark.labelling.learner import Prior
from fieldmark.models.loading import resolve_backbone
from fieldmark.models.names import canonical_name
from fieldmark.models.text import reads_text
from fieldmark.progress import logger
from fieldmark.training.class_names import ClassNames

DEFAULT_BACKBONE = "dinov2-small"


class Pretrained:
    """The encoder, with a model's head or the class names' as the prior.

    `options` are what opens it again: `model`, or else `backbone`, `architecture` and `size`.
    """

    def __init__(
        self, given: Mapping[str, Any], remembered: Mapping[str, Any], has_names: bool, device: str
    ) -> None:
        given = {name: value for name, value in given.items() if value is not None}
        if "model" in given and len(given) > 1:
            raise FieldmarkError(
                "A model has its own backbone and size. Give --model or --backbone, not both."
            )
        if "backbone" in given:
            given["backbone"] = canonical_name(fspath(given["backbone"]))
        # Settings such as the size belong to the backbone that they were given with.
        is_same = "model" not in given and given.get("backbone") in (
            None,
            remembered.get("backbone"),
        )
        self.options: dict[str, Any] = {**(remembered if is_same else {}), **given}
        self.model: Model | None = None
        self._rows: dict[str, tuple[Tensor, float]] = {}  # the prior's, by the name that was given
        if self.options.keys() & {"model", "backbone"}:
            try:
                self._open(device)
            except FieldmarkError as error:
                if given:
                    raise
                raise FieldmarkError(
                    f"The encoder that this labelling last used cannot be opened. {error} Any "
                    "--model or --backbone will do, and the labels stay."
                ) from error
            return
        if has_names:
            try:
                self.options["backbone"] = TEXT_BACKBONE
                self._open(device)
                return
            except FieldmarkError as error:
                logger.warning(f"Note: the names alone will give no guesses. {error}")
        self.options["backbone"] = DEFAULT_BACKBONE
        self._open(device)

    def read_names(self, descriptions: Mapping[str, str]) -> None:
        """Make the prior from class names, if the backbone has a text tower."""
        if self.model or not descriptions:
            return
        options = self.options
        info = resolve_backbone(
            options["backbone"], architecture=options.get("architecture"), size=options.get("size")
        )
        if not reads_text(architecture := info.spec.architecture):
            return
        keys = {name: make_key("name", architecture, text) for name, text in descriptions.items()}
        with closing(FeatureStore()) as store:
            rows = {name: row for name, key in keys.items() if (row := store.get(key)) is not None}
            if new := [name for name in keys if name not in rows]:
                weights = ClassNames(descriptions, are_needed=False).weights(architecture, new)
                if weights is not None:
                    rows |= dict(zip(new, weights.numpy(), strict=True))
                    store.update({keys[name]: rows[name] for name in new})
        self._rows = {name: (torch.from_numpy(row), 0.0) for name, row in rows.items()}
        if any(len(row) != self.width for row in rows.values()):  # as of a run with members
            self._rows = {}

    def prior(self, classes: Classes) -> Prior | None:
        """A row for each of today's classes. After a merge, the target's own row counts."""
        rows = {classes.find_given(name): row for name, row in self._rows.items()}
        rows |= {classes.ids[name]: row for name, row in self._rows.items() if name in classes.ids}
        if not rows.keys() & classes.names.keys():
            return None
        unknown = torch.zeros(self.width), -math.inf
        weights, biases = zip(*(rows.get(number, unknown) for number in classes.names), strict=True)
        return Prior(torch.stack(weights), torch.tensor(biases))

    def _open(self, device: str) -> None:
        source: Model | str | PathLike[str] = self.options.get("model") or self.options["backbone"]
        if "model" in self.options:
            source = self.model = (
                source if isinstance(source, Model) else load(source, device=device)
            )
            self.options["model"] = source.path and str(source.path)
            head, temperature = source.bundle.net.head, source.bundle.calibration.temperature
            weights = head.weight.detach().cpu().float() / temperature
            biases = head.bias.tolist() if head.bias is not None else [0.0] * len(weights)
            for name, weight, bias in zip(source.classes, weights, biases, strict=True):
                self._rows[name] = weight, bias / temperature
        architecture, size = self.options.get("architecture"), self.options.get("size")
        self.encoder, self.width = open_encoder(source, architecture, size, device)
