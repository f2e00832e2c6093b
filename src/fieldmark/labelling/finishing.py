"""Training on a labelling's labels.csv, and finding that model again."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fieldmark.data.digests import json_digest
from fieldmark.data.layouts.records import write_once
from fieldmark.errors import FieldmarkError, truncate_list
from fieldmark.labelling.session import Session
from fieldmark.models.loading import resolve_backbone
from fieldmark.models.text import reads_text
from fieldmark.progress import Callback, logger
from fieldmark.runs.config_file import read_config
from fieldmark.runs.folder import CONFIG, METRICS, MODEL
from fieldmark.runs.run import Run

RUN = "run"
_ENCODER = ("backbone", "architecture", "size")


def train_on_labels(
    session: Session, out: Path | None, callback: Callback | None, given: Mapping[str, Any]
) -> Run:
    """Train with the labelling's encoder, device and seed, unless the settings say otherwise."""
    from fieldmark.training.api import train  # the page starts sooner without the engine

    out, settings = out or session.out / RUN, {k: v for k, v in given.items() if v is not None}
    if "data" in settings:
        raise FieldmarkError("A labelling trains on its own labels. Leave `data` out.")
    session.check_apart(out, "`out`")
    session.write_table()
    step, entries = session.entries()
    labelled = {entry.label for entry in entries if entry.split in (None, "train")}
    if len(labelled) < 2:
        found = f"only '{min(labelled)}' has any" if labelled else "none has any"
        raise FieldmarkError(
            f"Training needs labelled photos of at least two classes, and in {session.out} "
            f"{found}. Label some more."
        )
    if "config" not in settings:
        if not settings.keys() & {"backbone", "backbones", "recipe"}:
            settings = _encoder(session, out) | settings
        settings = {"device": session.device, "seed": session.seed} | settings
        if "classes" not in settings:
            settings["classes"] = _class_list(session, out, labelled, settings)
    defaults = {"overwrite": _is_own(session, out), "skip_unreadable": True}
    run = train(session.table.path, out, callback=callback, **(defaults | settings))
    with session.lock:
        session.check_open()
        # Relative inside the folder, which may be moved as a whole.
        path = out.relative_to(session.out) if out.is_relative_to(session.out) else out
        session.store.database.remember(RUN, {"path": str(path), "step": step})
    return run


def trained_run(session: Session) -> tuple[Path, int] | None:
    """The run that was trained last, and the step whose class names it has."""
    with session.lock:
        last = session.store.database.setting(RUN, {"path": RUN, "step": 0})
    folder = session.out / last["path"]
    is_whole = (folder / MODEL).is_file() and (folder / METRICS).is_file()
    return (folder, last["step"]) if is_whole else None


def _is_own(session: Session, out: Path) -> bool:
    """Whether a run there may be replaced: it is in the usual place, or has these labels."""
    if out == session.out / RUN:
        return True
    data = (out / CONFIG).is_file() and read_config(out / CONFIG).get("data")
    return isinstance(data, str) and (out / data).resolve() == session.table.path.resolve()


def _encoder(session: Session, out: Path) -> dict[str, Any]:
    """The settings for the backbone whose features are stored already."""
    options = session.encoding.options
    if model := options.get("model"):
        if not Path(model).resolve().is_relative_to(out.resolve()):
            return {"backbone": model}
        options = read_config(out / CONFIG)  # a run cannot start from the model that it replaces
    return {key: options[key] for key in _ENCODER if options.get(key) not in (None, "none")}


def _class_list(
    session: Session, out: Path, labelled: set[str], settings: Mapping[str, Any]
) -> Path | None:
    """A table of all classes with their descriptions, if the run can learn from names."""
    with session.lock:
        history, given = session.store.history, session.store.database.setting("descriptions", {})
    if not _learns_names(settings):
        if without := [name for name in history.ids if name not in labelled]:
            logger.warning(
                f"Note: the model will lack {truncate_list(without)}: label some photos."
            )
        return None
    described = {history.find_given(name): text for name, text in given.items() if text != name}
    rows = [(name, described.get(number, "")) for number, name in history.names.items()]
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows([("label", "description"), *rows])
    path = out / "data" / f"classes-{json_digest(rows)[:12]}.csv"
    write_once(path, text.getvalue().encode())
    return path


def _learns_names(settings: Mapping[str, Any]) -> bool:
    if settings.get("method", "auto") != "auto" or "backbone" not in settings:
        return False
    info = resolve_backbone(str(settings["backbone"]), architecture=settings.get("architecture"))
    return reads_text(info.spec.architecture) and settings.get("use_names", True)
