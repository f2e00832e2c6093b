"""One step of a plan: fit, solve for the head, and score on held-out photos."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fieldmark.algorithms.protoreg_lp import ProtoRegLP
from fieldmark.data.dataset import Sample, Splits
from fieldmark.data.folds import cross_validation_splits, first_folds
from fieldmark.data.views import Preprocessing
from fieldmark.engine.loader import Loader
from fieldmark.evaluation.calibration import calibrate
from fieldmark.evaluation.ood import class_means
from fieldmark.inference.scoring import ModelOutputs
from fieldmark.models.backbone import Backbone
from fieldmark.models.net import Net
from fieldmark.training.assembly import Trained, Workshop
from fieldmark.training.auto.heads import (
    Fold,
    Labelled,
    Solver,
    choose_for_frozen,
    choose_for_tuned,
)
from fieldmark.training.auto.witnesses import choose_witnesses, softening
from fieldmark.training.request import Resolved
from fieldmark.training.results import Finished, HeldOut

# Held-out photos. A fold costs the frozen backbone next to nothing, and a tuning all its time.
_FOR_FROZEN, _FOR_TUNED = 2000, 100
_FINAL_RATE = 0.5  # of the tuning's rates


@dataclass(frozen=True, kw_only=True)
class Step:
    finished: Finished
    solver: Solver
    trained: Trained | None = None  # on the run's own split, with the head that it learnt


class _Continued(ProtoRegLP):
    """Goes on from a tuned head."""

    def prelude(self) -> None:  # type: ignore[override]
        return None


class Steps:
    def __init__(
        self, workshop: Workshop, splits: Splits, seed: int, balanced: bool, use_validation: bool
    ) -> None:
        self.workshop = workshop
        self.splits = splits
        self.classes = len(splits.classes)
        self.balanced = balanced
        self.use_validation = use_validation
        self.everything = replace(splits, train=splits.train + splits.val, val=())
        self.folds = (
            cross_validation_splits(splits, seed) if use_validation and splits.val else [splits]
        )
        self.tuning_folds = first_folds(self.folds, _FOR_TUNED)
        self.witnesses = choose_witnesses(splits, seed)

    def frozen(self, backbone: Backbone, resolved: Resolved) -> Step:
        wide = backbone.with_patches() or backbone
        assembly = self.workshop.assemble(resolved, wide, self.everything)
        assembly.prepare()
        photos = _encoded(assembly.loop.train, assembly.method.net)
        row = {sample: number for number, sample in enumerate(self.everything.train)}

        def take(samples: Sequence[Sample]) -> Labelled:
            rows = [row[sample] for sample in samples]
            return Labelled(photos.features[rows], photos.labels[rows])

        folds = [
            Fold(take(fold.train), take(fold.val), self.classes)
            for fold in first_folds(self.folds, _FOR_FROZEN)
        ]
        solver, held = Solver(width=backbone.dim, balanced=self.balanced), None
        if self.splits.val:
            widths = sorted({backbone.dim, wide.dim})
            solver, held = self.workshop.runtime.on_main(
                lambda: choose_for_frozen(folds, widths, self.balanced)
            )
        net = Net(backbone if solver.width == backbone.dim else wide, assembly.method.net.head)
        finished = self._finished(net, resolved, assembly.preprocessing, solver, folds[0], held)
        return Step(finished=finished, solver=solver)

    def tuned(self, load: Callable[[], tuple[Backbone, Resolved]], stage: str) -> Step:
        folds: list[Fold] = []
        first = None
        for number, splits in enumerate(self.tuning_folds, 1):
            backbone, resolved = load()
            assembly = self.workshop.assemble(resolved, backbone, splits)
            trained = assembly.fit(stage if first is None else f"{stage}-fold-{number}")
            net, loop = trained.method.net, assembly.loop
            val = _encoded(loop.val, net) if splits.val else None
            folds.append(Fold(_encoded(loop.train, net), val, self.classes, net.head))
            first = first or trained
        assert first is not None
        width = first.net.head.in_features
        solver, held = Solver(width=width, balanced=self.balanced, kind="learnt"), None
        if self.splits.val:
            solver, held = self.workshop.runtime.on_main(
                lambda: choose_for_tuned(folds, self.balanced)
            )
        finished = self._finished(
            first.net, first.resolved, first.preprocessing, solver, folds[0], held
        )
        finished = replace(
            finished, history=first.outcome.history, kept_epoch=first.outcome.kept_epoch
        )
        return Step(finished=finished, solver=solver, trained=first)

    def can_continue(self, step: Step) -> bool:
        is_protoreg = step.trained is not None and isinstance(step.trained.method, ProtoRegLP)
        return is_protoreg and self.use_validation and bool(self.splits.val)

    def continued(self, step: Step, epochs: int) -> tuple[Finished, list[dict[str, Any]]]:
        """Tune the step's backbone on, in place, on all photos but the witnesses."""
        assert step.trained is not None
        net, resolved = step.trained.net, step.trained.resolved
        settings = replace(
            resolved.settings,
            epochs=epochs,
            lr=_FINAL_RATE * resolved.settings.lr,
            head_lr=_FINAL_RATE * resolved.settings.head_lr,
        )
        resolved = replace(resolved, method=_Continued, settings=settings)
        others = tuple(sample for sample in self.everything.train if sample not in self.witnesses)
        splits = replace(self.everything, train=others)
        assembly = self.workshop.assemble(resolved, net.backbone, splits, net.head)
        history = assembly.fit("final").outcome.history
        photos, factor = _encoded(assembly.loop.train, assembly.method.net), 1.0
        if self.witnesses:
            splits = replace(splits, val=self.witnesses)
            unseen = self.workshop.assemble(resolved, net.backbone, splits, net.head).loop.val
            fold = Fold(photos, _encoded(unseen, assembly.method.net), self.classes, net.head)
            photos, factor = fold.joined(), self._softening(step, fold)
        head = step.solver.head(Fold(photos, None, self.classes, net.head), factor)
        prototypes = class_means(*photos, self.classes)
        return replace(step.finished, net=Net(net.backbone, head), prototypes=prototypes), history

    def _softening(self, step: Step, witnessed: Fold) -> float:
        held = step.finished.held_out
        assert held is not None
        before = held.logits[[self.splits.val.index(sample) for sample in self.witnesses]]
        after, temperature = step.solver.held_out([witnessed]).logits, calibrate(*held).temperature
        return softening(before / temperature, after / temperature)

    def _finished(
        self,
        net: Net,
        resolved: Resolved,
        preprocessing: Preprocessing,
        solver: Solver,
        own: Fold,
        held: HeldOut | None,
    ) -> Finished:
        """`own` is the run's own split, whose validation photos come first in `held`."""
        val, photos = None, own.train
        if held is not None and own.held is not None:
            features, labels = own.held
            val = ModelOutputs(held.logits[: len(labels)], features[:, : solver.width], labels)
            if self.use_validation:
                photos = own.joined()
        head = solver.head(Fold(photos, None, self.classes, own.learnt))
        return Finished(
            net=Net(net.backbone, head, net.neck),
            resolved=resolved,
            preprocessing=preprocessing,
            prototypes=class_means(*photos, self.classes)[:, : solver.width],
            val=val,
            held_out=held,
        )


def _encoded(feed: Loader, net: Net) -> Labelled:
    return Labelled(feed.encode(net.eval().features).cpu(), feed.labels.cpu())
