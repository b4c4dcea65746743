"""Runs a measurement in a process of its own."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor


def in_its_own_process[T](function: Callable[..., T], *arguments: object) -> T:
    """An engine takes nearly all of the GPU's memory, and keeps what it compiled, until its process ends."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
