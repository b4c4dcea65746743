"""The commands that write text to a terminal or a pipe."""

import json
import re
import sys
from collections.abc import Iterator
from typing import Annotated, Any, TextIO

from typer import Argument, Option

import compiler
from compiler.cli.flags import (
    COMPILE_FLAGS,
    SAMPLING_FLAGS,
    AdapterSource,
    ReplyFormat,
    Revision,
    Source,
    TokenizerSource,
    Weights,
    compile_with,
    parse_assignment,
    sampling_of,
    with_flags,
)
from compiler.quoting import quote, visible

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@with_flags(*SAMPLING_FLAGS, *COMPILE_FLAGS)
def generate(
    spec: Source,
    prompts: Annotated[list[str] | None, Argument(help="Default: standard input.")] = None,
    weights: Weights = None,
    revision: Revision = None,
    tokenizer: TokenizerSource = None,
    adapter: AdapterSource = None,
    ids: Annotated[bool, Option("--ids", help='Read and write token ids, as in "1 2 3", instead of text.')] = False,
    **flags: Any,
) -> None:
    """Continue prompts. One is streamed; several run as a batch, and print a JSON line each."""
    texts = prompts or [sys.stdin.read().removeprefix("\ufeff")]
    given = [_parse_ids(text) for text in texts] if ids else texts
    sampling = sampling_of(flags)
    model = compile_with(spec, weights, flags, revision=revision, tokenizer=tokenizer, adapter=adapter)
    if len(given) > 1:
        for prompt, done in zip(given, model.generate(given, sampling), strict=True):
            reply = {"tokens": done.tokens} if ids else {"text": done.text}
            print(json.dumps({"prompt": prompt, **reply, "finish_reason": done.finish_reason}, ensure_ascii=False))
    elif ids:
        print(*model.generate(given, sampling)[0].tokens)
    else:
        _show(model.stream(given[0], sampling))


@with_flags(*SAMPLING_FLAGS, *COMPILE_FLAGS, max_tokens=1024)
def chat(
    spec: Source,
    message: Annotated[str | None, Argument(help="Default: a conversation, one message a line.")] = None,
    weights: Weights = None,
    revision: Revision = None,
    tokenizer: TokenizerSource = None,
    reply_format: ReplyFormat = None,
    adapter: AdapterSource = None,
    system: Annotated[str | None, Option(help="The system message.")] = None,
    template_arg: Annotated[list[str] | None, Option(help="NAME=VALUE, for the chat template. Repeatable.")] = None,
    **flags: Any,
) -> None:
    """Talk to a model through its own chat template. Its reasoning goes to standard error."""
    arguments = dict(map(_parse_template_argument, template_arg or ()))
    sampling = sampling_of(flags)
    model = compile_with(
        spec, weights, flags, revision=revision, tokenizer=tokenizer, reply_format=reply_format, adapter=adapter
    )
    messages = [{"role": "system", "content": system}] if system else []
    for line in _typed_lines() if message is None else [message]:
        messages.append({"role": "user", "content": line})
        messages.append({"role": "assistant", "content": _show(model.stream(messages, sampling, **arguments))})


def _show(pieces: Iterator[compiler.Piece]) -> str:
    text = ""
    for piece in pieces:
        _write(piece.reasoning, sys.stderr)
        _write(piece.text, sys.stdout)
        text += piece.text
    print()
    return text


def _write(text: str, file: TextIO) -> None:
    """A model can write escape sequences. A pipe gets them as they are, and a terminal gets them spelled out."""
    if file.isatty():
        text = _CONTROL_CHARACTER.sub(lambda found: visible(found[0]), text)
    print(text, end="", file=file, flush=True)


def _typed_lines() -> Iterator[str]:
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line


def _parse_ids(text: str) -> list[int]:
    try:
        return [int(word) for word in text.strip().strip("[]").replace(",", " ").split()]
    except ValueError:
        raise compiler.RequestError(f'with --ids a prompt is token ids such as "1 2 3", not {quote(text)}') from None


def _parse_template_argument(text: str) -> tuple[str, Any]:
    name, value = parse_assignment(text, "--template-arg", "reasoning_effort=low")
    if name in ("self", "prompt", "sampling"):
        raise compiler.RequestError(f"--template-arg cannot set {name}; that name is taken")
    return name, value
