"""Reads optimised HLO text."""

import math
import re
from collections import Counter

import jax

from compiler.devices import bytes_per_device


def kernel_calls(text):
    """How often each Mosaic kernel is called, by its name without a matmul's sizes."""
    calls = (line for line in text.splitlines() if 'custom_call_target="mosaic_gpu' in line)
    return Counter(re.search(r'op_name="[^"]*/(\w+?)(?:_[\dx]+)?/[^/"]*"', line)[1] for line in calls)


def kernel_hashes(text):
    """Of each Mosaic kernel's code, once for each call."""
    return sorted(re.findall(r"kernel_hash = (\S+)", text))


def cache_copies(text, program):
    """The instructions that copy, convert or transpose an array as large as one of the KV arrays."""
    sizes = {bytes_per_device(array) // array.dtype.itemsize for array in jax.tree.leaves(program.abstract_kv.states)}
    moves = r" (?:copy|copy-start|convert|bitcast-convert|transpose)\("
    lines = (line for line in text.split("\n") if re.search(moves, line))  # A kernel's line holds all its code.
    found = re.finditer(r"%\S+ = \(?\w+\[([\d,]+)\].*" + moves, "\n".join(lines))
    return [match[0] for match in found if math.prod(map(int, match[1].split(","))) in sizes]
