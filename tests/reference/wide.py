"""Each family at the width and head geometry of a published model, with few layers and a small vocabulary."""

import json
from pathlib import Path
from typing import Any

from compiler.spec import literal_spec
from tests.reference import families

VOCAB = 2048


def _sizes(hidden: int, width: int, heads: int, kv_heads: int, head_dim: int, **settings: Any) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
    } | settings


# Windows are cut to be shorter than a test's prompt, and the largest numbers of experts to save memory.
_WINDOW = {"sliding_window": 100}
_GRANITE = {"embedding_multiplier": 12, "attention_multiplier": 1 / 64, "residual_multiplier": 0.22}
_LONGROPE = {"type": "longrope", "short_factor": [1] * 48, "long_factor": list(range(1, 49))}
_LLAMA3 = {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 512}
_GROUPED = {"n_routed_experts": 32, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}

SETTINGS = {
    "gpt_oss": _sizes(2880, 2880, 64, 8, 64, num_local_experts=32, quantization_config={"quant_method": "mxfp4"}),
    "llama": _sizes(4096, 14336, 32, 8, 128, rope_scaling=_LLAMA3),
    "mistral": _sizes(4096, 14336, 32, 8, 128, **_WINDOW),
    "mixtral": _sizes(4096, 14336, 32, 8, 128),
    "qwen2": _sizes(3584, 18944, 28, 4, 128),
    "qwen3": _sizes(4096, 12288, 32, 8, 128),
    "qwen3_moe": _sizes(2048, 6144, 32, 4, 128, norm_topk_prob=True),
    "gemma2": _sizes(3584, 14336, 16, 8, 256, **_WINDOW),
    "gemma3_text": _sizes(1152, 6912, 4, 1, 256, sliding_window_pattern=2, **_WINDOW),
    "phi3": _sizes(3072, 8192, 32, 32, 96, rope_scaling=_LONGROPE, original_max_position_embeddings=512, **_WINDOW),
    "olmo2": _sizes(4096, 11008, 32, 32, 128),
    "granite": _sizes(2048, 8192, 32, 8, 64, **_GRANITE),
    "granitemoe": _sizes(1024, 512, 16, 8, 64, num_local_experts=32, num_experts_per_tok=8, **_GRANITE),
    "gpt2": _sizes(1600, 6400, 25, 25, 64),
    "gpt_neox": _sizes(2560, 10240, 32, 32, 80),
    "glm4_moe": _sizes(4096, 10944, 96, 8, 128, attention_bias=True, use_qk_norm=True, **_GROUPED),
    "mimo_v2_flash": _sizes(4096, 16384, 64, 4, 192, n_routed_experts=32),
    "cohere": _sizes(4096, 14336, 32, 8, 128, layer_norm_eps=1e-5, logit_scale=0.125),
    "olmoe": _sizes(2048, 1024, 16, 16, 128, clip_qkv=2, num_experts=64, num_experts_per_tok=8, norm_topk_prob=False),
}


def write_spec(name: str, folder: Path) -> Path:
    """A literal spec of two layers, between which a family's layer types differ."""
    common = {"model_type": name, "num_hidden_layers": 2, "vocab_size": VOCAB, "max_position_embeddings": 1024}
    config, spec = folder / "config.json", folder / f"{name}.yaml"
    config.write_text(json.dumps(common | SETTINGS[name]))
    spec.write_text(literal_spec(families.user_family(name) if name in families.UNBUNDLED else None, config))
    return spec
