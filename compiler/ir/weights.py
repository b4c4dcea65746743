"""A spec's parameters, and how the arrays of a program are made from them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from compiler.ir.mesh import AXES, Axis, Shard
from pallas_kernels.packing import MXFP4, NVFP4, Packing

type Shape = tuple[int, ...]
type Format = Literal["dense", "fp8", "int4", "nvfp4", "mxfp4"]

PACKINGS: dict[Format, Packing | None] = {
    "dense": None,
    "fp8": Packing("fp8", 128, scale_type="bfloat16"),
    "int4": Packing("int4", 128, zero_points=True, scale_type="bfloat16"),
    "nvfp4": NVFP4,
    "mxfp4": MXFP4,
}
"""What each format means in a spec. A checkpoint may have other groups."""

WHOLE_GROUPS: dict[Format, int] = {"nvfp4": 16, "mxfp4": 32}
"""Their inputs come in multiples of these. The other formats allow a short last group."""

MXFP4_BLOCK = 32
"""How many values along `in` share a scale."""


class Stored(NamedTuple):
    """The format in which a checkpoint's matrix reaches the device."""

    packing: Packing | None
    reordered: bool = False
    """Its columns are sorted into their groups, so the inputs must be put in the same order."""

    def __str__(self) -> str:
        return f"{self.packing or 'dense'}{', reordered' if self.reordered else ''}"


type Formats = Mapping[str, Stored]
"""By full parameter path."""


class Init(NamedTuple):
    """The distribution of a parameter's random values."""

    mean: float = 0.0
    deviation: float = 0.0
    damped: bool = False
    """It writes to the residual stream, so its deviation shrinks with the number of layers."""


@dataclass(frozen=True)
class Parameter:
    """A learned array, or one device's shard of it. Matrices are `[out, in]`, or `[expert, out, in]`."""

    path: str | None
    """Inside a block it is relative, unless it starts with a slash. None stands for zeros, as for an absent bias."""
    shape: Shape
    """Of the part that one device holds."""
    init: Init = field(default_factory=Init)
    experts: bool = False
    """Its first axis counts experts."""
    heads: int | None = None
    """How many heads its outputs form, if they form any."""
    shards: tuple[Shard, ...] = ()
    packable: bool = False
    """Only a matmul reads it, so it can stay quantised on the device."""

    @property
    def input_order(self) -> "Parameter":
        """For a matrix that is stored reordered: the input that each of its columns multiplies."""
        return Parameter(order_path(self.path), (*self.shape[:-2], self.shape[-1]), experts=self.experts)

    @property
    def whole_shape(self) -> Shape:
        wholes = {shard.dimension: shard.whole for shard in self.shards}
        return tuple(wholes.get(dimension, size) for dimension, size in enumerate(self.shape))

    def starts(self, position: Mapping[Axis, int]) -> list[int]:
        """Where the shard begins in each dimension, for the device at this position in the mesh."""
        parts = {shard.dimension: position[shard.axis] // shard.copies for shard in self.shards}
        return [parts.get(dimension, 0) * size for dimension, size in enumerate(self.shape)]


@dataclass(frozen=True)
class Weight:
    """How one array of the program is made from parameters. Several are joined along their outputs."""

    sources: tuple[Parameter, ...]
    dtype: Literal["model", "float32"] = "model"
    packing: Packing | None = None
    """None if it is dense."""
    offset: float = 0.0
    """Added to every value."""
    interleaved: bool = False
    """Its two sources alternate as gate and up, instead of following each other."""

    @property
    def experts(self) -> bool:
        """It has a leading axis of experts, and is padded to the matmul kernel's alignment."""
        return self.sources[0].experts

    @property
    def name(self) -> str:
        return "+".join(source.path or "0" for source in self.sources)

    @property
    def axes(self) -> tuple[Axis, ...]:
        """Those of the mesh along which devices hold different arrays."""
        sharded = {shard.axis for source in self.sources for shard in source.shards}
        return tuple(axis for axis in AXES if axis in sharded)

    def within(self, block: str) -> "Weight":
        """With the full paths that its parameters have in that block."""

        def absolute(path: str | None) -> str | None:
            return path and (path[1:] if path.startswith("/") else f"{block}.{path}")

        return replace(self, sources=tuple(replace(source, path=absolute(source.path)) for source in self.sources))


def order_path(path: str | None) -> str:
    """That of the `input_order` of the matrix at this path."""
    return f"{path}.order"
