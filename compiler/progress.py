"""A progress bar for work that turns out to take a while."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress

_QUIET_SECONDS = 0.5


@contextlib.contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields what any thread calls to advance the bar. It shows on a terminal's standard error, and then vanishes."""
    began = time.monotonic()
    lock = threading.Lock()
    done = 0
    bar: Progress | None = None

    def advance(amount: int) -> None:
        nonlocal done, bar
        with lock:
            done += amount
            if time.monotonic() - began <= _QUIET_SECONDS:
                return
            if bar is None:  # Made any sooner, it would hold up a first token.
                console = Console(stderr=True)
                bar = Progress(console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)
                bar.add_task(title, total=total, completed=done)
            bar.update(bar.task_ids[0], completed=done)
            bar.start()

    try:
        yield advance
    finally:
        if bar and bar.live.is_started:
            bar.stop()
