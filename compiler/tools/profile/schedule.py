"""Reads from a compiled program's HLO which kernels it launches, in what order, and for which node."""

import re
from collections.abc import Iterator
from typing import NamedTuple

LIBRARY = "library"
"""Stands for kernels, such as cuBLAS's and NCCL's, whose names the HLO does not give."""
COPY = "copy"

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ *(?:ROOT )?%([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*)$", re.MULTILINE)
_SCOPE = re.compile(r'op_name="([^"]*)"')
_PALLAS_SUFFIX = re.compile(r"_mosaic_gpu_kernel.*")
_CONTAINERS = ("while", "call", "conditional")
_EXCHANGES = ("all-reduce", "all-reduce-start", "all-gather", "all-gather-start")


class Instruction(NamedTuple):
    name: str
    scope: str
    """The `named_scope`s that it was traced in, or the name of the weight that it reads."""
    kernel: str | None
    """Equal for instructions that may share a kernel. None if it launches none."""
    repeats: bool = False
    """It is in a loop of unknown length."""


class Schedule(NamedTuple):
    by_name: dict[str, Instruction]
    """Without loops and calls, whose time is that of their bodies."""
    launches: list[Instruction]
    kernels: dict[str, str]
    """`Instruction.kernel`, by the name that a kernel has in a trace."""

    def kernel_named(self, name: str) -> str:
        """XLA gives equal fusions one kernel, named after any of them. A sort's several kernels add numbers."""
        if _PALLAS_SUFFIX.search(name):
            return _PALLAS_SUFFIX.sub("", name)
        return self.kernels.get(name) or self.kernels.get(re.sub(r"_+\d+$", "", name), LIBRARY)


def read_schedule(hlo: str) -> Schedule:
    found = _COMPUTATION.findall(hlo)
    bodies = {name: body for _, name, body in found}
    by_name: dict[str, Instruction] = {}

    def scope_of(text: str) -> str:
        """Its own, or else one from inside a fusion. XLA's rewrites can lose both; then a weight or an input tells."""
        if own := _SCOPE.search(text):
            return own[1]
        called = re.search(r"calls=%([\w.-]+)", text)
        inside = _SCOPE.findall(bodies[called[1]]) if called else []
        operands = [by_name[name].scope for name in re.findall(r"%([\w.-]+)", text) if name in by_name]
        weights = [scope for scope in operands if scope.startswith("weights[")]
        return max(inside, key=len) if inside else next(filter(None, weights + operands), "")

    def instruction(name: str, shape: str, opcode: str, rest: str) -> Instruction:
        scope = scope_of(rest)
        if opcode == "custom-call":
            return Instruction(name, scope, scope.split("/")[-2] if 'target="mosaic_gpu' in rest else LIBRARY)
        if opcode in _EXCHANGES:
            return Instruction(name, scope, LIBRARY)
        if opcode in ("fusion", "sort"):
            return Instruction(name, scope, f"{name.rstrip('.0123456789')} {shape}")
        return Instruction(name, scope, COPY if opcode == "copy" else None)

    def launches(computation: str, repeats: bool = False) -> Iterator[Instruction]:
        for name, _, opcode, rest in _INSTRUCTION.findall(bodies[computation]):
            if inner := opcode in _CONTAINERS and re.search(r"(?:body|to_apply)=%([\w.-]+)", rest):
                trips = re.search(r'known_trip_count":\{"n":"(\d+)"', rest)
                is_open = opcode == "while" and not trips
                if is_open and (condition := re.search(r"condition=%([\w.-]+)", rest)):
                    yield from launches(condition[1], repeats=True)
                yield from list(launches(inner[1], repeats or is_open)) * (int(trips[1]) if trips else 1)
            elif opcode not in _CONTAINERS and by_name[name].kernel:
                by_name[name] = by_name[name]._replace(repeats=repeats)
                yield by_name[name]

    for body in bodies.values():
        for name, shape, opcode, rest in _INSTRUCTION.findall(body):
            if opcode not in _CONTAINERS:
                by_name[name] = instruction(name, shape, opcode, rest)
    in_order = list(launches(next(name for entry, name, _ in found if entry)))
    kernels = {re.sub("[.-]", "_", each.name): each.kernel for each in in_order if each.kernel}
    return Schedule(by_name, in_order, kernels)
