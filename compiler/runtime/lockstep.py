"""The engine for a mesh that spans processes, all of which must launch the same steps.

Steps run only while a caller waits for their news. So the schedule follows from the order of the calls alone, never
from timing, and the processes need only compare each call as it arrives.
"""

import hashlib
import secrets
import threading
from collections.abc import Generator

import numpy as np

from compiler.errors import RequestError
from compiler.runtime.engine import Call, Engine, News


class LockstepEngine(Engine):
    _awaited: tuple[Call, int] = Call({}), 0
    """A call, and how much of its news the caller wants by now."""
    _caller: threading.Thread | None = None

    def serve(self, call: Call) -> Generator[News]:
        with self._handover:
            if self._caller not in (None, threading.current_thread()) and (self._calls or self._inbox):
                raise RequestError("calls from several threads cannot overlap on a mesh that spans processes")
            self._caller = threading.current_thread()
        yield from super().serve(call)

    def _hear(self, call: Call) -> News | BaseException:
        awaited = call, call.heard + 1
        self._post(lambda: setattr(self, "_awaited", awaited))
        return super()._hear(call)

    def _is_busy(self) -> bool:
        call, wanted = self._awaited
        return call.told < wanted and not call.over.is_set() if self._calls else bool(self._launched)

    def _accept(self, call: Call) -> None:
        """Requests without a seed get theirs from the first process."""
        requests = [(each.tokens, each.limit, each.sampling, each.scoring) for each in call.replies]
        state = self.counters["steps"], len(self._calls)
        digest = hashlib.blake2b(repr((requests, state)).encode(), digest_size=8).digest()
        own = np.frombuffer(digest + secrets.token_bytes(8), np.uint32)
        digests, seeds = self.executor.devices.from_every_process(own).view(np.uint64).T
        if differing := np.flatnonzero(digests != digests[0]).tolist():
            advice = "every process must make the same calls in the same order, and read its streams equally far"
            call.tell(RequestError(f"process {differing[0]} made another call than process 0; {advice}"))
            self._end(call)
            return
        for index, sequence in enumerate(call.replies):
            if sequence.sampling.seed is None:
                sequence.seed = int(seeds[0]) + index
        super()._accept(call)
