"""Checks that a program fits its devices, before anything is downloaded or allocated."""

from compiler.devices import bytes_per_device
from compiler.engine.programs import Programs
from compiler.engine.sampling.sampler import Sampler
from compiler.errors import CapabilityError
from compiler.lower.program import Program
from compiler.quoting import visible


def sampler_bytes(program: Program) -> int:
    """What the engine holds for sampling: each bucket's logits, each sequence slot's state, and the pre-filter."""
    return bytes_per_device(Sampler(program, Programs(program).launch).abstract_arrays()) + program._prefilter_bytes


def check_memory(program: Program) -> None:
    weights = bytes_per_device(program.abstract_weights)
    kv = bytes_per_device(program.abstract_kv)
    sampler = sampler_bytes(program)
    devices = program._devices
    free = devices.free_bytes()
    if weights + kv + sampler > free:
        remedy = "lower kv_pages or max_sequences" if weights < free else "use a larger device or a mesh"
        raise CapabilityError(
            f"{visible(program.spec.name)} needs {weights / 1e9:.1f} GB of weights, {kv / 1e9:.1f} GB of KV and "
            f"{sampler / 1e9:.1f} GB for logits and sampling on a device, but {devices.first.device_kind} has "
            f"{free / 1e9:.1f} GB free; {remedy}, or free memory that other programs hold"
        )
