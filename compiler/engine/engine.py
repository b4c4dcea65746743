"""The loop that serves every caller: plan a step, launch it, then collect the one before.

It runs on a thread of its own while there is work. Callers only queue requests and wait for news, so neither Ctrl-C
nor an abandoned stream can interrupt the bookkeeping halfway.
"""

import atexit
import functools
import math
import queue
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass, field

import jax
import numpy as np

from compiler.engine.cache_manager import Memory
from compiler.engine.programs import Scored
from compiler.engine.runner import Executor
from compiler.engine.scheduler import Scheduler, Step
from compiler.engine.sequence import Sequence
from compiler.frontend.reply import Reply
from compiler.frontend.request import Piece
from compiler.lifecycle import begin_exit, is_forked, refuse_fork, using_jax
from compiler.lower.program import Program, Weights

_POLL_SECONDS = 0.1
_WORKER_NAME = "specjit engine"

type News = Piece | Scored | None
"""Part of a streamed reply, a chunk of a scoring sequence's results, or nothing but a chance to show progress."""


@dataclass(eq=False)
class Call:
    """The requests of one call to the model."""

    replies: dict[Sequence, Reply | None]
    unfinished: int = field(init=False)
    progress: int = 0
    """Tokens sampled, or no longer needed."""
    failed: set[Sequence] = field(default_factory=set)
    """Those whose logits were not finite."""
    told: int = 0
    heard: int = 0
    """How much news there has been, and how much of it the caller has taken."""
    news: queue.SimpleQueue[News | BaseException] = field(default_factory=queue.SimpleQueue)
    over: threading.Event = field(default_factory=threading.Event)

    def __post_init__(self) -> None:
        self.unfinished = len(self.replies)

    def tell(self, news: News | BaseException) -> None:
        self.told += 1
        self.news.put(news)


class Engine:
    def __init__(self, program: Program, weights: Weights) -> None:
        self._program = program
        self.counters: Counter[str] = Counter()
        self.executor = Executor(program, weights, self.counters)
        self.scheduler = self._new_scheduler()
        self._expert_layers = program.expert_layers
        self._calls: dict[Sequence, Call] = {}
        self._launched: tuple[Step, jax.Array | Scored] | None = None
        self._cancelled = False
        self._inbox: deque[Callable[[], None]] = deque()
        self._worker: threading.Thread | None = None
        self._handover = threading.RLock()  # The garbage collector may close a stream while this thread holds it.
        _ENGINES.add(self)

    def serve(self, call: Call) -> Generator[News]:
        """Yields news until every request has finished. Closing it early cancels the rest."""
        try:
            with using_jax():
                self._post(lambda: self._accept(call))
            while not (call.over.is_set() and call.news.empty()):
                refuse_fork()  # A child may inherit an open stream.
                if isinstance(news := self._hear(call), BaseException):
                    raise news
                yield news
        finally:
            if not (call.over.is_set() or is_forked()):
                # This must not wait: the garbage collector may be closing a stream on a thread that the worker needs.
                self._cancelled = True
                self._post(lambda: self._end(call))

    def settle(self) -> None:
        """Wait until every call that was cancelled has given its pages back."""
        if self._cancelled:
            self._cancelled = False
            self._on_worker(lambda: None)

    def between_steps(self, task: Callable[[], None]) -> None:
        """Run a task while the device is idle."""

        def run() -> None:
            jax.block_until_ready(self._launched and self._launched[1])
            task()

        self._on_worker(run)

    def replace_weights(self, weights: Weights) -> None:
        def replace() -> None:
            self.executor.weights = weights
            self.scheduler.recompute_all()

        self._on_worker(replace)

    def warm_up(self) -> None:
        self.executor.programs.compile(self.executor.all_keys())
        if self.executor.needs_rehearsal:
            self._on_worker(self.executor.rehearse)

    def close(self) -> None:
        if self._worker:
            self._post(lambda: self._abort(SystemExit()))  # Only daemon threads are left, and this ends them quietly.

    def _hear(self, call: Call) -> News | BaseException:
        try:
            news = call.news.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            return None
        call.heard += 1
        return news

    def _is_busy(self) -> bool:
        return bool(self._calls or self._launched)

    def _on_worker(self, task: Callable[[], None]) -> None:
        done: Future[None] = Future()

        def run() -> None:
            try:
                task()
            except BaseException as error:
                done.set_exception(error)
                raise
            done.set_result(None)

        with using_jax():
            self._post(run)
            done.result()

    def _post(self, task: Callable[[], None]) -> None:
        with self._handover:
            self._inbox.append(task)
            if self._worker and self._worker.is_alive():
                return
            try:
                self._worker = threading.Thread(target=self._work, name=_WORKER_NAME, daemon=True)
                self._worker.start()
                return
            except RuntimeError:  # Early Python 3.12 starts no thread once the main one has returned.
                self._worker = threading.current_thread()
        self._work()

    def _work(self) -> None:
        while True:
            with self._handover:
                if self._worker is not threading.current_thread():  # Ctrl-C cut its start short, and another took over.
                    return
                if not (self._inbox or self._is_busy()):
                    self._worker = None
                    return
            try:
                while self._inbox:
                    self._inbox.popleft()()
                if self._is_busy():
                    self._turn()
            except BaseException as error:  # Each caller raises it.
                self._launched, self.scheduler = None, self._new_scheduler()
                self.executor.discard()
                self._abort(error)

    def _turn(self) -> None:
        with jax.profiler.TraceAnnotation("schedule"):
            step = self.scheduler.plan()
        if step and self._launched and not self.executor.is_compiled(step):
            self._collect(*self._launched)  # Its tokens need not wait for the compiler.
            self._launched = None
        launched = (step, self.executor.launch(step)) if step else None
        if self._launched:
            self._collect(*self._launched)
        self._launched = launched

    @functools.partial(jax.profiler.annotate_function, name="collect")
    def _collect(self, step: Step, result: jax.Array | Scored) -> None:
        if isinstance(result, Scored):
            scored = jax.device_get(result)
            [sequence], [row] = step.sequences, step.rows
            if not sequence.finished:
                self._calls[sequence].tell(scored)
                if row.start + len(row.tokens) == len(sequence.tokens):
                    self._finish(sequence)
            return
        for turn, (tokens, logprobs, touched) in enumerate(np.asarray(result)[: max(1, *map(len, step.draws))]):
            self.counters.update(expert_layers=self._expert_layers, experts_touched=int(touched[0]))
            picks = zip(step.sequences, step.draws, tokens.tolist(), logprobs.view(np.float32).tolist(), strict=False)
            for sequence, draws, token, logprob in picks:
                if turn < len(draws) and not sequence.finished:
                    self._extend(sequence, token, logprob)

    def _extend(self, sequence: Sequence, token: int, logprob: float) -> None:
        call = self._calls[sequence]
        reply = call.replies[sequence]
        assert reply is not None
        sequence.pending -= 1
        if sequence.discard_pending:
            return
        if math.isnan(logprob):
            self._fail_or_retry(sequence)
            return
        sequence.tokens.append(token)
        call.progress += 1
        if piece := reply.add(token, logprob, last=len(sequence.tokens) == sequence.limit):
            call.tell(piece)
        if reply.finish_reason:
            call.progress += sequence.limit - len(sequence.tokens)
            self._finish(sequence)

    def _fail_or_retry(self, sequence: Sequence) -> None:
        """A NaN spreads to the earlier tokens of its chunk, whose pages are shared before anyone sees the logits.

        So a sequence that took pages from the cache may be sound, and gets a second run on pages of its own.
        """
        if sequence.shared:
            self.scheduler.retry(sequence)
            return
        self._calls[sequence].failed.add(sequence)
        self._finish(sequence, reply_ended=False)
        self.scheduler.memory.prefixes.evict(sequence)

    def _accept(self, call: Call) -> None:
        for sequence in call.replies:
            self._calls[sequence] = call
            self.scheduler.add(sequence)
        if not call.replies:
            self._end(call)

    def _finish(self, sequence: Sequence, *, reply_ended: bool = True) -> None:
        self.scheduler.finish(sequence, reply_ended=reply_ended)
        call = self._calls.pop(sequence)
        call.unfinished -= 1
        if not call.unfinished:
            self._end(call)

    def _end(self, call: Call) -> None:
        for sequence in call.replies:
            if self._calls.pop(sequence, None):
                self.scheduler.finish(sequence)
        call.over.set()
        call.tell(None)  # Wakes the caller.

    def _abort(self, error: BaseException) -> None:
        for call in set(self._calls.values()):
            call.tell(error)
            self._end(call)

    def _new_scheduler(self) -> Scheduler:
        options = self._program.options
        memory = Memory(self._program.cache_plan, self.counters, prefix_cache=options.prefix_cache)
        scoring_tokens = self.executor.buckets.scoring.tokens
        return Scheduler(
            memory,
            self.counters,
            step_tokens=options.step_tokens,
            scoring_tokens=scoring_tokens,
            burst=self.executor.burst,
        )


_ENGINES: weakref.WeakSet[Engine] = weakref.WeakSet()
_KEPT_THROUGH_EXIT: list[Engine] = []
"""So that no daemon thread frees their arrays as it ends."""


@atexit.register
def _close_engines() -> None:
    """No worker may be inside XLA at exit. That includes one that is done, and is freeing its engine's arrays."""
    if is_forked():
        return
    _KEPT_THROUGH_EXIT.extend(_ENGINES)
    begin_exit()
    for engine in _KEPT_THROUGH_EXIT:
        engine.close()
    for thread in threading.enumerate():
        if thread.name == _WORKER_NAME and thread.is_alive():
            thread.join()
