"""Runs one of transformers' models, with forward hooks on all its modules. It needs torch."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from compiler.errors import CapabilityError
from compiler.tools.verify.recording import Activation, block_paths
from compiler.tools.verify.sketch import Sketch, sketch, sketch_routes


def capture(model: Any, tokens: np.ndarray) -> tuple[dict[str, np.ndarray], list[Activation]]:
    """Each block's result by spec path, and the sketch of every distinct value that a module took or gave."""
    layers = _decoder_layers(model)
    hooks = _Hooks(len(tokens), len(layers))
    for name, module in model.named_modules():
        if name:
            module.register_forward_pre_hook(functools.partial(hooks.before, name), with_kwargs=True)
            module.register_forward_hook(functools.partial(hooks.after, name))
    for layer in layers:
        layer.register_forward_pre_hook(hooks.before_layer, with_kwargs=True, prepend=True)
    layers[-1].register_forward_hook(hooks.after_last_layer)
    with torch.no_grad():
        logits = model(input_ids=torch.tensor(tokens[None], dtype=torch.long), use_cache=False).logits[0]

    paths = block_paths(len(layers))
    results = [*hooks.streams, logits.float().numpy()]
    if len(results) != len(paths):
        raise CapabilityError("transformers does not run each layer of this model once, so they cannot be compared")
    blocks = dict(zip(paths, results, strict=True))
    if broken := next((path for path, result in blocks.items() if not np.isfinite(result).all()), None):
        raise CapabilityError(f"transformers' own results are NaN or infinite from {broken} on, so they prove nothing")
    return blocks, list(hooks.activations.values())


def _decoder_layers(model: Any) -> Any:
    """The decoder's largest list of modules, whatever the model calls it."""
    lists = [module for module in model.get_decoder().modules() if isinstance(module, torch.nn.ModuleList)]
    if not lists:
        raise CapabilityError("transformers keeps no list of layers for this model, so they cannot be compared")
    return max(lists, key=lambda layers: sum(parameter.numel() for parameter in layers.parameters()))


class _Hooks:
    def __init__(self, length: int, layers: int) -> None:
        self._length = length
        self._paths = block_paths(layers)
        self.streams: list[np.ndarray] = []
        self.activations: dict[tuple[str, bytes], Activation] = {}

    def before_layer(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._keep_stream([args, kwargs.get("hidden_states")])

    def after_last_layer(self, module: Any, args: tuple[Any, ...], output: Any) -> None:
        self._keep_stream(output)

    def before(self, name: str, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._keep(f"the input of {name}", [args, kwargs.get("hidden_states")])

    def after(self, name: str, module: Any, args: tuple[Any, ...], output: Any) -> None:
        self._keep(name, output)
        if isinstance(module, torch.nn.Embedding) and args and type(module) is not torch.nn.Embedding:
            # A subclass may scale its rows, which a spec does in an op of its own.
            ids = args[0]
            if not ids.is_floating_point():
                self._keep(f"the rows of {name}", module.weight[ids.long()])

    def _keep_stream(self, values: Any) -> None:
        stream = self._by_token(next(_tensors(values)))
        if stream is None:
            raise CapabilityError("transformers' layers pass on no value for each token, so they cannot be compared")
        self.streams.append(stream.reshape(self._length, -1).astype(np.float32))

    def _keep(self, name: str, values: Any) -> None:
        arrays = [array for array in map(self._by_token, _tensors(values)) if array is not None]
        integers = {array.shape: array for array in arrays if array.dtype.kind == "i" and array.ndim == 2}
        for array in arrays:
            if array.dtype.kind == "f":
                experts = integers.get(array.shape)
                self._add(name, sketch(array) if experts is None else sketch_routes(experts, array))

    def _add(self, name: str, value: Sketch) -> None:
        """Most values are one module's result and the next one's input. The first name counts."""
        block = self._paths[min(len(self.streams), len(self._paths) - 1)]
        if np.isfinite(value.rows).all():
            self.activations.setdefault((block, value.rows.tobytes()), Activation(block, name, value))

    def _by_token(self, tensor: Any) -> np.ndarray | None:
        """As `[tokens, ...]`, or None if it has no axis of tokens."""
        if tensor.is_complex() or not tensor.numel():
            return None
        if self._length not in tensor.shape:
            if tensor.ndim != 2 or len(tensor) % self._length:
                return None
            tensor = tensor.reshape(self._length, -1)  # A norm over heads may take them as further rows.
        array = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
        return np.moveaxis(array, array.shape.index(self._length), 0)


def _tensors(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _tensors(item)
