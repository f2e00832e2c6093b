"""What can be said of a paper's table before any data is there: `--list` and `--dry-run`."""

from collections.abc import Mapping
from typing import Any

from fieldmark.data.names import pluralise
from fieldmark.experiments.grid import Cell
from fieldmark.experiments.reproduction.data_root import DataRoot, table_sets
from fieldmark.experiments.reproduction.figures import departure_notes, pivot, published_figure
from fieldmark.experiments.reproduction.paper_table import (
    PaperTable,
    RunSpec,
    load_table,
    table_names,
)
from fieldmark.reporting.tables import Table

# The settings that a paper's section on its experiments would state.
_PROTOCOL = (
    *("recipe", "backbone", "size", "rate", "shots", "val_fraction", "select"),
    *("epochs", "steps_per_epoch", "batch_size", "optimizer", "lr", "head_lr", "momentum"),
    *("weight_decay", "schedule", "milestones", "crop_area", "flip", "resize", "eval_crop"),
)


def list_tables() -> list[dict[str, Any]]:
    return [
        {"name": t.name, "title": t.title, "trainings": len(t.runs), "data": table_sets(t)}
        for t in map(load_table, table_names())
    ]


def preview(
    table: PaperTable, root: DataRoot, cells: Mapping[tuple[RunSpec, int], Cell], has_backbone: bool
) -> dict[str, Any]:
    """The keys that a dry run adds. `has_backbone`: the user has replaced the plan's weights."""
    protocol: dict[str, dict[str, list[Any]]] = {}
    from_hub: dict[str, None] = {}
    for (run, _), cell in cells.items():
        config, settings = cell.config, cell.config.settings()
        if run.weights and not has_backbone:
            settings["backbone"] = run.weights
        elif config.method and config.method.pretrained and not config.backbone.files:
            from_hub[config.backbone.name] = None
        settings["milestones"] = list(settings["milestones"])
        if settings["schedule"] != "step":
            settings["milestones"] = None
        of_data = protocol.setdefault(run.data, {key: [] for key in _PROTOCOL})
        for key, values in of_data.items():
            if settings[key] not in values:
                values.append(settings[key])
    return {
        "trainings": len(cells),
        "protocol": protocol,
        "published": [published_figure(entry) for entry in table.entries],
        "downloads": root.downloads,
        "hub_weights": list(from_hub),
    }


def describe_plan(report: Mapping[str, Any]) -> str:
    """A dry run's protocol, published figures and departures."""
    parts = [f"{report['title']}.\n", f"Protocol\n{_protocol_table(report['protocol']).terminal()}"]
    figures = report["published"]
    if any(printed := [figure["printed"] for figure in figures]):
        parts.append(f"Published figures\n{pivot(figures, printed, ()).terminal()}")
    else:
        parts.append("The paper prints no figures for this.\n")
    return "\n".join([*parts, *departure_notes(report)])


def describe_downloads(report: Mapping[str, Any], has_root: bool) -> str:
    absent = "absent" if has_root else "not looked for"
    rows = [(d["name"], d["source"], d["path"] or absent) for d in report["downloads"]]
    rows += [(name, "the Hugging Face Hub", "fetched if needed") for name in report["hub_weights"]]
    text = f"Downloads\n{Table(('What', 'From', 'Here'), rows).terminal()}"
    if report["estimate"] is None:
        text += (
            f"\n{pluralise(report['trainings'], 'training')}. To time them, unpack the downloads "
            "in one folder and give it as --data-root."
        )
    return text


def _protocol_table(protocol: Mapping[str, Mapping[str, list[Any]]]) -> Table:
    """Data sets with the same settings share a column."""
    keys = [key for key in _PROTOCOL if any(each[key] != [None] for each in protocol.values())]
    columns: dict[tuple[str, ...], list[str]] = {}
    for data, settings in protocol.items():
        column = tuple(", ".join(map(_shown, settings[key])) for key in keys)
        columns.setdefault(column, []).append(data)
    header = ["Setting", *(", ".join(names) for names in columns.values())]
    return Table(header, list(zip(keys, *columns, strict=True)))


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
