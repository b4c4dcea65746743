"""Reads a JSON Schema as far as the formats need it that do not write a call's arguments as JSON."""

from typing import Any
from urllib.parse import unquote

type Schema = dict[str, Any]

JSON_TYPES = ("string", "number", "boolean", "null", "array", "object")
_MOST_STEPS = 1000


def json_type(value: object) -> str:
    match value:
        case bool():
            return "boolean"
        case int() | float():
            return "number"
        case str():
            return "string"
        case list():
            return "array"
        case dict():
            return "object"
    return "null"


def alternatives(schema: object, root: Schema) -> list[Schema]:
    """Schemas with a single `type` each, of which a value fits any. A listed value becomes a `const`.

    Raises ValueError for what cannot be written so.
    """
    found: list[Schema] = []
    pending = [schema]
    for _ in range(_MOST_STEPS):
        if not pending:
            return found
        current = pending.pop()
        if current is False:
            continue
        rest = dict(current) if isinstance(current, dict) else {}
        if "$ref" in rest:
            pending.append(without_reference(rest, root))
        elif "allOf" in rest:
            for part in _listed(rest.pop("allOf")):
                rest = _both(part, rest)
            pending.append(rest)
        elif key := next((key for key in ("anyOf", "oneOf") if key in rest), None):
            options = _listed(rest.pop(key))
            pending += [_both(option, rest) for option in reversed(options) if option is not False]
        else:
            found += _by_type(rest)
    raise ValueError(f"it has more than {_MOST_STEPS:,} alternatives, or a `$ref` that leads to itself")


def without_reference(schema: Schema, root: Schema) -> Schema:
    """With what its own `$ref` points to in place of that, if it has one."""
    if "$ref" not in schema:
        return schema
    rest = dict(schema)
    return _both(_target(rest.pop("$ref"), root), rest)


def _by_type(schema: Schema) -> list[Schema]:
    types = _listed(schema.get("type", list(JSON_TYPES)))
    if "const" not in schema and "enum" not in schema:
        return [schema | {"type": each} for each in types]
    values = [schema["const"]] if "const" in schema else _listed(schema["enum"])
    rest = {key: value for key, value in schema.items() if key != "enum"}
    found = []
    for value in values:
        if json_type(value) in types or (type(value) is int and "integer" in types):
            found.append(rest | {"type": json_type(value), "const": value})
    return found


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _both(first: object, second: Schema) -> Schema:
    if not isinstance(first, dict):
        return second
    for key in first.keys() & second.keys() - {"title", "description", "default", "examples", "$defs", "definitions"}:
        if first[key] != second[key]:
            raise ValueError(f"it combines two schemas that both set `{key}`")
    return first | second


def _target(reference: object, root: Schema) -> object:
    """Only the schema itself is searched: never a file or the network."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        raise ValueError(f"`$ref` must point into the schema itself, as `#/$defs/name` does, not to {reference!r}")
    target: Any = root
    for step in reference.split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        try:
            target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"`$ref` points to {reference!r}, which does not exist") from None
    return target
