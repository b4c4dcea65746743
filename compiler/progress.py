"""A progress bar for work that turns out to take a while."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress

_QUIET_SECONDS = 0.5


@contextlib.contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar. It shows on a terminal's standard error, and vanishes afterwards."""
    console, began = Console(stderr=True), time.monotonic()
    bar = Progress(console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)
    task = bar.add_task(title, total=total)

    def advance(amount: int) -> None:
        bar.advance(task, amount)
        if time.monotonic() - began > _QUIET_SECONDS:
            bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
