"""Finds the instruction behind each event of a trace.

Most events name theirs. A kernel inside a CUDA graph does not, but kernels run in the order of the program's
schedule, and the engine logs which programs it launched: so the nth kernel of a name is the nth such launch.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax

from compiler.tools.profile.schedule import LIBRARY, Schedule, family_of

_DRIFT = 24  # A graph may reorder independent kernels, by fewer places than this.
_COPIES = ("Memcpy", "Memset")


class Event(NamedTuple):
    start: float
    seconds: float
    name: str
    module: str = ""
    instruction: str = ""


class Attributed(NamedTuple):
    event: Event
    launch: int | None
    """Its place in the log of launched programs."""
    scope: str


def read_events(trace: Path, ordinal: int) -> list[Event]:
    """One device's work, in order. On a CPU that is the host's events that name an instruction."""
    planes = list(jax.profiler.ProfileData.from_file(str(trace)).planes)
    own = (plane for plane in planes if plane.name == f"/device:GPU:{ordinal}")
    streams = [line for plane in own for line in plane.lines if line.name.startswith("Stream")]
    events = []
    for line in streams or [line for plane in planes for line in plane.lines]:
        for event in line.events:
            stats = dict(event.stats)
            on_this_cpu = "hlo_op" in stats and stats.get("device_ordinal", ordinal) == ordinal
            if streams or (on_this_cpu and not event.name.startswith("end:")):
                source = str(stats.get("hlo_module", "")).removeprefix("jit_"), str(stats.get("hlo_op", ""))
                events.append(Event(event.start_ns / 1e9, event.duration_ns / 1e9, event.name, *source))
    return sorted(events)


def by_name(events: Sequence[Event], log: Sequence[str], schedules: Mapping[str, Schedule]) -> Iterator[Attributed]:
    """For the CPU. Steps alternate with their samplers, so a change of module marks the next launch."""
    launch = 0
    for event in events:
        if event.module not in schedules:
            yield Attributed(event, None, "")
        elif instruction := schedules[event.module].by_name.get(event.instruction):
            launch = next((index for index in range(launch, len(log)) if log[index] == event.module), launch)
            yield Attributed(event, launch, instruction.scope)


def by_order(events: Sequence[Event], log: Sequence[str], schedules: Mapping[str, Schedule]) -> Iterator[Attributed]:
    """For the GPU. A launch that left no event is passed over, so one mismatch does not shift all that follow."""
    expected: dict[str | None, deque[tuple[int, int, str]]] = defaultdict(deque)
    launches = ((launch, each) for launch, name in enumerate(log) for each in schedules[name].launches)
    for place, (launch, instruction) in enumerate(launches):
        expected[instruction.family].append((place, launch, instruction.scope))
    reached, last = 0, Attributed(Event(0, 0, ""), None, "")
    for event in events:
        known = event.module in schedules and schedules[event.module].by_name.get(event.instruction)
        family = known.family if known else family_of(event.name)
        queue = expected[family if family in expected else LIBRARY]
        while queue and queue[0][0] < reached - _DRIFT:
            queue.popleft()
        if queue and queue[0][0] <= reached + _DRIFT and not event.name.startswith(_COPIES):
            place, launch, scope = queue.popleft()
            reached, last = max(reached, place), Attributed(event, launch, known.scope if known else scope)
            yield last
        else:
            yield Attributed(event, last.launch, known.scope if known else "")
