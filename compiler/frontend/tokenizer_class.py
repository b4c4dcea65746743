"""What transformers' tokenizer classes change in a tokenizer.json.

Most classes load the file as it is. Those here keep its vocabulary, but normalise and split text in their own way.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from compiler.errors import warn
from compiler.weights.files import Files

_QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|\p{{N}}"
    r"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_TEKKEN_PATTERN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_MISTRAL_TYPES = (None, "ministral", "ministral3", "mistral", "mistral3")
"""None is for a tokenizer that comes without a config."""


class _TokenizerClass(NamedTuple):
    configure: Callable[[tokenizers.Tokenizer, dict[str, Any]], None]
    special_tokens: dict[str, str]
    """Its defaults."""
    model_types: tuple[str, ...] = ()
    """Those that get it if their files name no class."""
    is_byte_level: bool = True


def apply_tokenizer_class(backend: tokenizers.Tokenizer, files: Files, settings: dict[str, Any]) -> dict[str, str]:
    """Changes `backend` as the checkpoint's class does, and returns that class's default special tokens."""
    chosen = _CLASSES.get(_class_name(files, settings))
    if chosen is None or not isinstance(backend.model, models.BPE):
        return {}
    # Checkpoints often name the class of a tokenizer of another kind, which could not encode with their vocabulary.
    if chosen.is_byte_level != isinstance(backend.decoder, decoders.ByteLevel):
        return {}
    chosen.configure(backend, settings)
    return {name: text for name, text in chosen.special_tokens.items() if backend.token_to_id(text) is not None}


def apply_mistral_pattern(backend: tokenizers.Tokenizer, files: Files, settings: dict[str, Any]) -> None:
    """Some of Mistral's Tekken tokenizers were published with another model's pattern for words."""
    steps = backend.pre_tokenizer
    if files.config().get("model_type") not in _MISTRAL_TYPES or not isinstance(steps, pre_tokenizers.Sequence):
        return
    match json.loads(steps.__getstate__()).get("pretokenizers"):
        case [{"type": "Split", "pattern": {"Regex": pattern}}, *_] if pattern != _TEKKEN_PATTERN:
            if settings.get("fix_mistral_regex"):
                steps[0] = pre_tokenizers.Split(tokenizers.Regex(_TEKKEN_PATTERN), "isolated")
            elif "fix_mistral_regex" not in settings and backend.token_to_id("[INST]") is not None:
                warn(
                    f"{files.name}: tokenizer.json splits words by another pattern than Mistral's own; to mend that, "
                    'pass as `tokenizer` a copy whose tokenizer_config.json has "fix_mistral_regex": true'
                )


def _class_name(files: Files, settings: dict[str, Any]) -> str:
    config = files.config()
    model_type = config.get("model_type")
    if "auto_map" in settings or model_type in _LOADED_AS_IT_IS or files.name in _IDS_LOADED_AS_THEY_ARE:
        return ""
    declared = settings.get("tokenizer_class") or config.get("tokenizer_class")
    if isinstance(declared, str) and model_type not in _DECLARE_THE_WRONG_CLASS:
        return declared.removesuffix("Fast")
    return next((name for name, each in _CLASSES.items() if model_type in each.model_types), "")


def _llama(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    """SentencePiece's leading space starts the text. With `legacy`, one also follows each special token."""
    adds_space = settings.get("add_prefix_space") is not False
    steps = _sentencepiece_decoders()
    scheme = "never"
    if adds_space:
        scheme = "always" if settings.get("legacy") else "first"
        steps.append(decoders.Strip(" ", left=1))
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace("▁", prepend_scheme=scheme, split=False)
    backend.decoder = decoders.Sequence(steps)


def _gemma(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.pre_tokenizer = None
    backend.decoder = decoders.Sequence(_sentencepiece_decoders())


def _gpt2(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    backend.normalizer = None
    backend.pre_tokenizer = _byte_level(settings)


def _gpt_neox(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = _byte_level(settings)
    backend.post_processor = None


def _cohere(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    digits = pre_tokenizers.Digits(individual_digits=True)
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence([digits, _byte_level(settings)])


def _qwen2(backend: tokenizers.Tokenizer, settings: dict[str, Any], letters: str = r"\p{L}") -> None:
    words = pre_tokenizers.Split(tokenizers.Regex(_QWEN_PATTERN.format(letters=letters)), "isolated")
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, _byte_level(settings, use_regex=False)])


def _qwen3_5(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    _qwen2(backend, settings, letters=r"\p{L}\p{M}")


def _sentencepiece_decoders() -> list[decoders.Decoder]:
    return [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]


def _byte_level(settings: dict[str, Any], *, use_regex: bool = True) -> pre_tokenizers.PreTokenizer:
    return pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")), use_regex=use_regex)


_GPT2_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
_QWEN_TOKENS = dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>")
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_GEMMA_TOKENS = {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")}
_COHERE_TOKENS = {"bos_token": "<BOS_TOKEN>", "eos_token": "<|END_OF_TURN_TOKEN|>", "pad_token": "<PAD>"}
_CLASSES = {
    "LlamaTokenizer": _TokenizerClass(_llama, _LLAMA_TOKENS, is_byte_level=False),
    "GemmaTokenizer": _TokenizerClass(
        _gemma, _GEMMA_TOKENS, ("gemma", "gemma2", "gemma3", "gemma3_text"), is_byte_level=False
    ),
    "GPT2Tokenizer": _TokenizerClass(_gpt2, _GPT2_TOKENS, ("gpt2", "gptj", "opt", "phi", "starcoder2")),
    "GPTNeoXTokenizer": _TokenizerClass(
        _gpt_neox, _GPT2_TOKENS | {"pad_token": "<|padding|>"}, ("gpt_neox", "mamba2", "olmo", "olmoe")
    ),
    "CohereTokenizer": _TokenizerClass(_cohere, _COHERE_TOKENS, ("cohere", "cohere2")),
    "Qwen2Tokenizer": _TokenizerClass(_qwen2, _QWEN_TOKENS, ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next")),
    "Qwen3_5Tokenizer": _TokenizerClass(
        _qwen3_5, _QWEN_TOKENS, ("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_5_text", "qwen4", "qwen4_moe")
    ),
}
_DECLARE_THE_WRONG_CLASS = ("qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text")
_IDS_LOADED_AS_THEY_ARE = ("allenai/dolma2-tokenizer",)
_LOADED_AS_IT_IS = (
    *("ernie4_5", "ernie4_5_moe", "glm", "glm4", "glm4_moe", "glm4_moe_lite", "gpt_bigcode", "granite", "granitemoe"),
    *("granitemoehybrid", "kimi_linear", "mimo_v2_flash", "minimax_m2", "ministral", "ministral3", "mistral"),
    *("mistral3", "mixtral", "nemotron", "olmo2", "olmo3", "phi3", "stablelm"),
)
"""Model types for which transformers disregards the class that the files name."""
