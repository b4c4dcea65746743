"""The shape of a mesh of devices, and how a parameter is sharded over it."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

type Axis = Literal["expert", "tensor"]

AXES: tuple[Axis, ...] = ("expert", "tensor")


class MeshShape(NamedTuple):
    """`tensor` comes last, so that the devices which communicate the most are neighbours."""

    expert: int = 1
    tensor: int = 1

    @property
    def size(self) -> int:
        return self.expert * self.tensor

    def __str__(self) -> str:
        return f"tensor={self.tensor},expert={self.expert}"


@dataclass(frozen=True)
class Shard:
    """Devices along `axis` take equal parts of one dimension in turn. Whatever lies past its end is zeros."""

    dimension: int
    axis: Axis
    whole: int
    copies: int = 1
    """How many neighbours take the same part."""
