"""Probe, then fine-tune."""

from dataclasses import dataclass, replace
from typing import ClassVar

from fieldmark.algorithms.base import Method
from fieldmark.algorithms.ce import CE
from fieldmark.algorithms.probe import Probe, ProbeOptions
from fieldmark.options import option


@dataclass(frozen=True, kw_only=True)
class LPFTOptions(ProbeOptions):
    probe_epochs: int = option(15, "the longest probe, with probe_solver=epochs", at_least=1)


class LPFT(CE):
    """Fit a probe first, then fine-tune from its head.

    Kumar et al., "Fine-Tuning can Distort Pretrained Features and Underperform
    Out-of-Distribution", ICLR 2022.
    """

    Options: ClassVar[type[LPFTOptions]] = LPFTOptions

    def prelude(self) -> Method:
        return Probe(self.net, self.options, replace(self.task, epochs=self.options.probe_epochs))
