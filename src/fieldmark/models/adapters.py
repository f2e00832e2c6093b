"""Which of a backbone's weights are trained. An adapter combines with any method's loss."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from fieldmark.errors import FieldmarkError
from fieldmark.models.backbone import Backbone


@dataclass(frozen=True)
class Adapter:
    """Makes a backbone trainable, and afterwards plain again.

    If `blocks` is a number, all that lies below that many top blocks must stay frozen and
    unchanged, since its output may be cached.
    """

    blocks: int | Literal["all"]
    defaults: ClassVar[Mapping[str, Any]] = {}  # run settings in place of the recipe's

    def __post_init__(self) -> None:
        """Refuse a `blocks` that the adapter cannot work with."""

    def apply(self, backbone: Backbone) -> None:
        """Freeze or add weights, in place, before the method is built."""

    def merge(self, backbone: Backbone) -> None:
        """Fold any added weights into the backbone's own, so that the model file stays plain."""


class AllLayers(Adapter):
    """Train every weight."""

    defaults: ClassVar = {"blocks": "all"}

    def __post_init__(self) -> None:
        if self.blocks != "all":
            raise FieldmarkError(f"adapter=all trains every layer, but blocks is {self.blocks}.")


class TopBlocks(Adapter):
    """Train the top blocks and the layers after them."""

    def __post_init__(self) -> None:
        if self.blocks == "all":
            raise FieldmarkError("adapter=top-blocks needs their number, such as --set blocks=2.")

    def apply(self, backbone: Backbone) -> None:
        backbone.freeze(int(self.blocks))


ADAPTERS: dict[str, type[Adapter]] = {"all": AllLayers, "top-blocks": TopBlocks}
