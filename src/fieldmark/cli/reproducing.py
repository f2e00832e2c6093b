"""`reproduce`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import fieldmark
from fieldmark.cli import common
from fieldmark.cli.common import parse_settings, with_arguments
from fieldmark.errors import FieldmarkError


def reproduce(
    table: Annotated[str | None, Argument(help="A name from --list: protoreg-table-1.")] = None,
    data_root: Annotated[Path | None, Option(help="The folder of the unpacked sets.")] = None,
    out: Annotated[Path | None, Option(help="The study's folder. Tables may share it.")] = None,
    show_list: Annotated[bool, Option("--list", help="Show every table and ablation.")] = False,
    only: Annotated[
        list[str] | None,
        Option(metavar="NAMES", help="Only these rows or columns: ce,protoreg. Repeat to narrow."),
    ] = None,
    scale: Annotated[float, Option(help="The share of each training's length to run.")] = 1.0,
    seeds: common.Seeds = 1,
    trials: Annotated[int, Option(help="Tuning trials for each method's options.")] = 0,
    backbone: Annotated[str | None, Option(help="Other weights than the paper's.")] = None,
    size: Annotated[int | None, Option(help="The input's side in pixels, in place of 224.")] = None,
    assignments: common.Assignments = None,
    device: common.Device = None,
    ray: common.Ray = None,
    dry_run: common.DryRun = False,
    quiet: common.Quiet = False,
    as_json: common.AsJson = False,
) -> None:
    """Run a table of the papers, ours beside theirs. Run again, it resumes."""
    if show_list:
        _print_plans(as_json)
        return
    if table is None or data_root is None or out is None:
        raise FieldmarkError(
            "Give a table, --data-root and --out. `fieldmark reproduce --list` shows the tables."
        )
    settings = parse_settings(assignments, backbone=backbone, size=size, device=device)
    own: dict[str, Any] = {"only": only or (), "scale": scale, "seeds": seeds, "trials": trials}
    own |= {"table": table, "data_root": data_root, "ray": ray, "dry_run": dry_run}
    settings = with_arguments(settings, **own)
    report = fieldmark.reproduce(out=out, quiet=quiet, **settings)
    print(json.dumps(report) if as_json else _described(report, out))
    if failed := sum(figure["state"] == "failed" for figure in report.get("figures", ())):
        raise FieldmarkError(
            f"{failed} of {len(report['figures'])} figures lack a training that failed; "
            f"{out / report['plan']}.md says why. Mend the cause and run again: what is finished "
            "is kept."
        )


def _described(report: dict[str, Any], out: Path) -> str:
    from fieldmark.experiments.dry_run import describe_estimate
    from fieldmark.experiments.reproduction.figures import departure_notes, table_of

    if "estimate" in report:
        estimate = describe_estimate(report["estimate"])
        return "\n".join([f"{report['title']}.", *departure_notes(report), estimate])
    files = f"Table: {out / report['plan']}.md, beside .csv, .tex and .json"
    return f"{table_of(report).terminal()}\n{files}"


def _print_plans(as_json: bool) -> None:
    from fieldmark.experiments.reproduction.paper_table import list_tables
    from fieldmark.reporting.tables import Table

    plans = list_tables()
    rows = [(p["name"], str(p["trainings"]), p["title"].partition(": ")[2]) for p in plans]
    table = Table(("Name", "Trainings", "Shows"), rows)
    print(json.dumps(plans) if as_json else table.terminal().rstrip())


COMMANDS = (reproduce,)
