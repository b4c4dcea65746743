"""Reads the shapes in which callers give prompts, and checks that each fits the model."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from compiler.errors import PromptTooLong, RequestError
from compiler.frontend.tokenizer import Tokenizer
from compiler.lower.program import Program
from compiler.quoting import quote
from compiler.token_ids import as_python_scalar, as_token_ids, is_integer

type Prompt = str | Sequence[int]


def listed_prompts(prompts: Any) -> list[Any]:
    """A lone prompt counts as a list of one."""
    if not hasattr(prompts, "__iter__") or getattr(prompts, "ndim", None) == 0:
        raise RequestError(f"prompts must be a list of texts or of lists of token ids, not {quote(prompts)}")
    given = np.asarray(prompts) if isinstance(prompts, jax.Array) else prompts
    listed = [given] if isinstance(given, str | bytes | Mapping) else list(given)
    if listed and is_integer(as_python_scalar(listed[0])):
        return [listed]
    return listed


def is_conversation(given: object) -> bool:
    return isinstance(given, list | tuple) and bool(given) and isinstance(given[0], Mapping)


def is_list_of_conversations(given: object) -> bool:
    return isinstance(given, list | tuple) and bool(given) and isinstance(given[0], list | tuple)


def prompt_tokens(prompt: Prompt, tokenizer: Tokenizer, program: Program, place: str) -> list[int]:
    ids = tokenizer.encode(prompt, place) if isinstance(prompt, str) else prompt
    tokens = as_token_ids(ids, program.spec.vocab, place)
    plan = program.cache_plan
    if not tokens:
        raise RequestError(f"{place} is empty; give at least one token")
    if len(tokens) > plan.context:
        raise PromptTooLong(f"{place} has {len(tokens)} tokens, but the context is {plan.context}; shorten it")
    if len(tokens) > plan.longest:
        raise PromptTooLong(
            f"{place} has {len(tokens)} tokens, but the KV pool holds {plan.longest} "
            f"({plan.pages[0]} pages of {plan.page_size}); shorten it, or compile with more kv_pages"
        )
    return tokens
