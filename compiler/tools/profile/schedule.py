"""Reads from a compiled program's HLO which kernels it launches, in what order, and for which node."""

import re
from collections.abc import Iterator
from typing import NamedTuple

LIBRARY = "library"
"""The family of kernels, such as cuBLAS's and NCCL's, whose names the HLO does not give."""

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ *(?:ROOT )?%([\w.-]+) = .*? ([a-z][\w-]*)\((.*)$", re.MULTILINE)
_SCOPE = re.compile(r'op_name="([^"]*)"')
_CONTAINERS = ("while", "call", "conditional")
_EXCHANGES = ("all-reduce", "all-reduce-start", "all-gather", "all-gather-start")


class Instruction(NamedTuple):
    name: str
    scope: str
    """The `named_scope`s that it was traced in, or the name of the weight that it reads."""
    family: str | None
    """What its kernel's name reduces to under `family_of`. None if it launches none."""


class Schedule(NamedTuple):
    by_name: dict[str, Instruction]
    """Without loops and calls, whose time is that of their bodies."""
    launches: list[Instruction]


def family_of(kernel: str) -> str:
    """A name without its number: XLA gives equal fusions one kernel, named after any of them."""
    return re.sub(r"[._\d]*(_mosaic_gpu_kernel.*)?$", "", kernel).replace("-", "_")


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

    def instruction(name: str, opcode: str, rest: str) -> Instruction:
        scope = scope_of(rest)
        if opcode == "custom-call":
            return Instruction(name, scope, scope.split("/")[-2] if 'target="mosaic_gpu' in rest else LIBRARY)
        if opcode in _EXCHANGES:
            return Instruction(name, scope, LIBRARY)
        return Instruction(name, scope, family_of(name) if opcode in ("fusion", "sort") else None)

    def launches(computation: str) -> Iterator[Instruction]:
        for name, opcode, rest in _INSTRUCTION.findall(bodies[computation]):
            if inner := opcode in _CONTAINERS and re.search(r"(?:body|to_apply)=%([\w.-]+)", rest):
                trips = re.search(r'known_trip_count":\{"n":"(\d+)"', rest)
                yield from list(launches(inner[1])) * (int(trips[1]) if trips else 1)
            elif opcode not in _CONTAINERS and by_name[name].family:
                yield by_name[name]

    for body in bodies.values():
        for name, opcode, rest in _INSTRUCTION.findall(body):
            if opcode not in _CONTAINERS:
                by_name[name] = instruction(name, opcode, rest)
    return Schedule(by_name, list(launches(next(name for entry, name, _ in found if entry))))
