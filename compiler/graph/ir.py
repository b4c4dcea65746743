"""The graph: blocks of typed nodes, each of which remembers the spec path that it came from.

Nothing in a block says which layer it is, so equal layers are equal blocks, and are rewritten and traced once.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

from compiler.ir.mesh import Axis, MeshShape
from compiler.ir.weights import Weight
from compiler.spec.ops import Rope
from pallas_kernels.attention import Scores
from pallas_kernels.experts import Router
from pallas_kernels.hopper import Backend
from pallas_kernels.matmul import Activation
from pallas_kernels.norm import Norm

BLOCK_INPUT = "x"

type Precision = Literal["model", "wide", "float32"]
"""Values that are "wide" need float32's range but not its digits: bfloat16 will do, and float16 will not."""


@dataclass(frozen=True)
class Embed:
    by: Literal["token", "position"]
    divided: bool = False
    """Each device has some of the rows, and gives zeros for the others."""


@dataclass(frozen=True)
class Add:
    pass


@dataclass(frozen=True)
class Scale:
    by: float


@dataclass(frozen=True)
class SoftCap:
    at: float


@dataclass(frozen=True)
class Clamp:
    at: float


@dataclass(frozen=True)
class Slice:
    start: int


@dataclass(frozen=True)
class Normalize:
    norm: Norm


@dataclass(frozen=True)
class NormalizeAcross:
    """Normalises features that are divided along `tensor` as one."""

    norm: Norm


@dataclass(frozen=True)
class AddNormalize:
    """Its results are the sum of two values, the norm of that, and with a projection's weights that projection."""

    norm: Norm


@dataclass(frozen=True)
class Bundle:
    """Hands several values to the next block."""


@dataclass(frozen=True)
class Pick:
    """One of a node's several results."""

    index: int


@dataclass(frozen=True)
class Linear:
    activation: Activation | None = None


@dataclass(frozen=True)
class Activate:
    activation: Activation


@dataclass(frozen=True)
class Rotate:
    rope: Rope
    head_dim: int


@dataclass(frozen=True)
class Cache:
    """The shape of one attention's KV arrays."""

    heads: int
    key_dim: int
    value_dim: int
    window: int | None

    def bytes_per_token(self, itemsizes: tuple[int, int]) -> int:
        """`itemsizes` are those of keys and of values."""
        return self.heads * (self.key_dim * itemsizes[0] + self.value_dim * itemsizes[1])


@dataclass(frozen=True)
class Store:
    """Writes keys and values to the cache of its spec path. `Attend` takes its result, and so runs after it."""

    cache: Cache


@dataclass(frozen=True)
class RotateAndStore:
    """Takes merged Q, K and V through their norms and rotation, stores K and V, and gives Q."""

    cache: Cache
    rotate: Rotate
    eps: float


@dataclass(frozen=True)
class Attend:
    cache: Cache
    heads: int
    scores: Scores


@dataclass(frozen=True)
class Route:
    """Turns logits into tiles of tokens for each expert, and their weights."""

    router: Router
    own: int | None = None
    """How many of the experts each device has, if not all. It drops the routes to the others."""


@dataclass(frozen=True)
class Experts:
    activation: Activation


@dataclass(frozen=True)
class KeepSampled:
    """Drops the tokens whose logits nobody asked for."""


@dataclass(frozen=True)
class AllReduce:
    """Adds up the values of the devices along some axes."""

    axes: tuple[Axis, ...]


@dataclass(frozen=True)
class AllGather:
    """Joins the features of the devices along `tensor`, without their padding."""


type Op = (
    Embed | Add | Scale | SoftCap | Clamp | Slice | Normalize | AddNormalize | Bundle | Pick | Linear | Activate
    | Rotate | Store | RotateAndStore | Attend | Route | Experts | KeepSampled | NormalizeAcross | AllReduce | AllGather
)  # fmt: skip


_KERNELS = {
    Attend: "paged attention",
    Store: "KV write",
    RotateAndStore: "rotate and store",
    Linear: "grouped matmul, for few tokens",
    Route: "route, for few tokens",
    Experts: "grouped matmul",
    AddNormalize: "add and norm",
}


@dataclass(frozen=True)
class Node:
    """Its value has `width` features for each token, in `precision`."""

    name: str
    """Unique in the block: the op's name in the spec, then its part, as in `attention/q`."""
    op: Op
    inputs: tuple[str, ...]
    width: int
    precision: Precision = "model"
    weights: tuple[tuple[str, Weight], ...] = ()
    as_terms: bool = False
    """It may leave its value as terms, for its consumer to add up."""
    backend: Backend = Backend.XLA
    obstacle: str | None = None
    """Why a node that has a kernel did not get it."""

    @property
    def kernel(self) -> str | None:
        return None if self.backend is Backend.XLA else _KERNELS[type(self.op)]

    @property
    def owner(self) -> str:
        """The last part of its spec path."""
        return self.name.partition("/")[0]


type Block = tuple[Node, ...]
"""Nodes in the order of execution. The last is the result."""


@dataclass(frozen=True)
class Graph:
    blocks: tuple[tuple[str, Block], ...]
    """By spec path: `input`, `layers.0` and so on, then `output`. Each takes the result of the one before."""
    mesh: MeshShape

    def nodes(self) -> Iterator[tuple[str, Node]]:
        """Every node, with its full spec path."""
        return ((f"{path}.{node.owner}", node) for path, block in self.blocks for node in block)

    def weights(self) -> dict[str, Weight]:
        placed = (weight.within(path) for path, block in self.blocks for node in block for _, weight in node.weights)
        return {weight.name: weight for weight in placed}

    def map_blocks(self, rewrite: Callable[[Block], Block]) -> "Graph":
        once = cache(rewrite)
        return replace(self, blocks=tuple((path, once(block)) for path, block in self.blocks))

    def __str__(self) -> str:
        paths: dict[Block, list[str]] = {}
        for path, block in self.blocks:
            paths.setdefault(block, []).append(path)
        return "\n".join(
            f"{', '.join(names)}:\n" + "".join(f"  {_describe(node)}\n" for node in block)
            for block, names in paths.items()
        )


def _describe(node: Node) -> str:
    operands = ", ".join([*node.inputs, *(f"<{weight.name}>" for _, weight in node.weights)])
    kernel = f"  # XLA: {node.obstacle}" if node.obstacle else f"  # Pallas: {node.kernel}" if node.kernel else ""
    return f"{node.name}: {node.precision}[{node.width}] = {type(node.op).__name__}({operands}){kernel}"
