"""Wakes asyncio tasks from another thread, many at the price of one."""

import asyncio
import contextlib
import weakref
from collections import deque


class WakeUps:
    """Each `call_soon_threadsafe` writes to a pipe and gives up the GIL, so events that come together share one."""

    def __init__(self) -> None:
        self._events: deque[asyncio.Event] = deque()
        self._scheduled = False

    def set_soon(self, event_loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
        """For any thread."""
        self._events.append(event)
        if not self._scheduled:
            self._scheduled = True
            with contextlib.suppress(RuntimeError):  # The event loop has closed.
                event_loop.call_soon_threadsafe(self._set_all)

    def _set_all(self) -> None:
        self._scheduled = False  # First, so that an event that comes after the last look gets a call of its own.
        while self._events:
            self._events.popleft().set()


_BY_EVENT_LOOP: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, WakeUps] = weakref.WeakKeyDictionary()


def wake_ups_of(event_loop: asyncio.AbstractEventLoop) -> WakeUps:
    if event_loop not in _BY_EVENT_LOOP:
        _BY_EVENT_LOOP[event_loop] = WakeUps()
    return _BY_EVENT_LOOP[event_loop]
