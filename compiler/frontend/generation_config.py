"""What a checkpoint says about generating: its end-of-text tokens, those to suppress, and its default sampling."""

from typing import Any

from compiler.engine.messages import MAX_LISTED_TOKENS
from compiler.errors import CheckpointError, RequestError, warn
from compiler.frontend.sampling import Sampling
from compiler.quoting import quote
from compiler.token_ids import is_integer
from compiler.weights.files import Files

_SAMPLING_FIELDS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",  # After its upper bound, against which it is checked.
    "stop_strings": "stop",
}
"""The field of `Sampling` for each key of generation_config.json."""

_UNSUPPORTED = {
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale", "num_beams", "typical_p"), 1),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "min_length"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(("bad_words_ids", "begin_suppress_tokens", "dola_layers", "force_words_ids", "sequence_bias")),
    **dict.fromkeys(("exponential_decay_length_penalty", "forced_bos_token_id", "forced_eos_token_id")),
    **dict.fromkeys(("max_time", "top_h", "watermarking_config")),
}
"""The keys that change a reply in transformers, each with the value at which it does not."""


def sampling_defaults(files: Files, generation_config: dict[str, Any]) -> dict[str, Any]:
    """Keyword arguments for `Sampling`, which accepts them together."""
    place = f"{files.name}: generation_config.json"
    defaults: dict[str, Any] = {}
    for key, name in _SAMPLING_FIELDS.items():
        value = generation_config.get(key)
        if value is None or value == []:
            continue
        try:
            Sampling(**defaults, **{name: value})
        except RequestError as error:
            warn(f"{place}: {key} is ignored, since {error}")
        else:
            defaults[name] = value
    do_sample = generation_config.get("do_sample")
    if do_sample is False:
        defaults["temperature"] = 0.0
    elif not isinstance(do_sample, bool | None):
        warn(f"{place}: do_sample is ignored, since it must be true or false, not {quote(do_sample)}")
    for key, neutral in _UNSUPPORTED.items():
        if generation_config.get(key) not in (None, [], neutral):
            warn(f"{place}: {key} is not supported, so replies may differ from those of transformers")
    return defaults


def suppressed_token_ids(files: Files, generation_config: dict[str, Any]) -> frozenset[int]:
    """Like the end tokens, they hold for every request: Gemma 4 writes its image markers into text without them."""
    ids = generation_config.get("suppress_tokens") or []
    if isinstance(ids, list) and len(ids) <= MAX_LISTED_TOKENS and all(map(is_integer, ids)):
        return frozenset(ids)
    warn(
        f"{files.name}: generation_config.json: suppress_tokens is ignored, "
        f"since it must be a list of at most {MAX_LISTED_TOKENS:,} token ids, not {quote(ids)}"
    )
    return frozenset()


def configured_eos_token_ids(files: Files, generation_config: dict[str, Any]) -> list[int]:
    config = files.read_json("config.json")
    text_config = config.get("text_config") or {}
    if not isinstance(text_config, dict):
        raise CheckpointError(f"{files.name}: `text_config` in config.json must be an object, not {quote(text_config)}")
    sources = [("config.json", config), ("config.json", text_config), ("generation_config.json", generation_config)]
    eos_token_ids = []
    for filename, source in sources:
        ids = source.get("eos_token_id")
        if ids is None:
            continue
        for token in ids if isinstance(ids, list) else [ids]:
            if not is_integer(token):
                raise CheckpointError(
                    f"{files.name}: eos_token_id in {filename} must be a token id or a list of them, not {quote(token)}"
                )
            eos_token_ids.append(token)
    return eos_token_ids
