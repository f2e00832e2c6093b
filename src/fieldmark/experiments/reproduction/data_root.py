"""Finding a plan's data sets and weights under the data root."""

from contextlib import suppress
from pathlib import Path

from fieldmark.data.dataset import Dataset
from fieldmark.data.files import listing
from fieldmark.data.layouts import read_dataset
from fieldmark.data.layouts.catalogue import BENCHMARKS
from fieldmark.errors import FieldmarkError, truncate_list
from fieldmark.experiments.reproduction.measures import SHIFTED, is_shifted
from fieldmark.experiments.reproduction.paper_table import PaperTable, read_toml


class DataRoot:
    """The `paths` and `weights` that a table needs, and the `downloads` that they come from.

    With `may_lack`, what is absent has None as its path in `downloads`. Otherwise all of it is
    refused at once.
    """

    def __init__(
        self, table: PaperTable, root: Path | None, needs_weights: bool, may_lack: bool = False
    ) -> None:
        if root and not root.is_dir() and (root.exists() or not may_lack):
            raise FieldmarkError(f"{root} is not a folder. Give --data-root the sets' folder.")
        root = root if root and root.is_dir() else None
        self.paths: dict[str, Path] = {}
        self.weights: dict[str, dict[str, str]] = {}  # the settings that load each
        self.downloads: list[dict[str, str | None]] = []
        self.departures: list[str] = []
        for name in table_sets(table):
            training_list = table.paper.get("data", {}).get(name, {}).get("list")
            if root and (path := _find(name, root, training_list)):
                self.paths[name] = path
                if path == root:
                    _check_alone(name, root)
            self._list(BENCHMARKS[name].title, BENCHMARKS[name].source, self.paths.get(name))
        known = read_toml("papers")["weights"]
        for name in dict.fromkeys(each.weights for each in table.runs if each.weights):
            place = f"weights/{known[name]['file']}"
            file = root / place if root and (root / place).is_file() else None
            if file:
                architecture = known[name]["architecture"]
                self.weights[name] = {"backbone": str(file), "architecture": architecture}
            if needs_weights:
                self._list(place, known[name]["source"], file)
        absent = [f"{d['name']} (from {d['source']})" for d in self.downloads if not d["path"]]
        self.is_complete = not absent
        if absent and not may_lack:
            raise FieldmarkError(
                f"{table.name} needs what {root} lacks: {'; '.join(absent)}. Put that there, or "
                "run a part of the table with --only."
            )

        datasets = {name: read_dataset(path) for name, path in self.paths.items()}
        for name, dataset in datasets.items():
            if dataset.layout != name:
                self.departures.append(_stand_in(name, dataset))
            self.departures += dataset.partial
        if SHIFTED in datasets:
            for name in (name for name in table.data if name in datasets):
                _check_shift(datasets[name], datasets[SHIFTED])

    def _list(self, name: str, source: str, path: Path | None) -> None:
        self.downloads.append({"name": name, "source": source, "path": str(path) if path else None})


def table_sets(table: PaperTable) -> list[str]:
    """Those that it trains on, and any that it only tests on."""
    return [*table.data, SHIFTED] if is_shifted(table) else table.data


def _find(name: str, root: Path, training_list: str | None) -> Path | None:
    """The official layout, in the root or one folder down; failing that, anything of that name."""
    below = [root / each for each, is_folder in listing(root) if is_folder]
    for folder in sorted([root, *below], key=lambda folder: folder.name != name):
        with suppress(PermissionError):
            if found := BENCHMARKS[name].find(folder):
                return found / (training_list or "")
    return root / name if (root / name).is_dir() else None


def _check_alone(name: str, root: Path) -> None:
    """A set that lies loose in the root cannot be told from its neighbours when it is read."""
    if others := [
        each.title for key, each in BENCHMARKS.items() if key != name and each.find(root)
    ]:
        raise FieldmarkError(
            f"The files of {BENCHMARKS[name].title} lie directly in {root}, beside "
            f"{truncate_list(others)}. Move them into a subfolder, such as {root / name}."
        )


def _stand_in(name: str, dataset: Dataset) -> str:
    classes = len({sample.label for sample in dataset.samples})
    return (
        f"{name} is not {BENCHMARKS[name].title} in its official layout: it was read as "
        f"{dataset.layout}, with {classes:,} classes and {len(dataset.samples):,} photos."
    )


def _check_shift(trained: Dataset, shifted: Dataset) -> None:
    """Otherwise the drop would measure something other than the backgrounds."""
    species = {sample.label for sample in shifted.samples if sample.split == "test"}
    if not species:
        raise FieldmarkError(
            f"{shifted.root} has no test photos, and its other splits show CUB's training birds. "
            f"{BENCHMARKS[SHIFTED].remedy}"
        )
    if unseen := sorted(species - {sample.label for sample in trained.samples}):
        raise FieldmarkError(
            f"{shifted.root} tests species that {trained.root} lacks: "
            f"{truncate_list(unseen, 3)}. Give both sets whole, or the same species of each."
        )
