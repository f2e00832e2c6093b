"""A background thread that runs one function whenever it is woken."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import copy_context
from typing import TypeVar

from fieldmark.errors import FieldmarkError
from fieldmark.progress import logger

T = TypeVar("T")

RETRY_SECONDS = 5
_TURN = 64  # items


class Worker:
    """Wakings during a run lead to one more run. With `retries` a failure does, after a pause."""

    def __init__(self, work: Callable[[], object], retries: bool = False) -> None:
        self.error: Exception | None = None  # of the last run
        self._stopped = threading.Event()
        self._work, self._retries, self._woken = work, retries, threading.Event()
        # The context says whether logging is quiet.
        self._thread = threading.Thread(target=copy_context().run, args=[self._run], daemon=True)

    @property
    def is_stopped(self) -> bool:
        return self._stopped.is_set()

    def pause(self, seconds: float) -> bool:
        """Sleep within a run, and say whether it may go on."""
        return not self._stopped.wait(seconds)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        """Wait for the run in progress, which may look at `is_stopped`."""
        self._stopped.set()
        self._woken.set()
        if self._thread.is_alive():
            self._thread.join()

    def fail(self, error: Exception) -> None:
        """Keep an error for the caller, and log it unless it is the last one again."""
        if str(error) != str(self.error):
            logger.warning(f"Warning: {error}", exc_info=not isinstance(error, FieldmarkError))
        self.error = error

    def _run(self) -> None:
        while True:
            self._woken.wait(RETRY_SECONDS if self._retries and self.error else None)
            self._woken.clear()
            if self.is_stopped:
                return
            try:
                self._work()
            except Exception as error:
                if is_exiting(error):
                    return
                self.fail(error)
            else:
                self.error = None


def is_exiting(error: Exception) -> bool:
    """Whether a thread pool refused work because the program is ending, with a labelling open."""
    return isinstance(error, RuntimeError) and "interpreter shutdown" in str(error)


def yielding(items: Iterable[T]) -> Iterator[T]:
    """The items of a long loop, with the GIL released often.

    A request releases it in each call of torch or SQLite, and would wait 5 ms to get it back.
    """
    for count, item in enumerate(items, start=1):
        if not count % _TURN:
            time.sleep(1e-5)
        yield item
