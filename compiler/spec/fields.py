"""Validates a node against a pydantic model, and turns the complaints into faults at their places."""

from collections.abc import Sequence
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from compiler.spec.document import Node, without_nulls
from compiler.spec.faults import Faults, show

type Location = Sequence[str | int]

_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "bool_parsing": "true or false",
    "string_type": "text",
    "tuple_type": "a list",
    "model_type": "a mapping",
}


def validate[M: BaseModel](model: type[M], node: Node, faults: Faults) -> M | None:
    """The model that `node` describes, or None after reporting why it describes none. A null is an absent key."""
    try:
        return model.model_validate(known_fields(model, node, faults))
    except ValidationError as error:
        for detail in _most_specific(error.errors(), node):
            found, walked = descend(node, detail["loc"])
            place = found.start if detail["type"] == "missing" else found.place
            is_expression = str(detail["input"]).startswith("$")
            remedy = "; only a family, which has a `match`, takes an expression here" if is_expression else ""
            faults.add(place, explain(detail, walked) + remedy)
        return None


def descend(node: Node, location: Location) -> tuple[Node, list[str | int]]:
    """The deepest node on the way to `location`, and the steps that led to it."""
    walked = []
    for step in location:
        children: Any = node.value if isinstance(node.value, dict) else dict(enumerate(node.items()))
        if step in children:
            node = children[step]
            walked.append(step)
    return node, walked


def known_fields(model: type[BaseModel], node: Node, faults: Faults) -> Any:
    """Plain data without nulls or unknown keys. The latter are reported here, and the rest can still be checked."""
    if not isinstance(node.value, dict):
        return node.plain()
    types = {field.alias or name: field.annotation for name, field in model.model_fields.items()}
    fields = {}
    for key, child in without_nulls(node.entries(faults, types)).items():
        options = (types[key], *get_args(types[key]))
        inner = next((each for each in options if isinstance(each, type) and issubclass(each, BaseModel)), None)
        fields[key] = known_fields(inner, child, faults) if inner else child.plain()
    return fields


def _most_specific(details: list[ErrorDetails], node: Node) -> list[ErrorDetails]:
    """A union complains once for each member. Keeps the complaint of the member that got furthest."""
    by_target: dict[tuple[str | int, ...], ErrorDetails] = {}
    for detail in details:
        target = detail["loc"] if detail["type"] == "missing" else tuple(descend(node, detail["loc"])[1])
        by_target.setdefault(target, detail)
    parents = {target[:-1] for target in by_target if target}
    return [detail for target, detail in by_target.items() if target not in parents]


def explain(detail: ErrorDetails, walked: Location) -> str:
    """`walked` leads to the value at fault."""
    if detail["type"] == "missing":
        return f"`{detail['loc'][-1]}` is missing; add it here"
    key = next((f"`{step}`" for step in reversed(walked) if isinstance(step, str)), "this")
    expected = _EXPECTED.get(detail["type"]) or detail["msg"].removeprefix("Input should be ")
    return f"{key} must be {expected}, not {show(detail['input'])}"
