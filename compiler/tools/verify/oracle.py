"""Loads a model with transformers, in float32 on the CPU and with only transformers' own code."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from compiler.errors import CapabilityError, CheckpointError, Error
from compiler.quoting import quote
from compiler.tools.verify.checkpoint import Checkpoint
from compiler.weights.files import one_line


def import_transformers() -> Any:
    os.environ["USE_HUB_KERNELS"] = "NO"  # Or it would download kernels for some models, and run them.
    try:
        import torch  # noqa: F401
        import transformers
    except ImportError as error:
        raise CapabilityError(
            f"verify needs transformers and torch ({one_line(str(error))}). Install both, or run this command with "
            "`--record FILE` on a machine that has them, and here with `--recording FILE`"
        ) from None
    if int(transformers.__version__.partition(".")[0]) < 5:
        raise CapabilityError(f"verify needs transformers 5 or later, not {transformers.__version__}; upgrade it")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)  # It logs the errors that it then raises.
    transformers.logging.disable_progress_bar()
    return transformers


@contextlib.contextmanager
def failing_as(message: str, remedy: str = "") -> Iterator[None]:
    """transformers raises errors of any type for a config that it cannot build or run."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        reason = one_line(" ".join(f"{type(error).__name__}: {error}".split()))
        raise CapabilityError(f"{message} ({reason}){f'; {remedy}' if remedy else ''}") from error


def model_class(config: Any) -> Any:
    """The auto class that builds the whole checkpoint."""
    transformers = import_transformers()
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and hasattr(config, "text_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def load_model(checkpoint: Checkpoint) -> Any:
    transformers = import_transformers()
    import torch

    model_type = checkpoint.config.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise CapabilityError(
            f"{checkpoint.name}: transformers {transformers.__version__} has no model of the `model_type` "
            f"{quote(model_type)} in config.json, and a checkpoint's own code is never run; "
            "try a newer transformers"
        )
    with tempfile.TemporaryDirectory() as folder, failing_as(f"transformers cannot load {checkpoint.name}"):
        checkpoint.link_into(Path(folder))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        model, report = model_class(config).from_pretrained(
            folder,
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            trust_remote_code=False,
            use_safetensors=True,
            output_loading_info=True,
            **_dequantising(checkpoint, config),
        )
    if missing := sorted(report["missing_keys"]):
        raise CheckpointError(
            f"transformers finds no tensor in {checkpoint.name} for {one_line(', '.join(missing))}, and would run "
            "with random values; verify a checkpoint that it loads whole"
        )
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.float()  # Dequantised experts come as bfloat16.
    return model.eval()


def _dequantising(checkpoint: Checkpoint, config: Any) -> dict[str, Any]:
    """Other methods run on kernels of their own, which round far more than a comparison can allow."""
    settings = getattr(config, "quantization_config", None)
    settings = settings or getattr(config.get_text_config(), "quantization_config", None)
    if not settings:
        return {}
    if settings.get("quant_method") != "mxfp4":
        raise CapabilityError(
            f"{checkpoint.name} is quantised, so transformers gives no float32 reference for it; "
            "verify the unquantised checkpoint, or the family file without weights"
        )
    return {"quantization_config": import_transformers().Mxfp4Config(dequantize=True)}
