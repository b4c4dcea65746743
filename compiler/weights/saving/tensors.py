"""Runs a scheme backwards: which tensors to write, and which parameters go into each."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np

from compiler.ir.weights import Shape
from compiler.spec.parameters import parameters
from compiler.spec.scheme import Layout, Rule, layouts_of
from compiler.spec.tree import Spec
from compiler.weights.checkpoint import Header
from compiler.weights.extraction import Extraction
from compiler.weights.names import TensorNames
from compiler.weights.placement import place

_WRAPPED = "language_model."
"""transformers puts this in the names of a text model that a multimodal one holds."""

type Config = Mapping[str, Any] | None


@dataclass(frozen=True)
class Group:
    """Parameters that share a tensor, or a stack of tensors."""

    names: tuple[str, ...]
    shape: Shape
    """Of each tensor."""
    members: dict[str, Extraction]

    def tensors(self, read: Callable[[str], np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
        """What no parameter covers is zero."""
        values = {path: read(path) for path in self.members}
        dtype = np.result_type(*values.values())
        for index, name in enumerate(self.names):
            tensor = np.zeros(self.shape, dtype)
            for path, extraction in self.members.items():
                extraction.write(tensor, values[path][index] if extraction.stacked else values[path])
            yield name, tensor


@dataclass(frozen=True)
class TensorPlan:
    scheme: Any
    """The one that reads the tensors back, as plain data."""
    layout: Layout
    groups: list[Group]
    unplaced: list[str]
    """The parameters that the scheme cannot hold."""

    @property
    def is_wrapped(self) -> bool:
        return any(_WRAPPED in group.names[0] for group in self.groups)

    def count_named_as(self, example: Mapping[str, Header]) -> int:
        """How many parameters go into tensors that the example has too."""
        return sum(len(group.members) for group in self.groups if all(name in example for name in group.names))


def plan_tensors(spec: Spec, scheme: Any, example: Mapping[str, Header], config: Config) -> TensorPlan:
    """`example` is a checkpoint whose layout, names and shapes are followed where the scheme leaves a choice.

    Failing that, `config` says whether the names are those of a multimodal model.
    Each parameter gets a place of its own, since training parts those that were loaded from one tensor or value.
    """
    if any(layout.layers for layout in spec.layouts):
        scheme = {"extends": scheme, "layers": [f"0-{len(spec.layers) - 1}"]}
    plan = _best_plan(spec, scheme, example, config)
    if config and not is_multimodal(config) and plan.is_wrapped and not plan.count_named_as(example):
        unwrapped = {start: name.replace(_WRAPPED, "") for start, name in plan.layout.rename.items()}
        plan = _best_plan(spec, {"extends": scheme, "rename": unwrapped}, example, config)
    if plan.unplaced:
        by_path = {path: path for path in plan.unplaced}
        plan = _best_plan(spec, {"extends": plan.scheme, "tensors": by_path}, example, config)
    assert not plan.unplaced
    return plan


def is_multimodal(config: Config) -> bool:
    return config is not None and isinstance(config.get("text_config"), dict)


def _best_plan(spec: Spec, scheme: Any, example: Mapping[str, Header], config: Config) -> TensorPlan:
    layouts = layouts_of(scheme)
    names = TensorNames(example, layouts)

    def distance(plan: TensorPlan) -> tuple[int, int, bool]:
        return len(plan.unplaced), -plan.count_named_as(example), is_multimodal(config) and not plan.is_wrapped

    return min((_plan(spec, scheme, layout, names) for layout in layouts), key=distance)


def _plan(spec: Spec, scheme: Any, layout: Layout, names: TensorNames) -> TensorPlan:
    sharing: dict[tuple[str, ...], dict[str, Extraction]] = {}
    for path, origin in place(spec, _without_defaults(layout), names, None).origins.items():
        if len(origin.extractions) == 1:  # A constant has none, and a quantised matrix has several.
            [extraction] = origin.extractions
            sharing.setdefault(extraction.names, {})[path] = extraction

    groups = []
    taken: set[str] = set()
    for tensor_names, members in sharing.items():
        shape = _stored_shape(list(members.values()), names.get(tensor_names[0]))
        apart = all(_are_disjoint(*pair) for pair in combinations(members.values(), 2))
        if shape is not None and apart and taken.isdisjoint(tensor_names):
            groups.append(Group(tensor_names, shape, members))
            taken.update(tensor_names)
    placed = {path for group in groups for path in group.members}
    return TensorPlan(scheme, layout, groups, [path for path in parameters(spec) if path not in placed])


def _without_defaults(layout: Layout) -> Layout:
    rules = {
        key: replace(rule, storage=rule.storage.model_copy(update={"default": None}))
        for key, rule in layout.rules.items()
        if isinstance(rule, Rule)
    }
    return replace(layout, rules=layout.rules | rules)


def _stored_shape(members: list[Extraction], example: Header | None) -> Shape | None:
    """The first that fits of the example's, the rule's and the least that holds them. None if none does."""
    candidates = [example.shape] if example else []
    candidates += filter(None, map(_saved_shape, members))
    for member in members:
        shape = list(member.needed_shape)
        if member.span and member.span.axis < len(shape):
            shape[member.span.axis] += member.span.start
        candidates.append(tuple(shape))
    return next((shape for shape in candidates if not any(each.shape_problem(shape) for each in members)), None)


def _saved_shape(member: Extraction) -> Shape | None:
    """None also for a tensor with too few axes, such as the bias that the rule of a convolution binds too."""
    needed = member.needed_shape
    if member.saved_shape is None or (free := member.saved_shape.count(-1)) > len(needed):
        return None
    sizes = iter((*needed[: free - 1], math.prod(needed[free - 1 :])))
    return tuple(next(sizes) if size == -1 else size for size in member.saved_shape)


def _are_disjoint(first: Extraction, second: Extraction) -> bool:
    """Whether they are different parts of one split, or slices along one axis that do not meet."""
    if first.reshape != second.reshape:
        return False
    if first.part and second.part and (first.span, first.transpose) == (second.span, second.transpose):
        return first.part != second.part and replace(first.part, index=second.part.index) == second.part
    if first.span and second.span and first.span.axis == second.span.axis:
        lower, upper = sorted((first.span, second.span), key=lambda span: span.start)
        return lower.stop is not None and lower.stop <= upper.start
    return False
