"""A tiny model of every family, and of some that only a user's family file describes.

`record.py` has transformers build each model from its settings and save it. The record keeps that config and the
saved tensors' names and shapes, from which `write_checkpoint` makes the same seeded weights with NumPy alone.
"""

import json
from fnmatch import fnmatchcase
from importlib import import_module
from pathlib import Path
from typing import Any

from tests.reference import FOLDER, answers, tiny
from tests.reference.cases import (
    COMMON,
    EXPERTS,
    GROUPED,
    HIDDEN,
    SHORT,
    SIZES,
    VISION,
    WINDOW,
    Draws,
    Group,
    Model,
    rope,
)

PENALTY = 4.0
"""Greedy decoding runs under this repetition penalty, or a tiny model would repeat one token."""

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
YARN = rope("yarn", factor=16.0, **SHORT)
HALF = rope(partial_rotary_factor=0.5)
QUARTER = rope(partial_rotary_factor=0.25)
ONE_WINDOW = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
BIASED = {"attention_bias": True}
TIED = {"tie_word_embeddings": True}
UNTIED = {"tie_word_embeddings": False}
LAYER_NORM = {"num_key_value_heads": 2, "layer_norm_eps": 0.05, "rope_parameters": rope()}
COHERE = LAYER_NORM | {"logit_scale": 0.5}
COHERE_MOE = WINDOW | {
    "num_hidden_layers": 3,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "logit_scale": 0.5,
    "rope_parameters": rope(),
    "sliding_window_pattern": 2,
    "first_k_dense_replace": 1,
    "prefix_dense_intermediate_size": 48,
    "num_experts": 4,
    "num_experts_per_tok": 3,
    "num_shared_experts": 2,
    "expert_selection_fn": "sigmoid",
    "norm_topk_prob": False,
}
STARCODER = {"num_key_value_heads": 1, "norm_epsilon": 0.05, "rope_parameters": rope()}
MINIMAX = COMMON | EXPERTS | {"head_dim": 24, "rotary_dim": 12}
# None leaves out one of `SIZES` that a config does not have.
GPT = {"intermediate_size": None, "layer_norm_epsilon": 0.05, "n_inner": 80}
FALCON = {"intermediate_size": None, "layer_norm_epsilon": 0.05, "ffn_hidden_size": 80, "rope_parameters": rope()}
OPT = {"intermediate_size": None, "ffn_dim": 80}
ERNIE_MOE = COMMON | {
    "num_hidden_layers": 3,
    "use_bias": True,
    "moe_num_experts": 4,
    "moe_k": 2,
    "moe_intermediate_size": 24,
    "moe_num_shared_experts": 3,
    "moe_layer_start_index": 0,
    "moe_layer_interval": 2,
}
QWEN2_MOE = (
    COMMON
    | WINDOW
    | {
        "use_sliding_window": True,
        "decoder_sparse_step": 2,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
        "moe_intermediate_size": 24,
        "shared_expert_intermediate_size": 40,
    }
)
HUNYUAN = COMMON | {"head_dim": 24, "rope_parameters": rope("dynamic", alpha=5.0, factor=1.0)}
MINISTRAL3 = COMMON | {"head_dim": 24, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.4}}
AFMOE = (
    COMMON
    | WINDOW
    | BIASED
    | {
        "head_dim": 24,
        "global_attn_every_n_layers": 2,
        "mup_enabled": True,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "num_shared_experts": 3,
        "moe_intermediate_size": 24,
        "route_scale": 2.5,
    }
)
LLAMA4 = (
    COMMON
    | EXPERTS
    | {
        "head_dim": 24,
        "intermediate_size": 24,
        "intermediate_size_mlp": 80,
        "interleave_moe_layer_step": 2,
        "no_rope_layer_interval": 2,
        "attention_chunk_size": 7,
        "floor_scale": 10,
        "attn_scale": 0.4,
        "rope_parameters": LLAMA3,
    }
)
MAVERICK = LLAMA4 | {"use_qk_norm": False, "num_experts_per_tok": 1, "no_rope_layers": [0, 1]}
LLAMA4_VISION = VISION | {"patch_size": 8, "vision_output_dim": 8, "projector_input_dim": 8, "projector_output_dim": 8}


def mistral3(text_type: str, settings: dict[str, Any]) -> dict[str, Any]:
    text = SIZES | settings | {"model_type": text_type}
    return {"text_config": text, "vision_config": VISION | {"model_type": "pixtral", "patch_size": 8}}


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
    "opt_post_norm": Model("opt", OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 48}),
    "afmoe": Model("afmoe", AFMOE),
    "apertus": Model("apertus", COMMON | BIASED | {"rope_parameters": LLAMA3}),
    "llama4_text": Model("llama4_text", LLAMA4 | BIASED),
    "cohere": Model("cohere", COHERE),
    "nemotron": Model("nemotron", {"num_key_value_heads": 2, "norm_eps": 0.05, "rope_parameters": rope()}),
    "olmoe": Model("olmoe", COMMON | EXPERTS | {"clip_qkv": 1.2}),
    "phi": Model("phi", LAYER_NORM | {"qk_layernorm": True}),
    "phi_tied": Model("phi", LAYER_NORM | TIED | {"hidden_act": "relu", "rope_parameters": QUARTER}),
    "nemotron_biased": Model(
        "nemotron",
        BIASED | TIED | {"num_key_value_heads": 1, "head_dim": 24, "mlp_bias": True, "rope_parameters": QUARTER},
    ),
    "cohere_qk_norm": Model("cohere", COHERE | BIASED | UNTIED | {"use_qk_norm": True, "rope_parameters": LLAMA3}),
    "cohere2": Model("cohere2", COHERE | WINDOW | BIASED | UNTIED | {"sliding_window_pattern": 2}),
    "cohere2_moe": Model("cohere2_moe", COHERE_MOE | {"layer_norm_eps": 0.05}),
    "smollm3": Model(
        "smollm3",
        COMMON | WINDOW | BIASED | UNTIED | {"mlp_bias": True, "use_sliding_window": True, "no_rope_layers": [0, 1]},
    ),
    "olmo": Model("olmo", BIASED | TIED | {"num_key_value_heads": 2, "clip_qkv": 1.2, "rope_parameters": rope()}),
    "olmo3": Model(
        "olmo3",
        COMMON
        | BIASED
        | ONE_WINDOW
        | {"rope_parameters": {"full_attention": YARN, "sliding_attention": rope(theta=20.0)}},
    ),
    "starcoder2": Model("starcoder2", STARCODER | WINDOW),
    "starcoder2_unbiased": Model("starcoder2", STARCODER | UNTIED | {"use_bias": False, "hidden_act": "relu"}),
    "exaone4": Model("exaone4", COMMON | WINDOW | {"sliding_window_pattern": 2, "rope_parameters": LLAMA3}),
    "exaone4_global": Model(
        "exaone4", COMMON | TIED | {"head_dim": 24, "sliding_window": None, "layer_types": ["full_attention"] * 2}
    ),
    "glm": Model("glm", COMMON | {"head_dim": 24, "rope_parameters": QUARTER}),
    "glm4": Model("glm4", COMMON | TIED | {"head_dim": 24, "attention_bias": False}),
    "minimax_m2": Model("minimax_m2", MINIMAX),
    "seed_oss": Model(
        "seed_oss", COMMON | {"head_dim": 24, "attention_bias": False, "attention_out_bias": True, "mlp_bias": True}
    ),
    "gemma": Model("gemma", COMMON | BIASED | {"head_dim": 24}),
    "falcon": Model("falcon", FALCON),
    "falcon_grouped": Model("falcon", FALCON | UNTIED | {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "falcon_sequential": Model(
        "falcon", FALCON | {"multi_query": False, "parallel_attn": False, "bias": True, "activation": "relu"}
    ),
    "gptj": Model("gptj", GPT | {"rotary_dim": 8, "activation_function": "relu"}),
    "gpt2_scaled_by_layer": Model("gpt2", GPT | {"scale_attn_by_inverse_layer_idx": True}),
    "gpt_bigcode": Model("gpt_bigcode", GPT),
    "gpt_bigcode_multi_head": Model("gpt_bigcode", GPT | UNTIED | {"multi_query": False, "scale_attn_weights": False}),
    "opt": Model("opt", OPT | {"activation_function": "gelu"}),
    "opt_bare": Model(
        "opt",
        OPT | UNTIED | {"enable_bias": False, "layer_norm_elementwise_affine": False, "_remove_final_layer_norm": True},
    ),
    "stablelm": Model("stablelm", LAYER_NORM | {"use_qkv_bias": True, "rope_parameters": HALF}),
    "stablelm_parallel": Model("stablelm", LAYER_NORM | TIED | {"use_parallel_residual": True, "qk_layernorm": True}),
    "ernie4_5": Model("ernie4_5", COMMON | UNTIED | {"head_dim": 24, "use_bias": True}),
    "ernie4_5_moe": Model("ernie4_5_moe", ERNIE_MOE),
    "qwen2_moe": Model("qwen2_moe", QWEN2_MOE),
    "hunyuan_v1_dense": Model("hunyuan_v1_dense", HUNYUAN | BIASED | TIED),
    "hunyuan_v1_moe": Model("hunyuan_v1_moe", HUNYUAN | {"num_experts": 4, "moe_topk": [3, 2]}),
    "ministral": Model("ministral", COMMON | ONE_WINDOW | {"head_dim": 24}),
    "ministral3": Model("ministral3", MINISTRAL3 | WINDOW),
    "mistral3": Model("mistral3", mistral3("mistral", COMMON | {"sliding_window": None}) | UNTIED),
    "mistral3_ministral3": Model("mistral3", mistral3("ministral3", MINISTRAL3)),
    "nanochat": Model("nanochat", COMMON | BIASED | {"final_logit_softcapping": 3.0}),
    "llama4": Model("llama4", {"text_config": SIZES | MAVERICK, "vision_config": LLAMA4_VISION}),
}
"""The quick run leaves out the cases that compile these."""

QUICK = {"gpt_oss", "gpt2", "gemma3_text", "afmoe"}
"""Those that the quick tests compile."""


def fused(name: str, **changes: Any) -> Model:
    return Model(BUNDLED[name].model_type, BUNDLED[name].settings | changes, fused=True)


FUSED = {
    "mixtral_fused": fused("mixtral"),
    "gemma3_fused": fused("gemma3"),
    "mimo_v2_flash_fused": fused("mimo_v2_flash"),
    "olmoe_fused": fused("olmoe", norm_topk_prob=True, attention_bias=True),
    "cohere2_moe_fused": Model(
        "cohere2_moe",
        COHERE_MOE
        | {
            "rms_norm_eps": 0.05,
            "expert_selection_fn": "softmax",
            "shared_expert_combination_strategy": "sum",
            "prefix_dense_sliding_window_pattern": 2,
        },
        fused=True,
    ),
    "minimax_m2_fused": fused("minimax_m2"),
    "ernie4_5_moe_fused": fused("ernie4_5_moe", moe_num_shared_experts=0, moe_layer_end_index=1, moe_layer_interval=1),
    "qwen2_moe_fused": fused("qwen2_moe", qkv_bias=False, norm_topk_prob=False),
    "hunyuan_v1_moe_fused": fused("hunyuan_v1_moe", moe_topk=2, rope_parameters=YARN),
    "afmoe_fused": fused("afmoe", mup_enabled=False, num_dense_layers=0),
    "mistral3_fused": fused("mistral3"),
}
"""The families whose names differ in memory. Some take the chance to try other settings."""

UNBUNDLED = {
    "nemotron_h_without_mamba": Model(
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
    "bitnet": Model("bitnet", COMMON),
}
"""`tests/compatibility/` has a user's family for this Nemotron-H, and the tutorial writes BitNet's."""

GROUPS: dict[str, Group] = {
    path.stem.removesuffix("_families"): import_module(f"tests.reference.{path.stem}").GROUP
    for path in sorted(FOLDER.glob("*_families.py"))
}

# The first has no sizes of its own, and the second has heads of an odd size.
DEFAULTS = {"defaults": {model.model_type for model in BUNDLED.values()} - {"mistral3", "glm4_moe"}}
"""For each record of default configs, its model types."""

for _name, _group in GROUPS.items():
    BUNDLED |= _group.bundled
    FUSED |= _group.fused
    DEFAULTS[f"{_name}_defaults"] = {model.model_type for model in _group.bundled.values()} - set(_group.no_default)

MODELS = BUNDLED | FUSED | UNBUNDLED


def record_of(name: str) -> dict[str, Any]:
    """Adds to `answers`: the saved `config` and `shapes` as JSON, and the `logprobs` of `greedy`."""
    return answers(f"recorded/{name}")


def config_of(name: str) -> dict[str, Any]:
    return json.loads(record_of(name)["config"])


def shapes_of(name: str) -> dict[str, list[int]]:
    return json.loads(record_of(name)["shapes"])


def user_family(name: str) -> Path:
    return FOLDER.parent / "compatibility" / "user_families" / f"{name}.yaml"


def seeded(config: dict[str, Any], shapes: dict[str, list[int]], draws: Draws | None = None) -> tiny.Checkpoint:
    tensors: tiny.Tensors = {}
    for name, shape in shapes.items():
        if matches := [draw for pattern, draw in (draws or {}).items() if fnmatchcase(name, pattern)]:
            mean, std = matches[0]
            tensors |= tiny.uniform(name, tuple(shape), std=std, mean=mean)
        elif "bias" in name or "sinks" in name:
            tensors |= tiny.uniform(name, tuple(shape), std=0.3, mean=2 if "sink" in name else 0)
        elif name.endswith("act_fn.eps"):  # xIELU's is an upper bound on negative inputs.
            tensors |= tiny.uniform(name, tuple(shape), std=0.1, mean=-0.5)
        elif len(shape) <= 1 or "norm" in name:
            tensors |= tiny.uniform(name, tuple(shape), std=0.25, mean=1)
        else:
            tensors |= tiny.uniform(name, tuple(shape), std=1.2 * HIDDEN**-0.5)
    return tiny.Checkpoint(config, [tensors])


def write_checkpoint(name: str, folder: Path) -> Path:
    return seeded(config_of(name), shapes_of(name), MODELS[name].weights).write(folder)
