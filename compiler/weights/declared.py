"""What a checkpoint's settings say of its quantisation. Which matrices they apply to, only the tensors tell."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from compiler.quoting import quote
from compiler.weights.files import Files, one_line

type Settings = dict[str, Any]

_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
_NAMES = {"awq": "AWQ", "gptq": "GPTQ", "fp8": "FP8", "fbgemm_fp8": "FBGEMM FP8", "hqq": "HQQ", "modelopt": "ModelOpt"}
_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4")
_COMPRESSED_LAYOUTS = ("float-quantized", "naive-quantized", "pack-quantized", "nvfp4-pack-quantized", "dense")


@dataclass(frozen=True)
class Declared:
    """One of the schemes that specjit loads."""

    method: str
    """As `quant_method` spells it."""
    blocks: frozenset[tuple[int, int]] = frozenset()
    """The rows and the inputs that may share an FP8 scale, besides a whole row and a whole tensor."""
    groups: frozenset[int] = frozenset()
    """How many inputs may share an int4 scale, besides a whole row."""
    asymmetric: bool = False
    """Every int4 matrix must have zero points."""
    symmetric: bool = False
    """GPTQ stores zero points even if all are 8."""
    zeros_less_one: bool = False
    """As in the first version of GPTQ's format."""
    reordered: bool = False
    """GPTQ's groups may be scattered among the inputs (`desc_act`)."""

    @property
    def name(self) -> str:
        return _NAMES.get(self.method, self.method)


@dataclass(frozen=True)
class Unsupported:
    """Any other scheme."""

    name: str
    filename: str
    reason: str | None = None
    """The setting that is at fault, if specjit loads other variants of the method."""


class _UnsupportedError(Exception):
    """Names the setting."""


def declared_quantisation(files: Files) -> Declared | Unsupported | None:
    """None also for those that a scheme describes: MXFP4, and MLX's."""
    settings, filename = _find_settings(files)
    method = settings.get("quant_method")
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        method = "bitsandbytes"
    if not method:
        return None
    if not isinstance(method, str):
        return Unsupported(quote(method), filename)
    if method.lower() == "mxfp4":
        return None
    name = _NAMES.get(method, one_line(method))
    try:
        return _READERS[method](settings) if method in _READERS else Unsupported(name, filename)
    except _UnsupportedError as error:
        return Unsupported(name, filename, str(error))


def names_quantisation(config: Mapping[str, Any]) -> bool:
    """Whether a `config.json` alone shows that some matrices are packed in a way that only their tensors can tell."""
    return str(_settings_in(config).get("quant_method", "mxfp4")).lower() != "mxfp4"


def _settings_in(config: Mapping[str, Any]) -> Settings:
    for section in (config, _mapping(config.get("text_config"))):
        if settings := _mapping(section.get("quantization_config")):
            return ({"quant_method": "modelopt"} if "quant_algo" in settings else {}) | settings
        if settings := _mapping(section.get("compression_config")):
            return {"quant_method": "compressed-tensors"} | settings
    return {}


def _find_settings(files: Files) -> tuple[Settings, str]:
    """The settings, with a `quant_method` wherever one can be told, and the file that has them."""
    if settings := _settings_in(files.config()):
        return settings, "config.json"
    for filename, method in _SIDE_FILES.items():
        if files.has(filename):
            settings = files.read_json(filename)
            return {"quant_method": method} | (_mapping(settings.get("quantization")) or settings), filename
    return {}, ""


def _fp8(settings: Settings) -> Declared:
    _require(settings, "fmt", "e4m3", "float8_e4m3fn")
    _require(settings, "activation_scheme", "dynamic", "static")
    return Declared("fp8", _block(settings, "weight_block_size"))


def _awq(settings: Settings) -> Declared:
    for key in ("bits", "w_bit"):
        _require(settings, key, 4)
    for key in ("version", "format", "checkpoint_format"):
        _require(settings, key, "gemm", "GEMM")
    _require(settings, "zero_point", True)
    if settings.get("backend") == "llm-awq":
        raise _UnsupportedError("`backend` is 'llm-awq'")
    return Declared("awq", groups=_groups([settings.get("group_size", settings.get("q_group_size", 128))]))


def _gptq(settings: Settings) -> Declared:
    """GPTQModel's `dynamic` gives some modules settings of their own."""
    variants = [settings, *(settings | _mapping(own) for own in _mapping(settings.get("dynamic")).values())]
    for variant in variants:
        _require(variant, "bits", 4)
    for key in ("checkpoint_format", "format"):
        _require(settings, key, "gptq", "gptq_v2")
    _require(settings, "is_marlin_format", False)
    _require(settings, "rotation")
    _require(settings, "adapter")
    return Declared(
        "gptq",
        groups=_groups([variant.get("group_size", 128) for variant in variants]),
        symmetric=all(variant.get("sym") is True for variant in variants),
        zeros_less_one=(settings.get("checkpoint_format") or settings.get("format")) != "gptq_v2",
        reordered=any(variant.get("desc_act") is not False for variant in variants),
    )


def _compressed_tensors(settings: Settings) -> Declared:
    _require(settings, "format", *_COMPRESSED_LAYOUTS, "mixed-precision")
    _require(_mapping(settings.get("sparsity_config")), "format", "dense")
    if settings.get("transform_config"):
        raise _UnsupportedError("it has a `transform_config`")
    blocks: frozenset[tuple[int, int]] = frozenset()
    sizes, asymmetric = [], []
    for group in map(_mapping, _mapping(settings.get("config_groups")).values()):
        _require(group, "format", *_COMPRESSED_LAYOUTS)
        weights = _mapping(group.get("weights"))
        if not weights:
            continue
        kind = weights.get("type", "int"), weights.get("num_bits", 8)
        if kind == ("float", 8):
            _require(weights, "strategy", "tensor", "channel", "block")
            blocks |= _block(weights, "block_structure")
        elif kind == ("int", 4):
            _require(weights, "strategy", "group", "channel")
            sizes.append(weights.get("group_size"))
            asymmetric.append(weights.get("symmetric") is False)
        elif kind == ("float", 4):
            _require(weights, "group_size", 16)
        else:
            raise _UnsupportedError(f"it has {quote(kind[1])}-bit weights of type {quote(kind[0])}")
    return Declared("compressed-tensors", blocks, _groups(sizes), asymmetric=bool(asymmetric) and all(asymmetric))


def _modelopt(settings: Settings) -> Declared:
    _require(settings, "quant_algo", *_MODELOPT_ALGORITHMS, "MIXED_PRECISION")
    for layer in _mapping(settings.get("quantized_layers")).values():
        _require(_mapping(layer), "quant_algo", *_MODELOPT_ALGORITHMS)
    return Declared("modelopt")


_READERS: dict[str, Callable[[Settings], Declared]] = {
    "fp8": _fp8,
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
}


def _require(settings: Settings, key: str, *supported: object) -> None:
    """An absent key has a supported default."""
    value = settings.get(key)
    if value is not None and value not in supported:
        raise _UnsupportedError(f"`{key}` is {quote(value)}")


def _block(settings: Settings, key: str) -> frozenset[tuple[int, int]]:
    match settings.get(key):
        case None:
            return frozenset()
        case [int(rows), int(inputs)] if rows > 0 and inputs > 0:
            return frozenset({(rows, inputs)})
    raise _UnsupportedError(f"`{key}` is {quote(settings[key])}")


def _groups(sizes: list[Any]) -> frozenset[int]:
    """Null and -1 stand for a whole row."""
    return frozenset(size for size in sizes if isinstance(size, int) and size > 0)


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
