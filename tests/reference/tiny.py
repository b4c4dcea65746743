"""Seeded checkpoints in published layouts, written with NumPy alone so that no weights need be stored."""

import json
import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

_TYPE_NAMES = {"uint8": "U8", "uint16": "BF16", "uint32": "U32", "float32": "F32"}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)

Tensors = dict[str, np.ndarray]
"""uint16 arrays hold the bits of bfloat16 values."""


@dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]
    shards: Iterable[Tensors]

    def write(self, folder: Path) -> Path:
        """Writes the config, the shards one at a time, and their index."""
        folder.mkdir(parents=True, exist_ok=True)
        weight_map: dict[str, str] = {}
        for number, tensors in enumerate(self.shards):
            shard = f"model-{number:05}.safetensors"
            _write_shard(folder / shard, tensors)
            weight_map |= dict.fromkeys(tensors, shard)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
        (folder / "config.json").write_text(json.dumps(self.config, indent=2))
        return folder


def gpt_oss(
    *,
    hidden: int = 128,
    width: int = 192,
    heads: int = 6,
    kv_heads: int = 2,
    layers: int = 4,
    experts: int = 8,
    top_k: int = 4,
    vocab: int = 384,
    window: int = 12,
    clamp: float = 7.0,
    dense: bool = False,
) -> Checkpoint:
    """The experts' activations often pass a clamp of 7, at any size. `dense` expands the same weights."""
    head_dim = 64
    config = {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "num_hidden_layers": layers,
        "layer_types": [("sliding_attention", "full_attention")[layer % 2] for layer in range(layers)],
        "num_local_experts": experts,
        "num_experts_per_tok": top_k,
        "vocab_size": vocab,
        "sliding_window": window,
        "swiglu_limit": clamp,
        "max_position_embeddings": 131072,
        "rope_theta": 150000,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 4096,
            "truncate": False,
        },
    } | ({} if dense else {"quantization_config": {"quant_method": "mxfp4"}})

    def layer(prefix: str) -> Tensors:
        return {
            **norm(f"{prefix}.input_layernorm", hidden),
            **linear(f"{prefix}.self_attn.q_proj", heads * head_dim, hidden),
            **linear(f"{prefix}.self_attn.k_proj", kv_heads * head_dim, hidden),
            **linear(f"{prefix}.self_attn.v_proj", kv_heads * head_dim, hidden),
            **linear(f"{prefix}.self_attn.o_proj", hidden, heads * head_dim),
            **uniform(f"{prefix}.self_attn.sinks", (heads,), std=1.5, mean=2),
            **norm(f"{prefix}.post_attention_layernorm", hidden),
            **linear(f"{prefix}.mlp.router", experts, hidden),
            **_experts(f"{prefix}.mlp.experts.gate_up_proj", (experts, 2 * width, hidden), 4, dense),
            **_experts(f"{prefix}.mlp.experts.down_proj", (experts, hidden, width), 0.1, dense),
        }

    def shards() -> Iterator[Tensors]:
        yield uniform("model.embed_tokens.weight", (vocab, hidden), std=1)
        yield from (layer(f"model.layers.{i}") for i in range(layers))
        yield norm("model.norm", hidden) | linear("lm_head", vocab, hidden, gain=2, bias=False)

    return Checkpoint(config, shards())


CHECKPOINTS: dict[str, Callable[[], Checkpoint]] = {
    "gpt_oss": gpt_oss,
    "gpt_oss_window_5": partial(gpt_oss, window=5),
    "gpt_oss_clamp_3": partial(gpt_oss, clamp=3.0),
}
"""The checkpoints whose answers are recorded. Weights depend on names and shapes alone, so these share theirs."""


def write_checkpoint(name: str, folder: Path) -> Path:
    return CHECKPOINTS[name]().write(folder)


def random_bytes(seed: str, shape: tuple[int, ...]) -> np.ndarray:
    """A bit generator's raw stream is the only one that NumPy keeps the same in every version."""
    size = math.prod(shape)
    words = np.random.PCG64(zlib.crc32(seed.encode())).random_raw(-(-size // 8))
    return words.view(np.uint8)[:size].reshape(shape)


def uniform(name: str, shape: tuple[int, ...], std: float, mean: float = 0) -> Tensors:
    levels = mean + std * math.sqrt(3) * (np.arange(256) / 127.5 - 1)
    return {name: np.asarray(_bfloat16_bits(levels)[random_bytes(name, shape)])}


def norm(name: str, size: int) -> Tensors:
    return uniform(f"{name}.weight", (size,), std=0.25, mean=1)


def linear(name: str, outputs: int, inputs: int, gain: float = 1, bias: bool = True) -> Tensors:
    weight = uniform(f"{name}.weight", (outputs, inputs), std=gain / math.sqrt(inputs))
    return weight | (uniform(f"{name}.bias", (outputs,), std=0.3) if bias else {})


def decode_mxfp4(blocks: np.ndarray, scales: np.ndarray) -> np.ndarray:
    codes = np.stack([blocks & 15, blocks >> 4], axis=-1).reshape(*scales.shape, 32)
    return np.ldexp(E2M1[codes], scales[..., None].astype(np.int32) - 127).reshape(*scales.shape[:-1], -1)


def _experts(name: str, shape: tuple[int, int, int], gain: float, dense: bool) -> Tensors:
    experts, outputs, inputs = shape
    blocks = random_bytes(f"{name}_blocks", (experts, outputs, inputs // 32, 16))
    # Random codes under three neighbouring scales have a root mean square of 3.9 times the middle scale.
    middle = 127 + round(math.log2(gain / math.sqrt(inputs) / 3.9))
    scales = random_bytes(f"{name}_scales", blocks.shape[:-1]) % 3 + np.uint8(middle - 1)
    bias = uniform(f"{name}_bias", (experts, outputs), std=max(0.3, gain / 4))
    if dense:
        return {name: _bfloat16_bits(decode_mxfp4(blocks, scales)).swapaxes(1, 2)} | bias
    return {f"{name}_blocks": blocks, f"{name}_scales": scales} | bias


def _bfloat16_bits(values: np.ndarray) -> np.ndarray:
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def _write_shard(path: Path, tensors: Tensors) -> None:
    """safetensors' own writer needs ml_dtypes for bfloat16, which the recorder's environment may lack."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, array in tensors.items():
        span = [offset, offset := offset + array.nbytes]
        entries[name] = {"dtype": _TYPE_NAMES[array.dtype.name], "shape": array.shape, "data_offsets": span}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for array in tensors.values():
            file.write(np.ascontiguousarray(array).data)
