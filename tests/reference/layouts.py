"""Rewrites a gpt-oss checkpoint from Hugging Face's MXFP4 layout into OpenAI's and MLX's."""

import re

import numpy as np

from tests.reference.tiny import Checkpoint, Tensors, decode_mxfp4

_ORIGINAL_NAMES = {
    r"model\.embed_tokens": "embedding",
    r"lm_head": "unembedding",
    r"model\.norm\.weight": "norm.scale",
    r"model\.layers": "block",
    r"input_layernorm\.weight": "attn.norm.scale",
    r"post_attention_layernorm\.weight": "mlp.norm.scale",
    r"self_attn": "attn",
    r"q_proj": "qkv",
    r"o_proj": "out",
    r"router": "gate",
    r"experts\.gate_up_proj": "mlp1",
    r"experts\.down_proj": "mlp2",
    r"_(blocks|scales)": r"_weight.\1",
}


def original(checkpoint: Checkpoint) -> Checkpoint:
    given, source, tensors = checkpoint.config, _merged(checkpoint), {}
    for name, tensor in source.items():
        if "k_proj" in name or "v_proj" in name:
            continue
        if "q_proj" in name:
            tensor = np.concatenate([source[name.replace("q_proj", f"{part}_proj")] for part in "qkv"])
        for pattern, replacement in _ORIGINAL_NAMES.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor
    renamed = {"num_local_experts": "num_experts", "num_experts_per_tok": "experts_per_token"}
    dropped = ("architectures", "model_type", "layer_types", "max_position_embeddings", "rope_scaling")
    config = {renamed.get(key, key): given[key] for key in given.keys() - {*dropped, "quantization_config"}}
    rope = {"initial_context_length": 4096, "rope_scaling_factor": 32.0, "rope_ntk_alpha": 1, "rope_ntk_beta": 32}
    return Checkpoint(config | rope, [tensors])


def mlx(checkpoint: Checkpoint, *, affine_experts: bool = False, expanded: bool = False) -> Checkpoint:
    """Matrices become 8-bit affine, except MXFP4 experts. `expanded` stores the values of those codes instead."""
    source, tensors = _merged(checkpoint), {}

    def affine(module: str, matrix: np.ndarray) -> Tensors:
        groups = matrix.reshape(*matrix.shape[:-1], -1, 64)
        low = groups.min(-1, keepdims=True)
        step = (groups.max(-1, keepdims=True) - low) / 255
        codes = np.rint((groups - low) / step).astype(np.uint8)
        if expanded:
            return {f"{module}.weight": (codes * step + low).reshape(matrix.shape)}
        words = codes.reshape(matrix.shape).view(np.uint32)
        return {f"{module}.weight": words, f"{module}.scales": step[..., 0], f"{module}.biases": low[..., 0]}

    for name, tensor in source.items():
        if name.endswith("_blocks"):
            fused = name.removesuffix("_blocks")
            parts = ["gate", "up"] if "gate_up" in name else ["down"]
            for index, part in enumerate(parts):
                module = f"{fused.rpartition('.')[0]}.{part}_proj"
                blocks, scales, tensors[f"{module}.bias"] = (
                    source[f"{fused}_{role}"][:, index :: len(parts)].copy() for role in ("blocks", "scales", "bias")
                )
                words = blocks.reshape(*scales.shape[:2], -1).view(np.uint32)
                packed = {f"{module}.weight": words, f"{module}.scales": scales}
                tensors |= affine(module, decode_mxfp4(blocks, scales)) if affine_experts else packed
        elif ".experts." not in name:
            values = (tensor.astype(np.uint32) << 16).view(np.float32)
            tensors |= affine(name.removesuffix(".weight"), values) if tensor.ndim == 2 else {name: tensor}
    settings = {"group_size": 64, "bits": 8} if affine_experts else {"group_size": 32, "bits": 4, "mode": "mxfp4"}
    return Checkpoint(checkpoint.config | {"quantization": settings, "quantization_config": settings}, [tensors])


def _merged(checkpoint: Checkpoint) -> Tensors:
    return {name: tensor for shard in checkpoint.shards for name, tensor in shard.items()}
