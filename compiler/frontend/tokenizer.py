"""A checkpoint's tokenizer, end-of-text tokens and chat template."""

import json
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

import tokenizers

from compiler.errors import CheckpointError, RequestError, warn
from compiler.frontend.added_tokens import add_declared_tokens, read_declared_tokens
from compiler.frontend.generation_config import configured_eos_token_ids, sampling_defaults, suppressed_token_ids
from compiler.frontend.tokenizer_class import apply_mistral_pattern, apply_tokenizer_class
from compiler.weights.files import Files, one_line

_TEMPLATE_FOLDER = "additional_chat_templates"


@dataclass(frozen=True)
class Tokenizer:
    backend: tokenizers.Tokenizer | None = None
    """None for weights without a `tokenizer.json`, which take token ids alone."""
    eos_token_ids: frozenset[int] = frozenset()
    chat_templates: dict[str, str] = field(default_factory=dict)
    """By name. A checkpoint's only template is `default`."""
    special_tokens: dict[str, str] = field(default_factory=dict)
    """By the names that templates use, such as `bos_token`."""
    sampling_defaults: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for `Sampling`, from generation_config.json."""
    suppressed_token_ids: frozenset[int] = frozenset()

    @property
    def chat_template(self) -> str | None:
        return self.chat_templates.get("default")

    def require_backend(self, purpose: str) -> tokenizers.Tokenizer:
        if self.backend is None:
            raise RequestError(
                f"{purpose} needs a tokenizer, but these weights have no tokenizer.json; use token ids instead"
            )
        return self.backend

    def encode(self, text: str, place: str, *, templated: bool = False) -> list[int]:
        """A template writes its own special tokens, so none are added to it."""
        backend = self.require_backend(f"{place} is text, which")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"{place} has a lone surrogate at character {error.start}; pass valid Unicode") from None
        if not text:
            return []
        # Unlike `encode`, this releases the GIL, so the engine's thread goes on launching steps.
        [encoding] = backend.encode_batch_fast([text], add_special_tokens=not templated)
        return encoding.ids


def load_tokenizer(checkpoint: Files | None, tokenizer_files: Files | None = None) -> Tokenizer:
    """`tokenizer_files` stand in for the checkpoint's own tokenizer and chat template."""
    files = tokenizer_files or checkpoint
    if files is None:
        return Tokenizer()
    backend = _backend(files)
    if backend is None and tokenizer_files:
        raise CheckpointError(
            f"tokenizer: {files.name} has no tokenizer.json; pass a folder or an id that has one, or the file itself"
        )
    settings = files.read_json("tokenizer_config.json")
    default_tokens = apply_tokenizer_class(backend, files, settings) if backend else {}
    declared = read_declared_tokens(files, settings, default_tokens)
    model_files = checkpoint or files
    generation_config = model_files.read_json("generation_config.json")
    eos_token_ids = set(configured_eos_token_ids(model_files, generation_config))
    if backend:
        apply_mistral_pattern(backend, files, settings)
        add_declared_tokens(backend, files, declared)
        backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
        eos_token_ids |= {token for token in map(backend.token_to_id, declared.eos_tokens) if token is not None}
    if settings.get("sanitize_control_tokens"):
        warn(f"{files.name}: sanitize_control_tokens is not supported, so a special token's text is always that token")
    return Tokenizer(
        backend=backend,
        eos_token_ids=frozenset(eos_token_ids),
        chat_templates=_chat_templates(files, settings),
        special_tokens={name: token.content for name, token in declared.named.items()},
        sampling_defaults=sampling_defaults(model_files, generation_config),
        suppressed_token_ids=suppressed_token_ids(model_files, generation_config),
    )


def _chat_templates(files: Files, settings: dict[str, Any]) -> dict[str, str]:
    templates = _template_files(files)
    return templates if "default" in templates else _stored_templates(files, settings) | templates


def _template_files(files: Files) -> dict[str, str]:
    # These two are chosen without being named, so they must not depend on a mirror that lists no files.
    paths = {"default": "chat_template.jinja", "tool_use": f"{_TEMPLATE_FOLDER}/tool_use.jinja"}
    for path in files.folder_listing(_TEMPLATE_FOLDER):
        if path.endswith(".jinja"):
            paths[PurePosixPath(path).stem] = path
    return {name: text for name, path in paths.items() if (text := _text(files, path))}


def _stored_templates(files: Files, settings: dict[str, Any]) -> dict[str, str]:
    stored = (settings | files.read_json("chat_template.json")).get("chat_template")
    match stored:
        case None:
            return {}
        case str():
            return {"default": stored}
        case dict() if all(isinstance(template, str) for template in stored.values()):
            return stored
        case list() if all(map(_is_named_template, stored)):
            return {each["name"]: each["template"] for each in stored}
    raise CheckpointError(f"{files.name}: chat_template must be text, or a list of entries with a name and a template")


def _is_named_template(entry: object) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in ("name", "template"))


def _backend(files: Files) -> tokenizers.Tokenizer | None:
    data = files.read_bytes("tokenizer.json")
    if data is None:
        return None
    try:
        text = data.decode(json.detect_encoding(data))  # As `json.loads` decodes bytes.
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise CheckpointError(
            f"{files.name}: tokenizer.json is not a tokenizer ({one_line(str(error))}); fetch it again"
        ) from None
    backend.no_truncation()  # Settings left over from training would change prompts in silence.
    backend.no_padding()
    return backend


def _text(files: Files, name: str) -> str | None:
    data = files.read_bytes(name)
    if data is None:
        return None
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise CheckpointError(f"{files.name}: {name} is not UTF-8 text; save it as UTF-8") from None
