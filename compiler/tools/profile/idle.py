"""Finds the gaps in a device's work, and why it waited in each."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from compiler.tools.profile.trace import Event

BETWEEN_KERNELS = "between kernels"
_LAUNCH_LATENCY = "launch latency"
_NO_WORK = "no request"
_OTHER_PROGRAMS = "other programs run"
_CAUSES = {
    "schedule": "host schedules",
    "step": "host launches",
    "compile": "host compiles",
    "grammar": "host makes grammar masks",
    "collect": "host collects tokens",
    "deliver": "host delivers tokens",
}


class Gap(NamedTuple):
    start: float
    seconds: float
    cause: str


def gaps_of_step(
    kernels: Sequence[Event], began: float, launched: float, host: Sequence[Event], others: Sequence[Event] = ()
) -> Iterator[Gap]:
    """From `began`, where the step before it ended. The host had launched all of this one at `launched`."""
    reached = began
    for index, kernel in enumerate(kernels):
        if kernel.start > reached:
            if sum(max(_overlap(each, reached, kernel.start), 0) for each in others) > (kernel.start - reached) / 2:
                cause = _OTHER_PROGRAMS
            elif reached < launched:
                cause = _what_the_host_did(host, reached, kernel.start)
            else:
                cause = BETWEEN_KERNELS if index else _LAUNCH_LATENCY
            yield Gap(reached, kernel.start - reached, cause)
        reached = max(reached, kernel.end)


def _what_the_host_did(host: Sequence[Event], start: float, end: float) -> str:
    """For most of that time. An activity's time does not count for the one that it is nested in."""
    seconds = defaultdict(float, {_NO_WORK: end - start})
    enclosing: list[Event] = []
    for activity in host:
        overlap = _overlap(activity, start, end)
        if overlap <= 0:
            continue
        while enclosing and enclosing[-1].end <= activity.start:
            enclosing.pop()
        seconds[_CAUSES[enclosing[-1].name] if enclosing else _NO_WORK] -= overlap
        seconds[_CAUSES[activity.name]] += overlap
        enclosing.append(activity)
    return max(seconds, key=seconds.__getitem__)


def _overlap(event: Event, start: float, end: float) -> float:
    return min(event.end, end) - max(event.start, start)
