"""From cells to work: checked, tied to their searches, and named by what decides their result."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from fieldmark.algorithms.registry import BUILT_IN
from fieldmark.config.run_config import RunConfig, resolve
from fieldmark.data.digests import FileDigest
from fieldmark.data.layouts import read_dataset
from fieldmark.engine.runtime import RuntimeConfig
from fieldmark.errors import FieldmarkError, require, truncate_list
from fieldmark.experiments.cells import Cell, Result, bare
from fieldmark.experiments.search import PARALLEL, Search, space_of
from fieldmark.experiments.sources import Source, digest, write_table
from fieldmark.experiments.store import Store, filed_as
from fieldmark.models.names import is_file_name
from fieldmark.options import field_names
from fieldmark.progress import logger

_COLUMNS = ("image_column", "label_column")
_NO_BEARING = {"data", "report", "score_test", "tensorboard", *field_names(RuntimeConfig)} - {
    "precision"
}


@dataclass(frozen=True, kw_only=True)
class Job:
    cell: Cell
    given: Mapping[str, Any]  # with full paths, for a worker in another folder
    resolved: RunConfig
    source: Source
    search: Search | None
    identity: Callable[[], Mapping[str, Any]]  # reads the test photos, which `tune` must not

    @property
    def method(self) -> str:
        return self.resolved.method_name

    @property
    def chosen(self) -> dict[str, Any]:
        best = self.search and self.search.best
        return best.values if best else {}

    @property
    def name(self) -> str:
        """Final once its search is done."""
        words = f"{self.method} {self.cell.amount} seed {self.cell.seed}"
        return filed_as(words, {**self.identity(), "chosen": self.chosen})

    def result(self, **measured: Any) -> Result:
        cell, trials = self.cell, self.search.finished if self.search else []
        return Result(
            arm=cell.arm,
            dataset=cell.dataset,
            amount=cell.amount,
            seed=cell.seed,
            method=self.method,
            chosen=self.chosen,
            trials=len(trials),
            tuning_seconds=sum(trial.seconds for trial in trials),
            **measured,
        )

    def stored(self, store: Store) -> Result | None:
        if self.search and not self.search.is_done:
            return None
        if self.search and not self.search.best:
            return self.result(error="Training diverged in every trial.", diverged=True)
        record = store.read(f"cells/{self.name}.json")
        return None if record is None else self.result(**record)


class Planner:
    """Refuses all that can be refused without loading a model, and writes nothing."""

    def __init__(self, store: Store, *, needs_test: bool = True, parallel: int = PARALLEL) -> None:
        self.store = store
        self.needs_test = needs_test
        self.parallel = parallel
        self._sources: dict[object, Source] = {}
        self._tables: dict[str, Source] = {}
        self._searches: dict[object, Search] = {}
        self._first_seeds: dict[object, int] = {}
        self._digest_of_file = cache(lambda path: FileDigest(path).hex)
        self._test = cache(self._read_test)
        self._test_notes: dict[str, None] = {}

    def jobs(self, cells: Sequence[Cell]) -> list[Job]:
        return [self._job(cell) for cell in cells]

    @property
    def notes(self) -> list[str]:
        of_sources = (source.note for source in self._sources.values() if source.note)
        return list(dict.fromkeys([*of_sources, *self._test_notes]))

    def write_tables(self) -> None:
        for name, source in self._tables.items():
            write_table(self.store.place(name), source.root, source.samples)

    def _job(self, cell: Cell) -> Job:
        cell = replace(cell, tests={name: Path(p).absolute() for name, p in cell.tests.items()})
        resolved = resolve(cell.settings)
        settings = resolved.data
        if resolved.runtime.devices > 1:
            raise FieldmarkError(
                "Each training of a study takes one device. Drop devices, and use several through "
                "--ray."
            )
        reading = (settings.data, settings.image_column, settings.label_column)
        if reading not in self._sources:
            self._sources[reading] = Source(settings, self.store.path, self.needs_test)
        source = self._sources[reading]
        has_val = bool(source.splits(settings).val)
        given = self._portable(cell.settings, resolved, source)
        tests = {name: self._checked_test(path, source) for name, path in cell.tests.items()}
        training = self._identity(given, source)

        search = None
        if cell.trials and space_of(given).names:
            if not has_val:
                raise FieldmarkError(
                    f"{cell} has no validation photos to tune on. Keep two or more photos a "
                    "class and a val_fraction above 0, or compare without --trials."
                )
            search = self._search(cell, given, source)
        return Job(
            cell=cell,
            given=given,
            resolved=resolved,
            source=source,
            search=search,
            identity=lambda: {**training, "test": source.test_digest, "tests": tests},
        )

    def _portable(
        self, given: Mapping[str, Any], resolved: RunConfig, source: Source
    ) -> dict[str, Any]:
        portable = {**given, "data": resolved.data.data, "backbone": resolved.model.backbone}
        if not isinstance(given.get("method"), type):
            portable["method"] = resolved.general.method
        if resolved.method is None:
            if not any(bare(key) == "use_validation" for key in given):
                portable["use_validation"] = False  # or it would train on more photos than the rest
            if "backbone" not in given:
                del portable["backbone"]  # the plan's to choose
        if source.note:
            table = f"splits/{filed_as('split', [source.training_digest, source.test_digest])}.csv"
            self._tables[table] = source
            portable = {key: value for key, value in portable.items() if key not in _COLUMNS}
            portable["data"] = str(self.store.path / table)
        return portable

    def _identity(self, given: Mapping[str, Any], source: Source) -> dict[str, Any]:
        """Values count as they are read, and files by their content."""
        resolved = resolve(given)
        read = {k.lower(): v for k, v in (resolved.settings() | asdict(resolved.options)).items()}
        identity = {key: read[key] for key in map(bare, given) if key not in _NO_BEARING}
        identity["photos"] = source.training_digest
        if is_file_name(resolved.model.backbone):
            identity["backbone"] = self._digest_of_file(Path(resolved.model.backbone))
        code = getattr(inspect.getmodule(resolved.method), "__file__", None)
        if resolved.general.method not in BUILT_IN and resolved.method and code:
            identity["method"] = [resolved.method.__qualname__, self._digest_of_file(Path(code))]
        return identity

    def _search(self, cell: Cell, given: Mapping[str, Any], source: Source) -> Search:
        require("research", "Tuning", "optuna")
        seed = self._first_seeds.setdefault((cell.arm, cell.dataset, cell.amount), cell.seed)
        given = {**given, "seed": seed}
        method = resolve(given).method_name
        space = space_of(given, cell.nonzero)
        identity = [self._identity(given, source), asdict(space), self.parallel]
        name = filed_as(f"{method} {cell.amount}", identity)
        if name not in self._searches:
            self._searches[name] = Search(
                name, given, cell.trials, self.parallel, self.store, cell.nonzero
            )
        return self._searches[name]

    def _checked_test(self, path: Path, source: Source) -> str:
        """Its digest, once its classes have been set against those that are trained."""
        fingerprint, classes = self._test(path)
        strangers = sorted(classes - source.classes)
        if len(strangers) == len(classes):
            raise FieldmarkError(
                f"No class of {path} ({truncate_list(strangers)}) is one of those trained on "
                f"({truncate_list(sorted(source.classes))}). Classes match by name: rename the "
                "labels."
            )
        if strangers:
            note = (
                f"{path.name} has classes that are not trained on: {truncate_list(strangers)}. "
                "Their photos count as wrong, which adds to the drop."
            )
            if note not in self._test_notes:
                self._test_notes[note] = None
                logger.warning(f"Note: {note}")
        return fingerprint

    def _read_test(self, path: Path) -> tuple[str, set[str]]:
        """Its digest, and the classes of the split that `evaluate` scores."""
        if self.store.path.resolve().is_relative_to(path.resolve()):
            raise FieldmarkError(
                f"{self.store.path} lies inside the data folder {path}, which fieldmark never "
                "writes to. Give --out a folder outside it."
            )
        dataset = read_dataset(path)
        splits = ("test", "val", "train")
        classes = ({s.label for s in dataset.samples if s.split == split} for split in splits)
        digests = {s.path: FileDigest(dataset.root / s.path).hex for s in dataset.samples}
        return digest(digests, dataset.samples), next(filter(None, classes), set())
