"""Names what people pass for a checkpoint, but specjit cannot load: GGUF, adapters and most quantisations.

These run once something has failed, so that the message gives the cause and not its symptoms.
"""

import re
from collections.abc import Mapping
from typing import Any

from compiler.errors import CheckpointError
from compiler.quoting import quote
from compiler.weights.files import ADAPTER_FILES, ADAPTER_REMEDY, GGUF_REMEDY, Files, one_line

_REMEDY = "pass the unquantised model, or dequantise this one and save it as bfloat16"
_METHOD_NAMES = {"awq": "AWQ", "gptq": "GPTQ", "fp8": "FP8", "fbgemm_fp8": "FP8", "hqq": "HQQ"}
_SIDE_FILES = {"quantize_config.json": "GPTQ", "quant_config.json": "AWQ", "hf_quant_config.json": "ModelOpt"}
_ADAPTER_TENSOR = re.compile(r"\.(lora_\w+|ia3_l|base_layer)(\.|$)")
_QUANTISED_TENSORS = {
    "bitsandbytes": re.compile(r"\.(absmax|quant_map|SCB|quant_state\.\w+) "),
    "GPTQ": re.compile(r"\.g_idx I"),
    "AWQ or GPTQ": re.compile(r"\.(qweight|qzeros) "),
    "compressed-tensors": re.compile(r"\.weight_packed "),
    "NVFP4": re.compile(r"\.weight_scale_2 "),
    "FP8": re.compile(r" F8_\w+$|\.weight_scale_inv "),
    "HQQ": re.compile(r"\.W_q "),
    "ExLlama": re.compile(r"\.(q_weight|trellis) "),
    "int8": re.compile(r"\.weight I8$"),
}
"""Patterns for a tensor's name and type, with a space between. The more specific come first."""


def is_weights_file(name: str) -> bool:
    """Whether a name from a listing may be a shard of the model itself."""
    return name.endswith(".safetensors") and "/" not in name and not name.startswith((".", "adapter_model"))


def refuse_other_formats(files: Files) -> None:
    """Raises if `files` hold an adapter or GGUF in place of safetensors weights."""
    if files.has("model.safetensors") or files.has("model.safetensors.index.json"):
        return
    if any(map(files.has, ADAPTER_FILES)):
        base = files.read_json("adapter_config.json").get("base_model_name_or_path")
        target = f" for {quote(base)}" if base else ""
        raise CheckpointError(f"{files.name} is a PEFT adapter{target}, not a whole model; {ADAPTER_REMEDY}")
    listing = files.listing()
    gguf = next((name for name in listing if name.lower().endswith(".gguf")), None)
    if gguf and not any(map(is_weights_file, listing)):
        raise CheckpointError(f"{files.name} has GGUF weights ({one_line(gguf)}); {GGUF_REMEDY}")


def configured_quantisation(files: Files) -> str | None:
    """The quantisation that `config.json` declares, unless it is one that schemes describe: MXFP4, or MLX's."""
    config = files.config()
    for section in (config, config.get("text_config")):
        if not isinstance(section, dict):
            continue
        if method := _method(section.get("quantization_config")):
            return None if method.lower() == "mxfp4" else method
        if section.get("compression_config"):
            return "compressed-tensors"
    return None


def refuse_declared_quantisation(files: Files) -> None:
    if method := configured_quantisation(files):
        raise _quantised(files, method, "config.json")
    for filename, usual_method in _SIDE_FILES.items():
        if files.has(filename):
            raise _quantised(files, _method(files.read_json(filename)) or usual_method, filename)


def refuse_tensors(files: Files, dtypes: Mapping[str, str], *, reads_packed: bool) -> None:
    """Raises if the tensors that do not fit, whose types `dtypes` gives, are an adapter's or quantised."""
    if name := next(filter(_ADAPTER_TENSOR.search, dtypes), None):
        raise CheckpointError(f"{files.name} holds an unmerged PEFT adapter ({one_line(name)}); {ADAPTER_REMEDY}")
    for method, pattern in _QUANTISED_TENSORS.items():
        if name := next((name for name, dtype in dtypes.items() if pattern.search(f"{name} {dtype}")), None):
            raise _quantised(files, method, one_line(name))
    if not reads_packed and (name := next((name for name, dtype in dtypes.items() if dtype == "U32"), None)):
        raise CheckpointError(
            f"{files.name} is quantised with MLX (see {one_line(name)}), which this spec's scheme does not describe; "
            f"add `packed: {{scales: scales, offsets: biases}}` to the scheme, or {_REMEDY}"
        )


def _method(settings: Any) -> str | None:
    """The method that a `quantization_config`, or a side file, names."""
    if not isinstance(settings, dict):
        return None
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    nested = settings.get("quantization")
    algorithm = (nested if isinstance(nested, dict) else settings).get("quant_algo")
    method = settings.get("quant_method") or algorithm
    if not method:
        return None
    return _METHOD_NAMES.get(method, one_line(method)) if isinstance(method, str) else quote(method)


def _quantised(files: Files, method: str, evidence: str) -> CheckpointError:
    return CheckpointError(
        f"{files.name} is quantised with {method} (see {evidence}), which is not supported; {_REMEDY}"
    )
