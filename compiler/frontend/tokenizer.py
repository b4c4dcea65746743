"""A checkpoint's tokenizer, end-of-text tokens and chat template."""

import json
from dataclasses import dataclass, field
from typing import Any

from tokenizers import Tokenizer

from compiler.errors import CheckpointError, RequestError
from compiler.quoting import quote
from compiler.token_ids import is_integer
from compiler.weights.files import Files, one_line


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
    tokenizer = _tokenizer(files)
    if tokenizer is None and tokenizer_files:
        raise CheckpointError(
            f"tokenizer: {files.name} has no tokenizer.json; pass a folder or an id that has one, or the file itself"
        )
    settings = files.read_json("special_tokens_map.json")
    settings |= {key: value for key, value in files.read_json("tokenizer_config.json").items() if value is not None}
    special = _special_tokens(files, settings)
    end_tokens = _configured_end_tokens(checkpoint or files)
    if tokenizer and "eos_token" in special and (token := tokenizer.token_to_id(special["eos_token"])) is not None:
        end_tokens.append(token)
    return Vocabulary(tokenizer, frozenset(end_tokens), _chat_template(files, settings), special)


def _special_tokens(files: Files, settings: dict[str, Any]) -> dict[str, str]:
    contents = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
    special = {key: text for key, text in contents.items() if key.endswith("_token") and isinstance(text, str)}
    for key, text in special.items():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise CheckpointError(f"{files.name}: {one_line(key)} is not valid Unicode: {quote(text)}") from None
    return special


def _configured_end_tokens(files: Files) -> list[int]:
    config = files.read_json("config.json")
    text_config = config.get("text_config") or {}
    if not isinstance(text_config, dict):
        raise CheckpointError(f"{files.name}: `text_config` in config.json must be an object, not {quote(text_config)}")
    generation_config = files.read_json("generation_config.json")
    sources = [("config.json", config), ("config.json", text_config), ("generation_config.json", generation_config)]
    end_tokens = []
    for filename, source in sources:
        ids = source.get("eos_token_id")
        if ids is None:
            continue
        for token in ids if isinstance(ids, list) else [ids]:
            if not is_integer(token):
                raise CheckpointError(
                    f"{files.name}: eos_token_id in {filename} must be a token id or a list of them, not {quote(token)}"
                )
            end_tokens.append(token)
    return end_tokens


def _chat_template(files: Files, settings: dict[str, Any]) -> str | None:
    stored: Any = _text(files, "chat_template.jinja")
    if not stored:
        stored = (settings | files.read_json("chat_template.json")).get("chat_template")
    match stored:
        case str() | None:
            return stored
        case list() if all(isinstance(each, dict) and isinstance(each.get("template"), str) for each in stored):
            return next((each["template"] for each in stored if each.get("name") == "default"), None)
    raise CheckpointError(f"{files.name}: chat_template must be text, or a list of entries with a name and a template")


def _tokenizer(files: Files) -> Tokenizer | None:
    if (data := files.read_bytes("tokenizer.json")) is None:
        return None
    try:
        tokenizer = Tokenizer.from_str(data.decode(json.detect_encoding(data)))  # As `json.loads` decodes bytes.
    except Exception as error:  # The library raises nothing narrower.
        raise CheckpointError(
            f"{files.name}: tokenizer.json is not a tokenizer ({one_line(str(error))}); fetch it again"
        ) from None
    tokenizer.no_truncation()  # Settings left over from training would change prompts in silence.
    tokenizer.no_padding()
    return tokenizer


def _text(files: Files, name: str) -> str | None:
    if (data := files.read_bytes(name)) is None:
        return None
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise CheckpointError(f"{files.name}: {name} is not UTF-8 text; save it as UTF-8") from None
