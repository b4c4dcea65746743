"""Runs one of transformers' models with a hook on the residual stream between its layers. It needs torch."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from compiler.errors import CapabilityError
from compiler.tools.verify.recording import block_paths

type StreamHook = Callable[[str, Any], Any]
"""Takes a block's spec path and its result, and returns the tensor to go on with."""


def run_blocks(model: Any, tokens: np.ndarray, hook: StreamHook) -> dict[str, np.ndarray]:
    """Each block's own result as `[tokens, width]`, by spec path."""
    layers = decoder_layers(model)
    paths = block_paths(len(layers))
    results: list[np.ndarray] = []

    def visit(stream: Any) -> Any:
        is_stream = isinstance(stream, torch.Tensor) and len(tokens) in stream.shape
        if not is_stream or len(results) > len(layers):
            raise _other_layers()
        results.append(by_token(stream, len(tokens)).reshape(len(tokens), -1).copy())
        return hook(paths[len(results) - 1], stream)

    def before_layer(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (visit(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": visit(kwargs.get("hidden_states"))}

    def after_last_layer(module: Any, args: tuple[Any, ...], output: Any) -> Any:
        return (visit(output[0]), *output[1:]) if isinstance(output, tuple | list) else visit(output)

    with torch.no_grad(), contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(before_layer, with_kwargs=True, prepend=True))
        hooks.enter_context(layers[-1].register_forward_hook(after_last_layer))
        logits = model(input_ids=torch.tensor(tokens[None], dtype=torch.long), use_cache=False).logits[0]
    results.append(logits.float().numpy())
    if len(results) != len(paths) or len({stream.shape for stream in results[:-1]}) > 1:
        raise _other_layers()
    return dict(zip(paths, results, strict=True))


def decoder_layers(model: Any) -> Any:
    """The decoder's largest list of modules, whatever the model calls it."""
    lists = [module for module in model.get_decoder().modules() if isinstance(module, torch.nn.ModuleList)]
    lists = lists or [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
    if not lists:
        raise _other_layers()
    return max(lists, key=lambda layers: sum(parameter.numel() for parameter in layers.parameters()))


def by_token(tensor: Any, length: int) -> np.ndarray:
    """With its first axis of that length in front."""
    array = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    return np.moveaxis(array, array.shape.index(length), 0)


def _other_layers() -> CapabilityError:
    return CapabilityError(
        "transformers does not run this model as one list of layers on one residual stream, so it cannot be compared"
    )
