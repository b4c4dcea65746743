"""`route`: top-k routing of tokens to experts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from compiler.deferred import jnp, lax
from compiler.ir.builder import Line
from compiler.ir.cost import Cost, Work
from compiler.ir.graph import Node
from compiler.ir.mesh import MeshShape
from compiler.ir.op import Arrays, Kernel, Op, Partition, Problem, Weights, divisors
from compiler.ir.step import Step
from compiler.ir.types import Routes, ShapeError, Type, Value
from compiler.ir.weights import Init
from compiler.ops.fields import Breach, Count, Fields, Finite, TensorValue, refuse
from compiler.ops.linear import BIAS_INIT
from compiler.ops.registry import primitive


class ExpertGroups(Fields):
    """Experts are chosen only from the best `keep` of `count` equal groups."""

    count: Count
    keep: Count
    score_top: Count = 2
    """A group's score is the sum of its best `score_top` experts' scores."""


class Routing(Fields):
    """Chooses each token's experts and weighs them."""

    top_k: Count
    """Experts for each token."""
    score: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    """The chosen experts' weights sum to 1."""
    selection_bias: bool = False
    """A learned bias on the scores that affects the choice, but not the weights."""
    groups: ExpertGroups | None = None
    scale: Finite = 1.0
    """Multiplies the chosen experts' weights."""
    expert_scale: bool = False
    """A learned factor for each expert, which multiplies its weight after renormalising."""

    def breaches(self, experts: int) -> Iterator[Breach]:
        top_k, groups = self.top_k, self.groups
        if top_k > experts:
            yield "top_k", f"`top_k` ({top_k}) must be at most `experts` ({experts})"
        if groups is None:
            return
        size, remainder = divmod(experts, groups.count)
        if remainder:
            yield "groups.count", f"`count` ({groups.count}) must divide `experts` ({experts})"
        elif groups.keep > groups.count:
            yield "groups.keep", f"`keep` ({groups.keep}) must be at most `count` ({groups.count})"
        elif groups.keep * size < top_k:
            yield "groups.keep", f"the kept groups hold {groups.keep * size} experts, fewer than `top_k` ({top_k})"
        elif groups.score_top > size:
            yield "groups.score_top", f"`score_top` ({groups.score_top}) must be at most a group's size ({size})"


@primitive
def route(line: Line, logits: TensorValue, settings: Routing) -> Value:
    """Chooses among as many experts as there are logits."""
    if len(logits.shape) != 1:
        raise ShapeError(f"the logits are {list(logits.shape)}, but must be [experts]")
    refuse(settings.breaches(logits.shape[0]))
    bias = line.vector("selection_bias", logits.shape, BIAS_INIT) if settings.selection_bias else None
    scale = line.vector("expert_scale", logits.shape, Init(1.0, 0.1)) if settings.expert_scale else None
    return line.add(Route(settings), logits, selection_bias=bias, expert_scale=scale)


@dataclass(frozen=True)
class Route(Op):
    routing: Routing
    local_experts: int | None = None
    """How many of the experts each device has, if not all. It drops the routes to the others."""

    input_dtype = "float32"

    def infer(self, inputs: Sequence[Value], weights: Weights) -> Sequence[Type]:
        return [Routes(inputs[0].tensor.size, self.routing.top_k)]

    def lower(self, node: Node, inputs: Sequence[Any], weights: Arrays, step: Step) -> Sequence[Any]:
        from pallas_kernels import experts

        local = None
        if self.local_experts:
            local = experts.OwnExperts(lax.axis_index("expert")[None] * self.local_experts, self.local_experts)
        routes = experts.route(
            inputs[0].astype(jnp.float32),
            weights.get("selection_bias"),
            step.live,
            local,
            weights.get("expert_scale"),
            router=self._router(),
            used=step.used,
            backend=step.backend_of(node),
            matmul_backend=step.backend.XLA if experts.unsupported_reason(step.dtype) else step.backend,
        )
        return [routes]

    def forward(self, node: Node, inputs: Sequence[Any], weights: Arrays, step: Step, length: int) -> Sequence[Any]:
        from pallas_kernels.experts.differentiable import Choices
        from pallas_kernels.experts.scoring import choose

        experts, factors = choose(
            self._router(), inputs[0].astype(jnp.float32), weights.get("selection_bias"), step.live
        )
        if "expert_scale" in weights:
            factors *= weights["expert_scale"][experts]
        return [Choices(experts, factors)]

    def kernel(self, node: Node, problem: Problem) -> Kernel:
        from pallas_kernels.experts import route_unsupported_reason, unsupported_reason

        reason = route_unsupported_reason(self._router(), problem.tokens, node.inputs[0].tensor.size)
        return Kernel("choose experts and make their tiles", unsupported_reason(problem.dtype) or reason)

    def sharding(self, node: Node, mesh: MeshShape) -> Sequence[Partition]:
        count = node.inputs[0].tensor.size
        local = replace(self, local_experts=count // mesh.expert)
        return [Partition(axis="expert", op=local, sizes=(f"the {count} experts", divisors(count)))]

    def cost(self, node: Node, work: Work) -> Cost:
        return work.streamed()

    def _router(self) -> Any:
        from pallas_kernels.experts import Groups, Router

        routing, groups = self.routing, self.routing.groups
        return Router(
            routing.top_k,
            sigmoid=routing.score == "sigmoid",
            renormalize=routing.renormalize,
            scale=routing.scale,
            groups=Groups(groups.count, groups.keep, groups.score_top) if groups else None,
        )
