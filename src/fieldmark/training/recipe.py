"""Settings that belong together."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Recipe:
    settings: Mapping[str, Any]
    methods: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # settings or options

    def values(self, method: str) -> dict[str, Any]:
        return {**self.settings, **self.methods.get(method, {})}
