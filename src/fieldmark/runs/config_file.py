"""config.toml: run settings at the top, the method's options under [options]."""

import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fieldmark.errors import FieldmarkError
from fieldmark.runs.files import check_format

FORMAT = 1
MAX_BYTES = 1_000_000


def read_config(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise FieldmarkError(f"{path} is over {MAX_BYTES:,} bytes, too large for a config.")
        config = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise FieldmarkError(f"Cannot read the config {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise FieldmarkError(f"The config {path} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise FieldmarkError(
            f"The config {path} is not valid TOML: {error}. Write lines such as epochs = 10, "
            "with text and Windows paths in single quotes."
        ) from None
    if "format" in config:  # fieldmark wrote it, perhaps before these settings existed
        config.setdefault("duplicate_search", "thumbnail")
        config.setdefault("boxes", "off")
        config.setdefault("method_defaults", "0.1.0")
    check_format(path, config.pop("format", FORMAT), FORMAT)
    return config


def inherited_settings(path: Path) -> dict[str, Any]:
    """What the run with this config keeps when it goes on, though the default has changed."""
    try:
        config, text = read_config(path), path.read_bytes()
    except FieldmarkError:
        return {}
    kept = {key: config[key] for key in config.keys() & {"duplicate_search", "method_defaults"}}
    # A resumed run of the first release has both settings spelled out, and keeps both.
    predates_boxes = b"\nboxes =" not in text or config.get("duplicate_search") == "thumbnail"
    return kept | {"boxes": "off"} if predates_boxes and config.get("boxes") == "off" else kept


def config_text(settings: Mapping[str, Any], options: Mapping[str, Any]) -> str:
    # Two flat tables need no TOML writer, and training then installs on fewer packages.
    lines = [f"format = {FORMAT}", *_lines(settings), "", "[options]", *_lines(options)]
    return "\n".join(lines) + "\n"


def _lines(values: Mapping[str, Any]) -> list[str]:
    return [f"{key} = {_literal(value)}" for key, value in values.items()]


def _literal(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, float):
        return repr(value)
    text = json.dumps("none" if value is None else value, ensure_ascii=False)
    return text.replace("\x7f", "\\u007f")  # the one character that JSON allows and TOML does not
