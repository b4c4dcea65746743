"""Records transformers' answers, in float32 with eager attention, so that the tests need no torch.

With torch and transformers installed, run from the repository root: python -m tests.reference.record [NAME ...]
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Mxfp4Config

from tests.reference import FOLDER, PUBLISHED, tiny

PROMPT = (
    "The lighthouse keeper climbed the 112 steps every evening, lit the lamp, and wrote the weather in a "
    "small green book. One night in November, he looked out of the window and saw"
)
TINY_PROMPT_LENGTH = 57
GREEDY_TOKENS = 24
KEPT_LOGITS = 512


def load(source: str | Path, dtype: torch.dtype = torch.float32) -> Any:
    config = AutoConfig.from_pretrained(source)
    options = {"quantization_config": Mxfp4Config(dequantize=True)} if hasattr(config, "quantization_config") else {}
    model, report = AutoModelForCausalLM.from_pretrained(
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


def continue_greedily(model: Any, tokens: list[int]) -> list[int]:
    """Unlike `generate`, this heeds neither the generation config nor the end of text."""
    cache, pending, greedy = None, tokens, []
    for _ in range(GREEDY_TOKENS):
        result = model(torch.tensor([pending]), past_key_values=cache, use_cache=True)
        cache, pending = result.past_key_values, [int(result.logits[0, -1].argmax())]
        greedy += pending
    return greedy


def observe(model: Any, tokens: list[int]) -> dict[str, Any]:
    logits = logits_of(model, tokens)
    vocab_ids = np.sort(np.random.default_rng(0).permutation(logits.shape[1])[:KEPT_LOGITS])
    return {
        "tokens": tokens,
        "vocab_ids": vocab_ids,
        "logits": logits.numpy()[:, vocab_ids],
        "logsumexp": logits.logsumexp(-1).numpy(),
        "greedy": continue_greedily(model, tokens),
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


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or [*tiny.CHECKPOINTS, *PUBLISHED]:
        np.savez_compressed(FOLDER / f"{name}.npz", **(record_published if name in PUBLISHED else record_tiny)(name))
        print("recorded", name)
