"""What the accuracy peers share: their options, fieldmark's own photos, and the records."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sklearn.metrics import accuracy_score, balanced_accuracy_score

from benchmarks import results
from fieldmark.config.settings import DataConfig
from fieldmark.data.dataset import Sample, Splits
from fieldmark.training.photos import drop_unreadable, read_photos, split_photos


@dataclass(frozen=True, kw_only=True)
class Draw:
    """A peer's run on the photos of `fieldmark train DATA --shots SHOTS --seed SEED`."""

    peer: str
    set: str
    shots: int | None
    seed: int
    root: Path
    splits: Splits

    @property
    def labelled(self) -> tuple[Sample, ...]:
        return self.splits.train + self.splits.val

    def paths(self, samples: Sequence[Sample]) -> list[Path]:
        return [self.root / sample.path for sample in samples]

    def save(
        self,
        predicted: Sequence[str],
        *,
        backbone: str,
        training_seconds: float | None,
        chosen: dict[str, Any],
    ) -> None:
        """Score a label for each test photo, and write the record. No peer sees the true ones."""
        labels = [sample.label for sample in self.splits.test]
        figures = {
            "peer": self.peer,
            "backbone": backbone,
            "set": self.set,
            "shots": self.shots,
            "seed": self.seed,
            "test": {
                "top1": accuracy_score(labels, predicted),
                "balanced": balanced_accuracy_score(labels, predicted),
            },
            "training_seconds": training_seconds,
            "counts": {"labelled": len(self.labelled), "test": len(labels)},
            "chosen": chosen,
        }
        results.save(record_name(self.peer, self.set, self.shots, self.seed), figures)


def record_name(peer: str, set_name: str, shots: int | None, seed: int) -> str:
    photos = "all" if shots is None else f"{shots}-shots"
    return f"peer-{peer}-{set_name}-{photos}-seed-{seed}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("work", type=Path, help="a folder for features and temporary files")
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--shots", type=int, help="labelled photos a class; by default, all")
    parser.add_argument("--seeds", type=int, nargs="+", help="0 1 2 with --shots, or else 0")


def pending(peer: str, arguments: argparse.Namespace) -> Iterator[Draw]:
    """Yield the draws that the command asks for and that have no record of this peer yet."""
    shots = arguments.shots
    seeds = arguments.seeds or ([0] if shots is None else [0, 1, 2])
    for data in arguments.data:
        name = data.name.lower()
        missing = [
            seed
            for seed in seeds
            if not (results.FOLDER / f"{record_name(peer, name, shots, seed)}.json").exists()
        ]
        if not missing:
            continue
        config = DataConfig(data=str(data), shots=shots)
        survey, dataset = read_photos(config, arguments.work)
        for seed in missing:
            splits, _ = drop_unreadable(split_photos(dataset, config, seed), survey, skip=False)
            if not splits.test:
                raise SystemExit(f"{data} has no test photos to score on.")
            root = dataset.root.resolve()
            yield Draw(peer=peer, set=name, shots=shots, seed=seed, root=root, splits=splits)
