"""A checkpoint's tokenizer, end-of-text tokens and chat template."""

import json
from dataclasses import dataclass, field
from typing import Any

from tokenizers import Tokenizer

from compiler.errors import CheckpointError, RequestError
from compiler.quoting import quote
from compiler.token_ids import is_integer
from compiler.weights.files import Files


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer | None = None
    end_tokens: frozenset[int] = frozenset()
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)
    """By the names that templates use, such as `bos_token`."""

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(
                f"{purpose} needs a tokenizer, but these weights have no tokenizer.json; use token ids instead"
            )
        return self.tokenizer

    def encode(self, text: str, place: str, *, templated: bool = False) -> list[int]:
        """A template writes its own special tokens, so none are added to it."""
        tokenizer = self.require_tokenizer(f"{place} is text, which")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"{place} has a lone surrogate at character {error.start}; pass valid Unicode") from None
        return tokenizer.encode(text, add_special_tokens=not templated).ids if text else []


def load_vocabulary(checkpoint: Files | None, tokenizer_files: Files | None = None) -> Vocabulary:
    """`tokenizer_files` stand in for the checkpoint's own tokenizer and chat template."""
    files = tokenizer_files or checkpoint
    if files is None:
        return Vocabulary()
    tokenizer, config = _tokenizer(files), _json(checkpoint or files, "config.json")
    settings = _json(files, "special_tokens_map.json") | {
        key: value for key, value in _json(files, "tokenizer_config.json").items() if value is not None
    }
    contents = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
    special = {key: text for key, text in contents.items() if key.endswith("_token") and isinstance(text, str)}

    sources = config, config.get("text_config") or {}, _json(checkpoint or files, "generation_config.json")
    ends = [source.get("eos_token_id") for source in sources]
    if tokenizer and "eos_token" in special:
        ends.append(tokenizer.token_to_id(special["eos_token"]))
    end_tokens = [token for ids in ends if ids is not None for token in (ids if isinstance(ids, list) else [ids])]
    if wrong := [token for token in end_tokens if not is_integer(token)]:
        raise CheckpointError(f"{files.name}: eos_token_id must be a token id or a list of them, not {quote(wrong[0])}")
    return Vocabulary(tokenizer, frozenset(end_tokens), _chat_template(files, settings), special)


def _chat_template(files: Files, settings: dict[str, Any]) -> str | None:
    stored = _text(files, "chat_template.jinja") or (settings | _json(files, "chat_template.json")).get("chat_template")
    match stored:
        case str() | None:
            return stored
        case list() if all(isinstance(each, dict) and isinstance(each.get("template"), str) for each in stored):
            return next((each["template"] for each in stored if each.get("name") == "default"), None)
    raise CheckpointError(f"{files.name}: chat_template must be text, or a list of entries with a name and a template")


def _tokenizer(files: Files) -> Tokenizer | None:
    if (text := _text(files, "tokenizer.json")) is None:
        return None
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise CheckpointError(f"{files.name}: tokenizer.json is not a tokenizer ({error}); fetch it again") from None
    tokenizer.no_truncation()  # Settings left over from training would change prompts in silence.
    tokenizer.no_padding()
    return tokenizer


def _json(files: Files, name: str) -> dict[str, Any]:
    try:
        content = json.loads(_text(files, name) or "{}")
    except json.JSONDecodeError as error:
        raise CheckpointError(f"{files.name}: {name} is not valid JSON ({error}); mend it or fetch it again") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{files.name}: {name} must hold a JSON object; mend it or fetch it again")
    return content


def _text(files: Files, name: str) -> str | None:
    if (path := files.find(name)) is None:
        return None
    data = path.read_bytes()
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise CheckpointError(f"{path} is not Unicode text; save it as UTF-8") from None
