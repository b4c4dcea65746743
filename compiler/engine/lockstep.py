"""The loop for a mesh that spans processes, all of which must launch the same steps.

Steps run only while a caller waits for their outputs. So the schedule follows from the order of the calls alone, never
from timing, and the processes need only compare each call as it arrives.
"""

import hashlib
import secrets
import threading
from collections.abc import Generator

import numpy as np

from compiler.engine.group import RequestGroup
from compiler.engine.loop import EngineLoop
from compiler.engine.messages import Output
from compiler.errors import CapabilityError, RequestError
from compiler.lower.program import Program, Weights


class LockstepLoop(EngineLoop):
    def __init__(self, program: Program, weights: Weights) -> None:
        super().__init__(program, weights)
        self._awaited: RequestGroup | None = None
        self._wanted = 0
        """A group, and if it is streamed, how many outputs its caller wants by now."""
        self._callers: dict[RequestGroup, threading.Thread] = {}
        differing, _ = self._compare((program.spec, program.options))
        if differing:
            raise CapabilityError(f"process {differing} compiled another spec or other options than process 0")

    def serve(self, group: RequestGroup) -> Generator[list[Output]]:
        with self._lock:
            if set(self._callers.values()) - {threading.current_thread()}:
                raise RequestError("calls from several threads cannot overlap on a mesh that spans processes")
            self._callers[group] = threading.current_thread()
        try:
            yield from super().serve(group)
        finally:
            with self._lock:
                del self._callers[group]

    def _get(self, group: RequestGroup) -> list[Output]:
        wanted = group.taken + 1

        def await_group() -> None:
            self._awaited = group
            self._wanted = wanted

        self._post(await_group)
        return super()._get(group)

    def _should_step(self) -> bool:
        if not self._groups:
            return self.engine.has_work  # That only commits the last step.
        group = self._awaited
        if group is None or group.closed:
            return False
        return not group.streamed or group.produced < self._wanted

    def _submit(self, group: RequestGroup) -> None:
        """Requests without a seed get theirs from the first process."""
        requests = [(each.prompt, each.max_length, each.sampling, each.scoring) for each in group.requests]
        differing, seed = self._compare((requests, group.settings, self.engine.counters["steps"], len(self._groups)))
        if differing:
            advice = "every process must make the same calls in the same order"
            group.close(RequestError(f"process {differing} made another call than process 0; {advice}"))
            return
        for index, request in enumerate(group.requests):
            if request.sampling.seed is None:
                group.requests[index] = request._replace(sampling=request.sampling._replace(seed=seed + index))
        super()._submit(group)

    def _compare(self, value: object) -> tuple[int, int]:
        """The first process whose value differs from that of process 0, or else 0; and a random number for all."""
        digest = hashlib.blake2b(repr(value).encode(), digest_size=8).digest()
        own = np.frombuffer(digest + secrets.token_bytes(8), np.uint32)
        digests, seeds = self.engine.runner.devices.from_every_process(own).view(np.uint64).T
        return int(np.argmax(digests != digests[0])), int(seeds[0])
