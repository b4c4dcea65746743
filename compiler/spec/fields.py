"""Validates a node against a pydantic model, and turns the complaints into faults at their places."""

from collections.abc import Sequence
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from compiler.spec.document import Node
from compiler.spec.faults import Faults, show, suggest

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
        return model.model_validate(_drop_nulls(node.plain()))
    except ValidationError as error:
        for detail in _most_specific(error.errors(), node):
            found, walked = descend(node, detail["loc"])
            place = found.start if detail["type"] in ("extra_forbidden", "missing") else found.place
            faults.add(place, _explain(detail, model, walked))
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


def _drop_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _drop_nulls(item) for key, item in value.items() if item is not None}
    return value


def _most_specific(details: list[ErrorDetails], node: Node) -> list[ErrorDetails]:
    """A union complains once for each member. Keeps the complaint of the member that got furthest."""
    by_target: dict[tuple[str | int, ...], ErrorDetails] = {}
    for detail in details:
        target = detail["loc"] if detail["type"] == "missing" else tuple(descend(node, detail["loc"])[1])
        by_target.setdefault(target, detail)
    parents = {target[:-1] for target in by_target if target}
    return [detail for target, detail in by_target.items() if target not in parents]


def _explain(detail: ErrorDetails, model: type[BaseModel], walked: Location) -> str:
    key = next((step for step in reversed(walked) if isinstance(step, str)), None)
    match detail["type"]:
        case "extra_forbidden":
            return f"unknown key `{key}`; {suggest(key, _keys_at(model, walked[:-1]))}"
        case "missing":
            return f"`{detail['loc'][-1]}` is missing; add it here"
        case kind:
            expected = _EXPECTED.get(kind) or detail["msg"].removeprefix("Input should be ")
            return f"{f'`{key}`' if key else 'this'} must be {expected}, not {show(detail['input'])}"


def _keys_at(model: type[BaseModel], location: Location) -> list[str]:
    for step in location:
        annotation = model.model_fields[str(step)].annotation
        model = next(t for t in (annotation, *get_args(annotation)) if isinstance(t, type) and issubclass(t, BaseModel))
    return [field.alias or name for name, field in model.model_fields.items()]
