"""The engine's thread: it stays between calls, loses no work, and keeps no idle model alive."""

import gc
import queue
import threading
import weakref
from collections import deque

import pytest

import compiler
from compiler.engine.worker import Worker
from compiler.parallel import map_in_threads
from tests.runtime.checks import greedy

PATIENCE = 60


class Owner:
    """Like `EngineLoop`, it runs the tasks in its inbox."""

    def __init__(self):
        self.inbox = deque()
        self.worker = Worker(self)
        self.runs = 0

    def post(self, task):
        self.inbox.append(task)
        self.worker.wake(self.work)

    def work(self):
        self.runs += 1
        while self.inbox:
            self.inbox.popleft()()

    def thread_of_a_task(self):
        threads = queue.SimpleQueue()
        self.post(lambda: threads.put(threading.current_thread()))
        return threads.get(timeout=PATIENCE)


def refuse_to_start(_thread):
    raise RuntimeError("can't create new thread at interpreter shutdown")


def test_one_thread_serves_a_model_and_ends_once_it_is_dropped(windowed):
    model = compiler.compile(*windowed, kernels="xla", kv_pages=16, max_sequences=1, step_tokens=8)
    thread = model._loop.between_steps(threading.current_thread)
    model.generate([[1, 2]], greedy(2))
    assert model._loop.between_steps(threading.current_thread) is thread is not threading.current_thread()
    engine = weakref.ref(model._engine)
    del model
    gc.collect()
    thread.join(PATIENCE)
    assert not thread.is_alive() and engine() is None


def test_a_finaliser_in_a_cycle_with_the_owner_can_still_post():
    """The collector ends the worker before it calls `__del__`, which may be closing a model."""
    served = []

    class Closing(Owner):
        def __del__(self):
            served.append(self.thread_of_a_task())

    owner = Closing()
    owner.cycle = owner
    del owner
    gc.collect()
    assert len(served) == 1


def test_wake_ups_do_not_pile_up_behind_long_work():
    owner = Owner()
    released = threading.Event()
    owner.post(released.wait)
    for _ in range(100):
        owner.post(lambda: None)
    released.set()
    owner.worker.stop()
    assert owner.runs <= 2 and not owner.inbox


def test_a_failure_is_printed_and_the_thread_goes_on(capsys):
    owner = Owner()
    began = threading.Event()
    owner.post(lambda: (began.set(), 1 / 0))
    began.wait(PATIENCE)
    assert owner.thread_of_a_task() is owner.worker
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_callers_do_the_work_after_a_stop():
    owner = Owner()
    owner.worker.stop()
    assert owner.thread_of_a_task() is threading.current_thread()


@pytest.mark.parametrize("has_thread", [True, False])
def test_the_tasks_of_many_callers_all_run_and_never_overlap(has_thread, monkeypatch):
    if not has_thread:
        monkeypatch.setattr(Worker, "start", refuse_to_start)
    owner = Owner()
    busy = threading.Lock()

    def call(_):
        overlapped = queue.SimpleQueue()

        def task():
            overlapped.put(busy.locked())
            with busy:
                threading.Event().wait(1e-5)

        owner.post(task)
        return overlapped.get(timeout=PATIENCE)

    assert map_in_threads(call, range(500), 8) == [False] * 500
