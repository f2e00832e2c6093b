"""Messages and progress bars, on stderr."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
_quiet = ContextVar("quiet", default=False)
_bar_is_open = ContextVar("bar_is_open", default=False)


@contextmanager
def quietly(quiet: bool = True) -> Iterator[None]:
    token = _quiet.set(quiet or _quiet.get())
    try:
        yield
    finally:
        _quiet.reset(token)


def say(text: str) -> None:
    if not _quiet.get():
        _console.print(text)


@contextmanager
def bar(
    description: str, total: int | Callable[[], int | None], done: int = 0
) -> Iterator[Callable[[int], None]]:
    """A bar with the time left; yields the function that advances it. Inner bars stay hidden.

    A `total` that is costly can be a function: it is called only if the bar is shown.
    """
    if _quiet.get() or _bar_is_open.get() or not _console.is_terminal:
        yield lambda amount: None
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
    )
    display = Progress(
        *columns, console=_console, transient=True, redirect_stdout=False, refresh_per_second=2
    )
    token = _bar_is_open.set(True)
    try:
        with display:
            length = total() if callable(total) else total
            task = display.add_task(description, total=length, completed=done)
            yield lambda amount: display.advance(task, amount)
    finally:
        _bar_is_open.reset(token)


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"
