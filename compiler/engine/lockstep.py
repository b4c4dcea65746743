"""The engine for a mesh that spans processes, all of which must launch the same steps.

Steps run only while a caller waits for their news. So the schedule follows from the order of the calls alone, never
from timing, and the processes need only compare each call as it arrives.
"""

import hashlib
import secrets
import threading
from collections.abc import Generator

import numpy as np

from compiler.engine.engine import Call, Engine, News
from compiler.errors import CapabilityError, RequestError
from compiler.lower.program import Program, Weights


class LockstepEngine(Engine):
    def __init__(self, program: Program, weights: Weights) -> None:
        super().__init__(program, weights)
        self._awaited: tuple[Call, int] = Call({}), 0
        """A call, and how much of its news the caller wants by now."""
        self._callers: dict[Call, threading.Thread] = {}
        if differing := self._compare((program.spec, program.options))[0]:
            raise CapabilityError(f"process {differing} compiled another spec or other options than process 0")

    def serve(self, call: Call) -> Generator[News]:
        with self._handover:
            if set(self._callers.values()) - {threading.current_thread()}:
                raise RequestError("calls from several threads cannot overlap on a mesh that spans processes")
            self._callers[call] = threading.current_thread()
        try:
            yield from super().serve(call)
        finally:
            with self._handover:
                del self._callers[call]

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
        differing, seed = self._compare((requests, self.counters["steps"], len(self._calls)))
        if differing:
            advice = "every process must make the same calls in the same order"
            call.tell(RequestError(f"process {differing} made another call than process 0; {advice}"))
            self._end(call)
            return
        for index, sequence in enumerate(call.replies):
            if sequence.sampling.seed is None:
                sequence.seed = seed + index
        super()._accept(call)

    def _compare(self, value: object) -> tuple[int, int]:
        """The first process whose value differs from that of process 0, or else 0; and a random number for all."""
        digest = hashlib.blake2b(repr(value).encode(), digest_size=8).digest()
        own = np.frombuffer(digest + secrets.token_bytes(8), np.uint32)
        digests, seeds = self.executor.devices.from_every_process(own).view(np.uint64).T
        return int(np.argmax(digests != digests[0])), int(seeds[0])
