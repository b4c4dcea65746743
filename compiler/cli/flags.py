"""The arguments and flags that commands share, and what they stand for."""

import inspect
import json
import re
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, Option

import compiler
from compiler.frontend.sampling import Sampling
from compiler.lower.requested import Requested
from compiler.quoting import quote
from compiler.validation import adapters, field_schema

type Command = Callable[..., None]

Source = Annotated[str, Argument(help="A bundled spec, a spec file, a checkpoint folder or a Hugging Face id.")]
Weights = Annotated[str | None, Option(help='A checkpoint folder, a Hugging Face id or "random".')]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of the weights on the Hugging Face hub.")]
TokenizerSource = Annotated[str | None, Option(help="A folder, a Hugging Face id or a tokenizer.json to use instead.")]
AdapterSource = Annotated[str | None, Option(help="The folder or Hugging Face id of a PEFT LoRA to merge.")]
ReplyFormat = Annotated[str | None, Option(help="The name or file of the format of reasoning and tool calls.")]


# The commands print no log-probabilities, and a bias for each token makes no good flag.
SAMPLING_FLAGS = [name for name in adapters(Sampling) if not name.endswith("logprobs") and name != "logit_bias"]
COMPILE_FLAGS = list(adapters(Requested))
# Repeated prompts must not be answered from the cache while they are timed.
TIMING_FLAGS = [name for name in COMPILE_FLAGS if name != "prefix_cache"]
# By JSON Schema type. The one mapping, the mesh, is typed as text.
_FLAG_TYPES = {"integer": int, "number": float, "boolean": bool, "string": str, "object": str}
_LIST_TYPES = {"integer": list[int], "string": list[str]}


def _flag(name: str, defaults: dict[str, Any]) -> inspect.Parameter:
    """The flag for a field of `Sampling` or an option of `compile`, with the type and help that it declares."""
    declaration, panel = (Sampling, "Sampling") if name in SAMPLING_FLAGS else (Requested, "Compiling")
    schema = field_schema(declaration, name)
    text = schema["description"]
    if "enum" in schema:
        text += f" One of {', '.join(schema['enum'])}."
    flag_type: Any
    if schema["type"] == "array":
        text += " Repeatable."
        flag_type = _LIST_TYPES[schema["items"]["type"]]
    else:
        flag_type = _FLAG_TYPES[schema["type"]]
    default = defaults.get(name, getattr(declaration, name, None))
    # Typer adds a --no- form to a switch that is not named here, and only one that is on needs it.
    spellings = ["--" + name.replace("_", "-")] if default is False else []
    annotation = Annotated[flag_type, Option(*spellings, help=text, rich_help_panel=panel)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def with_flags(*names: str, **defaults: Any) -> Callable[[Command], Command]:
    """Gives a command the shared flags of these names. Their values arrive in its `**flags`."""

    def decorate(command: Any) -> Any:
        signature = inspect.signature(command)
        own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
        command.__signature__ = signature.replace(parameters=[*own, *(_flag(name, defaults) for name in names)])
        return command

    return decorate


def sampling_of(flags: dict[str, Any]) -> Sampling:
    return Sampling(**{name: value for name, value in flags.items() if name in SAMPLING_FLAGS})


def options_of(flags: dict[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in flags.items() if name in COMPILE_FLAGS and value is not None}
    if "mesh" in options:
        options["mesh"] = _parse_mesh(options["mesh"])
    return options


def compile_with(spec: str, weights: str | None, flags: dict[str, Any], **more: Any) -> "compiler.Model":
    join(flags)
    return compiler.compile(spec, weights, **options_of(flags), **more)


def join(flags: dict[str, Any]) -> int | None:
    """Joins the other processes of a mesh. If there are any, it returns this one's index."""
    if "mesh" not in options_of(flags):
        return None
    from compiler.coordinator import join_processes
    from compiler.devices import process_index

    join_processes()
    return process_index()


def parse_assignment(text: str, flag: str, example: str) -> tuple[str, Any]:
    """The value is JSON, or else text."""
    name, equals, value = text.partition("=")
    if not equals:
        raise compiler.RequestError(f"{flag} takes NAME=VALUE, such as {example}, not {quote(text)}")
    try:
        return name, json.loads(value)
    except json.JSONDecodeError:
        return name, value
    except (ValueError, RecursionError):
        raise compiler.RequestError(f"{flag} {quote(text)} is too large or nested too deeply") from None


def _parse_mesh(text: str) -> dict[str, int]:
    entries = [entry.partition("=") for entry in re.findall(r"[^,\s]+", re.sub(r"\s*=\s*", "=", text))]
    sizes = {axis: int(size) for axis, _, size in entries if size.isdecimal()}
    if not 0 < len(sizes) == len(entries):
        raise compiler.CapabilityError(f"--mesh gives each axis one size, as in tensor=2,expert=4, not {quote(text)}")
    return sizes
