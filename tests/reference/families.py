"""A tiny model of every family, and of some that only a user's family file describes.

`record.py` has transformers build each model from its settings and save it. The record keeps that config and the
saved tensors' names and shapes, from which `write_checkpoint` makes the same seeded weights with NumPy alone.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tests.reference import FOLDER, answers, tiny

PENALTY = 4.0
"""Greedy decoding runs under this repetition penalty, or a tiny model would repeat one token."""

HIDDEN = 64
SIZES = {
    "hidden_size": HIDDEN,
    "intermediate_size": 80,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "vocab_size": 96,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}


@dataclass(frozen=True)
class Model:
    model_type: str
    settings: dict[str, Any] = field(default_factory=dict)
    fused: bool = False
    """Saved under the names that transformers uses in memory, instead of the published ones."""


def rope(kind: str = "default", theta: float = 100.0, **settings: Any) -> dict[str, Any]:
    return {"rope_type": kind, "rope_theta": theta, **settings}


# An epsilon is large here, so that a wrong one shows.
COMMON = {"num_key_value_heads": 2, "rms_norm_eps": 0.05, "rope_parameters": rope()}
SHORT = {"original_max_position_embeddings": 16}
WINDOW = {"sliding_window": 6}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GROUPED = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
GRANITE = COMMON | {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
}
GEMMA = COMMON | WINDOW | {"head_dim": 24, "query_pre_attn_scalar": 40}
GEMMA3 = GEMMA | {
    "num_hidden_layers": 3,
    "sliding_window_pattern": 3,
    "rope_parameters": {"full_attention": rope("linear", 500.0, factor=4.0), "sliding_attention": rope(theta=20.0)},
}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 16}
MULTIMODAL = {"text_config": SIZES | GEMMA3, "vision_config": VISION | {"patch_size": 8}, "mm_tokens_per_image": 1}
MIXTRAL = COMMON | EXPERTS | WINDOW
MIMO = (
    COMMON
    | GROUPED
    | WINDOW
    | {
        "num_hidden_layers": 3,
        "num_key_value_heads": 1,
        "head_dim": 24,
        "v_head_dim": 16,
        "attention_value_scale": 0.6,
        "attention_bias": True,
        "layer_types": ["full_attention", "sliding_attention", "full_attention"],
        "rope_parameters": {
            "full_attention": rope(theta=500.0, partial_rotary_factor=0.334),
            "sliding_attention": rope(theta=20.0, partial_rotary_factor=0.5),
        },
    }
)
LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=0.5, high_freq_factor=2.0, **SHORT)
LONGROPE = rope("longrope", partial_rotary_factor=0.5, short_factor=[1, 1, 1.1, 1.2], long_factor=[1, 2, 4, 8])

BUNDLED = {
    "gpt_oss": Model(
        "gpt_oss",
        COMMON
        | EXPERTS
        | WINDOW
        | {
            "head_dim": 24,
            "swiglu_limit": 1.5,
            "swiglu_alpha": 1.2,
            "rope_parameters": rope("yarn", factor=16.0, truncate=False, beta_fast=2.0, beta_slow=0.2, **SHORT),
        },
    ),
    "llama": Model("llama", COMMON | {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}),
    "mistral": Model("mistral", COMMON | WINDOW | {"head_dim": 24, "hidden_act": "relu"}),
    "mixtral": Model("mixtral", MIXTRAL),
    "qwen2": Model(
        "qwen2",
        COMMON | WINDOW | {"use_sliding_window": True, "max_window_layers": 1, "tie_word_embeddings": True},
    ),
    "qwen3": Model("qwen3", COMMON | {"head_dim": 32, "rope_parameters": rope("yarn", factor=16.0, **SHORT)}),
    "qwen3_moe": Model(
        "qwen3_moe",
        COMMON
        | EXPERTS
        | WINDOW
        | {
            "num_hidden_layers": 4,
            "moe_intermediate_size": 24,
            "decoder_sparse_step": 2,
            "mlp_only_layers": [3],
            "use_sliding_window": True,
        },
    ),
    "gemma2": Model("gemma2", GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0}),
    "gemma3_text": Model("gemma3_text", GEMMA3 | {"final_logit_softcapping": 3.0}),
    "gemma3": Model("gemma3", MULTIMODAL),
    "phi3": Model("phi3", COMMON | SHORT | WINDOW | {"rope_parameters": LONGROPE}),
    "olmo2": Model("olmo2", COMMON | {"attention_bias": True, "hidden_act": "relu2"}),
    "granite": Model("granite", GRANITE | {"mlp_bias": True, "hidden_act": "gelu"}),
    "granitemoe": Model("granitemoe", GRANITE | EXPERTS),
    "gpt2": Model("gpt2", {"layer_norm_epsilon": 0.05, "n_inner": 80}),
    "gpt_neox": Model(
        "gpt_neox", {"layer_norm_eps": 0.05, "hidden_act": "relu", "rope_parameters": rope(partial_rotary_factor=0.5)}
    ),
    "glm4_moe": Model(
        "glm4_moe",
        COMMON | GROUPED | {"head_dim": 24, "use_qk_norm": True, "attention_bias": True, "n_shared_experts": 2},
    ),
    "mimo_v2_flash": Model("mimo_v2_flash", MIMO),
}
FUSED = {f"{name}_fused": Model(name, BUNDLED[name].settings, True) for name in ("mixtral", "gemma3", "mimo_v2_flash")}

UNBUNDLED = {
    "cohere": Model(
        "cohere", {"num_key_value_heads": 2, "layer_norm_eps": 0.05, "logit_scale": 0.5, "rope_parameters": rope()}
    ),
    "nemotron": Model("nemotron", {"num_key_value_heads": 2, "norm_eps": 0.05, "rope_parameters": rope()}),
    "nemotron_h": Model(
        "nemotron_h",
        GROUPED
        | {
            "layers_block_type": ["full_attention", "moe", "mlp"],
            "num_key_value_heads": 2,
            "head_dim": 16,
            "layer_norm_epsilon": 0.05,
            "moe_shared_expert_intermediate_size": 40,
            "norm_topk_prob": False,
        },
    ),
    "olmoe": Model("olmoe", COMMON | EXPERTS | {"clip_qkv": 1.2}),
    "phi": Model(
        "phi", {"num_key_value_heads": 2, "layer_norm_eps": 0.05, "qk_layernorm": True, "rope_parameters": rope()}
    ),
}
"""Each has a family file in `tests/compatibility/user_families/`, except Phi, whose file the tutorial writes."""

MODELS = BUNDLED | FUSED | UNBUNDLED


def record_of(name: str) -> dict[str, Any]:
    """Adds to `answers`: the saved `config` and `shapes` as JSON, and the `logprobs` of `greedy`.

    Phi's record also has transformers' `hidden_states`.
    """
    return answers(f"recorded/{name}")


def config_of(name: str) -> dict[str, Any]:
    return json.loads(record_of(name)["config"])


def shapes_of(name: str) -> dict[str, list[int]]:
    return json.loads(record_of(name)["shapes"])


def user_family(name: str) -> Path:
    return FOLDER.parent / "compatibility" / "user_families" / f"{name}.yaml"


def seeded(config: dict[str, Any], shapes: dict[str, list[int]]) -> tiny.Checkpoint:
    tensors: tiny.Tensors = {}
    for name, shape in shapes.items():
        if "bias" in name or "sinks" in name:
            tensors |= tiny.uniform(name, tuple(shape), std=0.3, mean=2 if "sink" in name else 0)
        elif len(shape) == 1:
            tensors |= tiny.uniform(name, tuple(shape), std=0.25, mean=1)
        else:
            tensors |= tiny.uniform(name, tuple(shape), std=1.2 * HIDDEN**-0.5)
    return tiny.Checkpoint(config, [tensors])


def write_checkpoint(name: str, folder: Path) -> Path:
    return seeded(config_of(name), shapes_of(name)).write(folder)
