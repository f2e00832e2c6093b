"""Train or sort in the background of the labelling page, one job at a time."""

import logging
import threading
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from fieldmark.errors import FieldmarkError
from fieldmark.progress import Callback, logger

if TYPE_CHECKING:
    from fieldmark.labelling.api import Labelling


class _Cancelled(Exception):
    """Raised from the callback. Training and sorting then stop where they can be resumed."""


@dataclass
class _State:
    """What the page shows of the latest job."""

    kind: Literal["train", "sort"] | None = None
    state: Literal["idle", "running", "done", "cancelled", "failed"] = "idle"
    description: str = ""  # of the pass under way, which has got to `done` of `total`
    done: int = 0
    total: int | None = None
    message: str = ""  # the outcome
    notes: list[str] = field(default_factory=list)  # the warnings that the job logged


class Jobs(Callback):
    """Runs a `Labelling`'s `train` or `sort` in a thread, while labelling goes on."""

    def __init__(self, labelling: "Labelling") -> None:
        self._labelling = labelling
        self._state = _State()
        self._thread: threading.Thread | None = None
        self._cancelled = threading.Event()
        self._lock = threading.Lock()

    def start(self, kind: Literal["train", "sort"], **options: Any) -> None:
        """Start the method of that name with these options, unless a job is running."""
        with self._lock:
            if self._state.state == "running":
                raise FieldmarkError(
                    f"{self._state.kind} is still running. Wait for it, or cancel it."
                )
            self._cancelled.clear()
            self._state = _State(kind, "running", "Starting")
            self._thread = threading.Thread(target=self._run, args=(kind, options), name=kind)
            self._thread.start()

    def cancel(self) -> None:
        """Ask the job to stop after its current batch. Its state is "running" until it has."""
        with self._lock:
            self._cancelled.set()
            self._state.description = "Stopping"

    def state(self) -> dict[str, Any]:
        with self._lock:
            return asdict(self._state)

    def close(self) -> None:
        """Cancel the job, and wait for it."""
        self.cancel()
        if self._thread and self._thread.is_alive():
            logger.info(f"Stopping {self._state.kind}, which can be resumed...")
            self._thread.join()

    def on_stage_start(self, name: str, method: str) -> None:
        self.on_progress(f"Training with {method}", 0, None)

    def on_progress(self, description: str, done: int, total: int | None) -> None:
        with self._lock:
            if self._cancelled.is_set():
                raise _Cancelled
            self._state.description, self._state.done, self._state.total = description, done, total

    def _run(self, kind: str, options: dict[str, Any]) -> None:
        logger.addHandler(notes := _Notes(self._state.notes))
        outcome: Literal["done", "cancelled", "failed"] = "failed"
        try:
            if kind == "train":
                run = self._labelling.train(callback=self, **options)
                message = f"The model is in {run.folder}."
            else:
                message = str(self._labelling.sort(callback=self, **options))
            outcome = "done"
        except _Cancelled:
            outcome, message = "cancelled", "Stopped. What was done is kept for the next time."
        except (FieldmarkError, OSError) as error:
            message = str(error)
        except Exception as error:  # the page must not wait for ever on a thread that has died
            logger.exception(f"{kind} failed.")
            message = f"{kind} failed with {error!r}. The terminal shows where."
        finally:
            logger.removeHandler(notes)
        with self._lock:
            self._state.state, self._state.message, self._state.description = outcome, message, ""


class _Notes(logging.Handler):
    """Collects the warnings of the thread that made it."""

    def __init__(self, notes: list[str]) -> None:
        super().__init__(logging.WARNING)
        self.notes, self.thread = notes, threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self.thread:
            self.notes.append(record.getMessage())
