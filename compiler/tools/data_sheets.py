"""The published figures of GPUs: the bundled ones, and a user's own."""

import functools
import os
from typing import Annotated

import jax
from pydantic import BaseModel, ConfigDict, Field

from compiler.errors import CapabilityError
from compiler.ir.cost import Limits
from compiler.quoting import quote
from compiler.spec.bundled import DEVICES
from compiler.spec.document import Node, read_document
from compiler.spec.faults import Faults
from compiler.spec.fields import validate
from compiler.weights.files import as_path

type _Figure = Annotated[float, Field(strict=True, ge=1_000_000, le=10**18, allow_inf_nan=False)]
"""The lower bound catches a figure in gigabytes or teraflops."""


class DataSheet(BaseModel):
    """One entry of specs/devices.yaml."""

    model_config = ConfigDict(frozen=True)

    name: str
    device_kinds: tuple[str, ...] = ()
    memory_bytes: _Figure
    bytes_per_second: _Figure
    flops_per_second: _Figure
    compute_capability: Annotated[float, Field(strict=True, gt=0, lt=50)]
    """9.0, and not the 90 of `sm_90`."""
    multiprocessors: Annotated[int, Field(strict=True, gt=0)]

    @property
    def limits(self) -> Limits:
        return Limits(self.bytes_per_second, self.flops_per_second)


@functools.cache
def bundled_sheets() -> dict[str, DataSheet]:
    faults = Faults()
    entries = read_document(DEVICES, faults).entries(faults)
    return {name: _sheet(node, faults) for name, node in entries.items()}


def find_data_sheet(device: str | os.PathLike[str]) -> DataSheet:
    """By a bundled card's name, or from a file."""
    sheets = bundled_sheets()
    if isinstance(device, str) and (name := device.lower().replace(" ", "-")) in sheets:
        return sheets[name]
    if (path := as_path(device, "device", CapabilityError)).is_file():
        faults = Faults()
        return _sheet(read_document(path, faults), faults)
    raise CapabilityError(f"device={quote(device)} is unknown; use a YAML file, or one of {', '.join(sheets)}")


def data_sheet_of(device: jax.Device) -> DataSheet | None:
    """Only an exact name matches: a MIG slice or a variant of a card has other limits."""
    return next((sheet for sheet in bundled_sheets().values() if device.device_kind in sheet.device_kinds), None)


def _sheet(node: Node, faults: Faults) -> DataSheet:
    sheet = validate(DataSheet, node, faults)
    faults.raise_any()
    assert sheet is not None
    return sheet
