"""Runs work on several threads, even once the main thread has returned."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> list[Result]:
    """The results, in order. After the first error no further item is started, and that error is raised.

    The calling thread is one of the workers. Unlike `ThreadPoolExecutor`, this works once the main thread has returned.
    """
    waiting = deque(enumerate(items))
    results: dict[int, Result] = {}
    errors: list[BaseException] = []

    def work() -> None:
        while not errors:
            try:
                index, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[index] = function(item)
            except BaseException as error:
                errors.append(error)

    helpers = []
    with contextlib.suppress(RuntimeError):  # Early Python 3.12 starts no thread once the main one has returned.
        for _ in range(min(threads, len(waiting)) - 1):
            helper = threading.Thread(target=work, name="specjit helper")
            helper.start()
            helpers.append(helper)
    work()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(results))]


@contextlib.contextmanager
def background_jobs() -> Iterator[Callable[[Callable[[], None]], None]]:
    """Gives a function that starts a job on another thread. Leaving waits for the jobs, and raises if one did."""
    pool = ThreadPoolExecutor(os.cpu_count())
    started: list[Future[None]] = []

    def start(job: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # A pool takes no more jobs once the main thread has returned.
            started.append(pool.submit(job))
            return
        job()

    try:
        yield start
        for future in started:
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)
