"""Makes a `Sampling` of a request's fields. Each field that `Sampling` declares is one of the API's."""

import dataclasses
import json
import random
import re
from typing import Any

from compiler.frontend.sampling import Sampling
from compiler.frontend.server import limits
from compiler.frontend.server.body import Fields
from compiler.frontend.server.errors import ApiError
from compiler.frontend.server.limits import check_limit
from compiler.quoting import quote

_TOKEN_ID = re.compile(r"[0-9]{1,18}")


def read_sampling(fields: Fields, defaults: Sampling, max_tokens: int, **settled: Any) -> Sampling:
    """`settled` are the values that an endpoint spells in a way of its own, and has read already."""
    settled["max_tokens"] = max_tokens
    names = [each.name for each in dataclasses.fields(Sampling) if each.name not in settled]
    taken = {name: fields.take_unchecked(name) for name in names}
    given = {name: value for name, value in taken.items() if value is not None}
    if given.get("top_k") == -1:  # How clients of vLLM and SGLang ask for no limit.
        given["top_k"] = 0
    if given.get("top_p") == 0:  # OpenAI takes it, and keeps the likeliest token alone.
        given |= {"top_p": 1.0, "temperature": 0.0}
    if isinstance(given.get("logit_bias"), dict):
        given["logit_bias"] = _by_token_id(given["logit_bias"])
    schema = _schema_of(fields.take("response_format", {"type": "text"}))
    if schema is not None:
        if given.keys() & {"json_schema", "regex", "grammar"}:
            raise ApiError("response_format excludes json_schema, regex and grammar; give one", param="response_format")
        check_limit(len(schema), limits.MAX_SCHEMA_CHARACTERS, "characters", "response_format")
        given["json_schema"] = schema
    if isinstance(given.get("stop"), list):
        check_limit(len(given["stop"]), limits.MAX_STOP_STRINGS, "strings", "stop")
    given.setdefault("min_tokens", min(defaults.min_tokens, max_tokens))
    sampling = dataclasses.replace(defaults, **given, **settled)
    for stop in sampling.stop or ():
        check_limit(len(stop), limits.MAX_STOP_CHARACTERS, "characters in one string", "stop")
    for name in ("json_schema", "regex", "grammar"):
        check_limit(len(getattr(sampling, name) or ""), limits.MAX_SCHEMA_CHARACTERS, "characters", name)
    return sampling


def for_choice(sampling: Sampling, index: int) -> Sampling:
    """The first choice keeps the seed. Counting up from it would repeat the choices of the next seed."""
    if sampling.seed is None or index == 0:
        return sampling
    seed = random.Random(f"{sampling.seed} {index}").getrandbits(63)
    return dataclasses.replace(sampling, seed=seed)


def _by_token_id(biases: dict[str, Any]) -> dict[int, Any]:
    for key in biases:
        if not _TOKEN_ID.fullmatch(key):
            raise ApiError(f"each key of logit_bias must be a token id, not {quote(key)}", param="logit_bias")
    return {int(key): bias for key, bias in biases.items()}


def _schema_of(response_format: dict[str, Any]) -> str | None:
    fields = Fields(response_format, "response_format.")
    kind = fields.take_unchecked("type")
    if kind == "json_schema":
        schema = _named_schema(fields.take_unchecked("json_schema"))
    elif kind == "json_object":
        schema = json.dumps({"type": "object"})
    elif kind == "text":
        schema = None
    else:
        raise ApiError(
            f"response_format.type must be text, json_object or json_schema, not {quote(kind)}", param="response_format"
        )
    fields.finish()
    return schema


def _named_schema(named: object) -> str:
    if not (isinstance(named, dict) and isinstance(named.get("schema"), dict)):
        raise ApiError(
            f'response_format.json_schema must be like {{"name": "answer", "schema": {{...}}}}, not {quote(named)}',
            param="response_format",
        )
    fields = Fields(named, "response_format.json_schema.")
    schema = fields.take_unchecked("schema")
    fields.ignore("name", "description", "strict")  # Every schema is enforced.
    fields.finish()
    return json.dumps(schema)
