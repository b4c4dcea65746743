"""Records transformers' answers, in float32 with eager attention, so that the tests need no torch.

With torch and transformers installed, run from the repository root: python -m tests.reference.record [NAME ...]
"""

import copy
import json
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    Mxfp4Config,
    RepetitionPenaltyLogitsProcessor,
)

from tests.reference import FOLDER, PUBLISHED, distance, families, tiny

PROMPT = (
    "The lighthouse keeper climbed the 112 steps every evening, lit the lamp, and wrote the weather in a "
    "small green book. One night in November, he looked out of the window and saw"
)
TINY_PROMPT_LENGTH = 57
GREEDY_TOKENS = 24
KEPT_LOGITS = 512
NOTICEABLE = 1e-3
ROUNDING = 1e-5
ABSENT_IF_NONE = ("intermediate_size", "num_attention_heads")


def auto_class(config: Any) -> Any:
    return AutoModelForImageTextToText if hasattr(config, "text_config") else AutoModelForCausalLM


def load(source: str | Path, dtype: torch.dtype = torch.float32) -> Any:
    config = AutoConfig.from_pretrained(source)
    options = {"quantization_config": Mxfp4Config(dequantize=True)} if hasattr(config, "quantization_config") else {}
    model, report = auto_class(config).from_pretrained(
        source, dtype=dtype, attn_implementation="eager", output_loading_info=True, **options
    )
    if any(report.values()):
        raise RuntimeError(f"transformers did not load {source} as it is: {report}")
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)  # Dequantised experts come as bfloat16.
    for module in model.modules():
        if hasattr(module, "limit"):
            module.limit = config.swiglu_limit  # gpt-oss's experts ignore the config's value.
    return model.eval()


def logits_of(model: Any, tokens: list[int]) -> torch.Tensor:
    return model(torch.tensor([tokens])).logits[0].float()


def continue_greedily(model: Any, tokens: list[int], penalty: float) -> list[int]:
    """Unlike `generate`, this heeds neither the generation config nor the end of text."""
    cache, pending, greedy = None, tokens, []
    for _ in range(GREEDY_TOKENS):
        result = model(torch.tensor([pending]), cache=cache, use_cache=True)
        scores = RepetitionPenaltyLogitsProcessor(penalty)(torch.tensor([tokens + greedy]), result.logits[:, -1])
        cache, pending = result.cache, [int(scores.argmax())]
        greedy += pending
    return greedy


def observe(model: Any, tokens: list[int], penalty: float = 1.0) -> dict[str, Any]:
    logits = logits_of(model, tokens)
    vocab_ids = np.sort(np.random.default_rng(0).permutation(logits.shape[1])[:KEPT_LOGITS])
    return {
        "tokens": tokens,
        "vocab_ids": vocab_ids,
        "logits": logits.numpy()[:, vocab_ids],
        "logsumexp": logits.logsumexp(-1).numpy(),
        "greedy": continue_greedily(model, tokens, penalty),
    }


def record_published(name: str) -> dict[str, Any]:
    tokenizer, model = AutoTokenizer.from_pretrained(PUBLISHED[name]), load(PUBLISHED[name])
    record = observe(model, tokenizer(PROMPT).input_ids)
    record |= {"prompt": PROMPT, "text": tokenizer.decode(record["greedy"], skip_special_tokens=True)}
    if name == "pythia":
        for key, run in (("logits_float32", model), ("logits_bfloat16", load(PUBLISHED[name], torch.bfloat16))):
            record[key] = logits_of(run, record["tokens"] + record["greedy"]).numpy()[:, record["vocab_ids"]]
    return record


def record_tiny(name: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        model = load(tiny.write_checkpoint(name, Path(folder)))
        return observe(model, tiny.random_bytes("prompt", (TINY_PROMPT_LENGTH,)).tolist())


def record_family(name: str) -> dict[str, Any]:
    case = families.MODELS[name]
    tokens = (tiny.random_bytes("prompt", (case.prompt_length,)) % families.SIZES["vocab_size"]).tolist()
    with tempfile.TemporaryDirectory() as temporary:
        config, shapes = saved_form(case, Path(temporary, "saved"))
        folder = families.seeded(config, shapes, case.weights).write(Path(temporary, "seeded"))
        model = load(folder)
        record = observe(model, tokens, families.PENALTY)
        if idle := [*idle_vectors(model, tokens), *idle_settings(case, folder, tokens)]:
            raise RuntimeError(f"{name} would pass with these wrong: {idle}")
    result = model(torch.tensor([tokens + record["greedy"]]))
    chosen = result.logits[0, len(tokens) - 1 : -1].log_softmax(-1)[range(GREEDY_TOKENS), record["greedy"]]
    record |= {"config": json.dumps(config), "shapes": json.dumps(shapes), "logprobs": chosen.numpy()}
    return record


def saved_form(case: families.Model, folder: Path) -> tuple[dict[str, Any], dict[str, list[int]]]:
    """The config and the tensors' shapes, as `save_pretrained` writes them."""
    settings = case.settings if "text_config" in case.settings else families.SIZES | case.settings
    given = {key: value for key, value in settings.items() if value is not None or key not in ABSENT_IF_NONE}
    config = AutoConfig.for_model(case.model_type, **copy.deepcopy(given))
    model = auto_class(config).from_config(config)
    model.save_pretrained(folder, save_original_format=not case.fused)
    with safe_open(folder / "model.safetensors", "pt") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    return json.loads((folder / "config.json").read_text()), shapes


def write_seeded(settings: dict[str, Any], draws: families.Draws, folder: Path) -> Path:
    """A checkpoint of any size, under the names that transformers uses in memory."""
    config = AutoConfig.for_model(**copy.deepcopy(settings))
    with torch.device("meta"):
        tensors = auto_class(config).from_config(config).state_dict()
    if config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
    matrices = {name: (0.0, shape[-1] ** -0.5) for name, shape in shapes.items() if len(shape) > 1}
    return families.seeded(settings, shapes, draws | matrices).write(folder)


def idle_vectors(model: Any, tokens: list[int]) -> Iterator[str]:
    """The norm weights, biases and sinks that could be replaced by ones or zeros unnoticed."""
    logits = logits_of(model, tokens).numpy()
    for name, tensor in model.state_dict().items():
        if (tensor.ndim <= 1 or "bias" in name) and not any(
            part in name for part in ("vision", "visual", "multi_modal", "mm_projector")
        ):
            kept = tensor.clone()
            tensor.fill_(name.endswith("weight"))
            change = distance(logits_of(model, tokens).numpy(), logits)
            # Without rotation, a key's bias shifts all of a query's scores alike, and so cannot matter.
            cancels = name.endswith("k_proj.bias") and change < ROUNDING
            if change < NOTICEABLE and not cancels:
                yield name
            tensor.copy_(kept)


def idle_settings(case: families.Model, folder: Path, tokens: list[int]) -> Iterator[str]:
    """The caps, clamps, multipliers, epsilons and windows that could be doubled unnoticed."""
    logits = logits_of(load(folder), tokens).numpy()
    config = json.loads((folder / "config.json").read_text())
    for key, value in case.settings.items():
        if isinstance(value, float) or (key == "sliding_window" and value):
            (folder / "config.json").write_text(json.dumps(config | {key: 2 * value}))
            if distance(logits_of(load(folder), tokens).numpy(), logits) < NOTICEABLE:
                yield key


def record_defaults(model_types: set[str]) -> dict[str, Any]:
    """Each family's config with nothing set, as JSON."""
    return {name: AutoConfig.for_model(name).to_json_string() for name in sorted(model_types)}


def record_mlx() -> dict[str, Any]:
    """One matrix in each of MLX's quantisations, and what MLX expands it to. This alone needs the `mlx` package."""
    import mlx.core as mx

    matrix, record = mx.array(np.random.default_rng(0).normal(size=(3, 128)), mx.float32), {}
    modes = {f"affine{bits}": {"bits": bits, "group_size": 32 if bits % 2 else 64} for bits in (2, 3, 4, 5, 6, 8)}
    for name, options in (modes | {"mxfp4": {"mode": "mxfp4"}}).items():
        parts = mx.quantize(matrix, **options)
        record |= {
            f"{name}.{key}": np.array(part) for key, part in zip(("weight", "scales", "biases"), parts, strict=False)
        }
        record[name] = np.array(mx.dequantize(*parts, **options).astype(mx.float32))
    return record


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    recorders = {
        **{name: partial(record_tiny, name) for name in tiny.CHECKPOINTS},
        **{name: partial(record_published, name) for name in PUBLISHED},
        **{f"recorded/{name}": partial(record_family, name) for name in families.MODELS},
        **{f"recorded/{name}": partial(record_defaults, types) for name, types in families.DEFAULTS.items()},
        "recorded/mlx": record_mlx,
    }
    for name in sys.argv[1:] or recorders:
        np.savez_compressed(FOLDER / f"{name}.npz", **recorders[name]())
        print("recorded", name)
