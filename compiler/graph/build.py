"""Spells a spec out as a graph, one plain node per mathematical step. Making it fast is left to the passes."""

from collections.abc import Mapping
from dataclasses import replace

from compiler.graph import ir
from compiler.graph.ir import BLOCK_INPUT, Block, Graph, Node, Precision
from compiler.graph.rewrite import consumers
from compiler.ir.mesh import MeshShape
from compiler.ir.weights import Parameter, Weight
from compiler.spec import ops, tree
from compiler.spec.parameters import parameters
from pallas_kernels.attention import Scores
from pallas_kernels.experts import Groups, Router
from pallas_kernels.matmul import Activation
from pallas_kernels.norm import Norm


def build_graph(spec: tree.Spec, formats: Mapping[str, ops.Format], mesh: MeshShape) -> Graph:
    """`formats` overrides, by parameter path, how experts are stored."""
    shapes = parameters(spec)
    layers = ((f"layers.{index}", layer) for index, layer in enumerate(spec.layers))
    blocks = []
    for path, steps in (("input", spec.input), *layers, ("output", spec.output)):
        builder = _BlockBuilder(spec, shapes, formats, path)
        builder.steps(steps, BLOCK_INPUT)
        blocks.append((path, _narrow_norms(tuple(builder.nodes.values()))))
    return Graph(tuple(blocks), mesh)


class _BlockBuilder:
    """Each method adds nodes, and returns the name of the one that holds its result."""

    def __init__(
        self, spec: tree.Spec, shapes: Mapping[str, Parameter], formats: Mapping[str, ops.Format], path: str
    ) -> None:
        self.spec, self.shapes, self.formats, self.path = spec, shapes, formats, path
        self.nodes: dict[str, Node] = {}

    def steps(self, steps: tree.Block, x: str) -> str:
        for step in steps:
            match step:
                case tree.Use(path, op):
                    x = self.use(path.removeprefix(f"{self.path}."), op, x)
                case tree.Residual(body):
                    x = self.add([x, self.steps(body, x)])
                case tree.Sum(branches):
                    x = self.add([self.steps(branch, x) for branch in branches])
        return x

    def use(self, name: str, op: ops.Op, x: str) -> str:
        hidden = self.spec.hidden
        match op:
            case ops.Embedding():
                return self.node(name, ir.Embed("token"), [], hidden, "float32", self.weights(name))
            case ops.LearnedPositions():
                return self.add([x, self.node(name, ir.Embed("position"), [], hidden, "float32", self.weights(name))])
            case ops.Scale():
                return self.elementwise(name, ir.Scale(op.by), x, "float32")
            case ops.SoftCap():
                return self.elementwise(name, ir.SoftCap(op.at), x, "float32")
            case ops.Norm():
                return self.norm(name, op, x, "float32")
            case ops.Attention():
                return self.attention(name, op, x)
            case ops.Mlp():
                inner = [self.linear(f"{name}/{part}", x) for part in ("gate", "up")[not op.activation.gated :]]
                active = self.node(f"{name}/activation", ir.Activate(_activation(op.activation)), inner, op.width)
                return self.linear(f"{name}/down", active, "wide")
            case ops.Moe():
                return self.experts(name, op, x)
            case ops.LmHead():
                weights = self.weights(name)
                if op.tied:
                    table = next(use.path for use in self.spec.uses() if isinstance(use.op, ops.Embedding))
                    weights["weight"] = Weight((replace(self.shapes[f"{table}.weight"], path=f"/{table}.weight"),))
                return self.node(name, ir.Linear(), [x], self.spec.vocab, "float32", weights)

    def attention(self, name: str, op: ops.Attention, x: str) -> str:
        cache = ir.Cache(op.key_heads, op.head_dim, op.value_size, op.window)
        projected = {part: self.linear(f"{name}/{part}", x) for part in "qkv"}
        for part, value in projected.items():
            if op.qk_norm and part != "v":
                value = self.norm(f"{name}/{part}_norm", op.qk_norm, value)
            if op.clamp:
                value = self.elementwise(f"{name}/{part}_clamp", ir.Clamp(op.clamp), value)
            if op.rope and part != "v":
                value = self.elementwise(f"{name}/{part}_rotary", ir.Rotate(op.rope, op.head_dim), value)
            if op.value_scale != 1 and part == "v":
                value = self.elementwise(f"{name}/v_scale", ir.Scale(op.value_scale), value)
            projected[part] = value
        stored = self.node(f"{name}/store", ir.Store(cache), [projected["k"], projected["v"]], 0)
        attend = ir.Attend(cache, op.heads, Scores(op.scale or op.head_dim**-0.5, op.window, op.soft_cap))
        sinks = self.weights(name, roles=("sinks",))
        mixed = self.node(f"{name}/attend", attend, [projected["q"], stored], op.heads * op.value_size, weights=sinks)
        return self.linear(f"{name}/out", mixed, "wide")

    def experts(self, name: str, op: ops.Moe, x: str) -> str:
        logits = self.linear(f"{name}/router", x, "float32")
        bias = self.weights(f"{name}/router", roles=("selection_bias",))
        routes = self.node(f"{name}/route", ir.Route(_router(op.router)), [logits], op.router.top_k, "float32", bias)
        packed = self.formats.get(f"{self.path}.{name}.down.weight", op.format) == "mxfp4"
        weights = {}
        for stage, parts in (("up", ("gate", "up")[not op.activation.gated :]), ("down", ("down",))):
            for role in ("weight", "bias")[: 1 + op.bias]:
                sources = tuple(self.weights(f"{name}/{part}")[role].sources[0] for part in parts)
                weights[f"{stage}_{role}"] = Weight(
                    sources,
                    dtype="float32" if role == "bias" else "model",
                    format="mxfp4" if packed and role == "weight" else "dense",
                    interleaved=len(parts) == 2,
                )
        experts = ir.Experts(_activation(op.activation))
        return self.node(f"{name}/experts", experts, [x, routes], self.spec.hidden, "float32", weights)

    def norm(self, name: str, op: ops.Norm, x: str, precision: Precision = "model") -> str:
        weights = self.weights(name)
        weights["weight"] = Weight(weights["weight"].sources, "float32", offset=op.weight_offset)
        norm = Norm(weights["weight"].sources[0].shape[0], op.eps, centered=op.op == "layer_norm")
        return self.node(name, ir.Normalize(norm), [x], self.width(x), precision, weights)

    def linear(self, name: str, x: str, precision: Precision = "model") -> str:
        weights = self.weights(name)
        return self.node(name, ir.Linear(), [x], weights["weight"].sources[0].shape[0], precision, weights)

    def add(self, terms: list[str]) -> str:
        """Sums stay in float32, so rounding does not build up along the residual stream."""
        return self.node(f"{terms[-1].partition('/')[0]}/add", ir.Add(), terms, self.spec.hidden, "float32")

    def elementwise(self, name: str, op: ir.Op, x: str, precision: Precision = "model") -> str:
        return self.node(name, op, [x], self.width(x), precision)

    def width(self, name: str) -> int:
        return self.spec.hidden if name == BLOCK_INPUT else self.nodes[name].width

    def weights(self, name: str, roles: tuple[str, ...] = ("weight", "bias")) -> dict[str, Weight]:
        """Those of the roles that the node has parameters for. Vectors are small, and kept in float32."""
        found = {}
        for role in roles:
            path = f"{name.replace('/', '.')}.{role}"
            if source := self.shapes.get(f"{self.path}.{path}"):
                found[role] = Weight((replace(source, path=path),), "float32" if len(source.shape) == 1 else "model")
        return found

    def node(
        self,
        name: str,
        op: ir.Op,
        inputs: list[str],
        width: int,
        precision: Precision = "model",
        weights: Mapping[str, Weight] | None = None,
    ) -> str:
        while name in self.nodes or name == BLOCK_INPUT:  # Ops without parameters may share a path.
            name += "'" if "/" in name else "/again"
        self.nodes[name] = Node(name, op, tuple(inputs), width, precision, tuple((weights or {}).items()))
        return name


def _narrow_norms(block: Block) -> Block:
    """A norm that only matmuls read is rounded for them at once. Any other may join the residual stream."""

    def feeds_only_matmuls(node: Node) -> bool:
        readers = consumers(block, node.name)
        return bool(readers) and all(isinstance(reader.op, ir.Linear | ir.Experts) for reader in readers)

    return tuple(
        replace(node, precision="model") if isinstance(node.op, ir.Normalize) and feeds_only_matmuls(node) else node
        for node in block
    )


def _activation(fields: ops.Activation) -> Activation:
    return Activation(fields.function, fields.gated, fields.alpha, fields.clamp, fields.up_offset)


def _router(fields: ops.Router) -> Router:
    groups = Groups(fields.groups.count, fields.groups.keep, fields.groups.score_top) if fields.groups else None
    return Router(fields.top_k, fields.score == "sigmoid", fields.renormalize, fields.scale, groups)
