"""The loop for a mesh that spans processes, all of which must launch the same steps.

Steps run only while a caller waits for their outputs. So the schedule follows from the order of the calls alone, never
from timing, and the processes need only compare each call as it arrives.
"""

import hashlib
import secrets
import threading

import numpy as np

from compiler.engine.engine import Engine
from compiler.engine.group import RequestGroup
from compiler.engine.loop import EngineLoop
from compiler.errors import CapabilityError, RequestError
from compiler.lifecycle import refuse_fork


class LockstepLoop(EngineLoop):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._awaited: RequestGroup | None = None
        self._seen: int | None = None
        """A group, and if it is streamed, how many outputs its caller has."""
        self._callers: dict[RequestGroup, threading.Thread] = {}
        self._lock = threading.Lock()
        differing, _ = self._compare((engine.program.spec, engine.program.options))
        if differing:
            raise CapabilityError(f"process {differing} compiled another spec or other options than process 0")

    def submit(self, group: RequestGroup) -> None:
        with self._lock:
            callers = {each: thread for each, thread in self._callers.items() if not (each.closed or each.cancelled)}
            if set(callers.values()) - {threading.current_thread()}:
                raise RequestError("calls from several threads cannot overlap on a mesh that spans processes")
            self._callers = callers | {group: threading.current_thread()}
        super().submit(group)

    def wait(self, group: RequestGroup, seen: int | None, timeout: float | None = None) -> None:
        def await_group() -> None:
            self._awaited = group
            self._seen = seen

        refuse_fork()
        self._post(await_group)
        super().wait(group, seen, timeout)

    async def wait_async(self, group: RequestGroup, seen: int | None) -> None:
        raise RequestError(
            "a request cannot be awaited on a mesh that spans processes, whose tasks would not take turns alike; "
            "use `result()` or a plain `for`, or `specjit serve`"
        )

    def _should_step(self) -> bool:
        if not self._groups:
            return self.engine.has_work  # That only commits the last step.
        group = self._awaited
        if group is None or group.closed:
            return False
        return self._seen is None or group.produced <= self._seen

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
