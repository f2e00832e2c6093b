"""A run folder: whose it is, whether it is finished, and what it holds."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fieldmark.errors import FieldmarkError, truncate_list
from fieldmark.runs.checkpoints import CheckpointFiles
from fieldmark.runs.config_file import read_config
from fieldmark.runs.files import check_format, locked, write_bytes, write_json

FORMAT = 1  # of the folder as a whole

IDENTITY = "run.json"
CONFIG = "config.toml"
SPLIT = "split.json"
PLAN = "plan.json"
MODEL = "model.safetensors"
HISTORY = "history.json"
OUTPUTS = "outputs.safetensors"
REPORT = "report.html"
METRICS = "metrics.json"  # written last: it marks the run as finished
_RESULTS = (METRICS, MODEL, OUTPUTS, HISTORY, REPORT)

PHOTOS_DIGEST, PINNED = "digest of the photos or labels", "fixed by the user"  # identity keys
_MEMBERS = "options.members"
# Keys that the earliest runs' identities lack, with the values that they then had.
_ABSENT = {"balance": "auto", "score_test": True}
# They tell a study's cells apart, but a run may be resumed with others.
_MAY_CHANGE = ("precision", "geometry", PINNED)


class RunFolder:
    """The folder of the run with this `identity`: all that decides its result."""

    def __init__(self, path: Path, identity: Mapping[str, Any], overwrite: bool) -> None:
        self.path = path
        self.identity = json.loads(json.dumps(identity))  # as it will read back
        self.overwrite = overwrite
        self.checkpoints = CheckpointFiles(path)

    def is_done(self) -> bool:
        """Whether this very run is there, finished. Refuses a folder that holds other work."""
        if self.path.exists() and not self.path.is_dir():
            raise FieldmarkError(f"{self.path} is a file. Give --out a folder.")
        if not self.has(IDENTITY):
            ours = [self.path / name for name in (CONFIG, SPLIT, PLAN, *_RESULTS)]
            found = [path.name for path in (*ours, *self.checkpoints.paths()) if path.exists()]
            if found:
                raise FieldmarkError(
                    f"{self.path} is not a fieldmark run, and training would replace its "
                    f"{truncate_list(found)}. Give --out another folder."
                )
            return False
        if self.overwrite:
            return False
        is_finished = self.has(METRICS) and self.has(MODEL)
        differences = self._differences()
        has_results = any((self.path / name).exists() for name in _RESULTS)
        if differences and (has_results or self.checkpoints.paths()):
            state = "a finished" if self.has(METRICS) else "an unfinished"
            raise FieldmarkError(
                f"{self.path} holds {state} run that "
                f"differs from this one: {truncate_list(differences, separator='; ')}. Give --out "
                "another folder, or add --overwrite to replace it."
            )
        return is_finished

    @contextmanager
    def claimed(self, config: str, split: Mapping[str, Any]) -> Iterator[None]:
        """Lock the folder and make it this run's. What it left unfinished stays."""
        with locked(self.path / ".lock", "training"):
            self.is_done()  # another run may have come and gone since the first look
            if self._differences() or self.has(METRICS):
                self.checkpoints.remove()
                for name in (*_RESULTS, PLAN):
                    (self.path / name).unlink(missing_ok=True)
                self.write(IDENTITY, {"identity": self.identity})
            self.write(SPLIT, split)
            self.write_config(config)
            yield

    def has_own_plan(self) -> bool:
        """Whether this very run has left a plan to go on with."""
        return self.has(PLAN) and not (self._differences() or self.has(METRICS))

    def record_winner(self, config_identity: Callable[[str], Mapping[str, Any]]) -> None:
        """Store who the run is with the backbone that `auto` chose, as config.toml now names it."""
        winner = config_identity(self.identity[PHOTOS_DIGEST])
        self.write(IDENTITY, self.read(IDENTITY) | {"with its backbone": winner})

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def read(self, name: str) -> dict[str, Any]:
        return read_record(self.path / name)

    def write_config(self, config: str) -> None:
        write_bytes(self.path / CONFIG, config.encode(errors="backslashreplace"))

    def write(self, name: str, content: Mapping[str, Any]) -> None:
        write_json(self.path / name, {"format": FORMAT, **content})

    def finish(self, metrics: Mapping[str, Any]) -> None:
        self.write(METRICS, metrics)
        self.checkpoints.remove()

    def _differences(self) -> list[str]:
        try:
            stored, new = read_record(self.path / IDENTITY), self.identity
        except FieldmarkError:
            if not self.overwrite and self.has(IDENTITY):
                raise
            return ["no identity"]
        old = stored.get("identity", {})
        if "backbone" in new.get(PINNED, ()):
            old = stored.get("with its backbone", old)
        elif "backbone" in old.get(PINNED, ()):
            return ["the backbone was fixed, and is now left to auto"]
        # The first release turned this option off for a rate only after storing the identity.
        if old.get("method") == "auto" and old.get("rate") and PINNED not in old:
            options = read_config(self.path / CONFIG)["options"] if self.has(CONFIG) else {}
            old["options.use_validation"] = options.get("use_validation", False)
        if self.has(PLAN):  # the run's own config.toml names the planned steps
            decided = {f"options.{key}": value for key, value in self.read(PLAN).items()}
            old |= {key: new[key] for key in decided if key in new and new[key] == decided[key]}
            if decided.get(_MEMBERS) == [] and _MEMBERS not in new:  # the clock left none
                old.pop(_MEMBERS, None)
        return [
            f"{key.removeprefix('digest of ')} changed"
            if key.startswith("digest of ")
            else f"{key} was {old.get(key)}, now {new.get(key)}"
            for key in {**new, **old}
            if key not in _MAY_CHANGE and (_ABSENT | old).get(key) != (_ABSENT | new).get(key)
        ]


def read_record(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        version = content["format"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise FieldmarkError(
            f"{path} is missing, damaged or not fieldmark's. Train into another folder."
        ) from error
    check_format(path, version, FORMAT)
    return content
