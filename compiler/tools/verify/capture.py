"""Records one of transformers' models: what its blocks and modules compute, and how much it rounds. It needs torch."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from compiler.errors import CapabilityError
from compiler.tools.verify.distance import error
from compiler.tools.verify.layers import by_token, decoder_layers, run_blocks
from compiler.tools.verify.recording import Activation, Provenance, Recording, Rounding, block_paths
from compiler.tools.verify.sketch import Sketch, sketch, sketch_routes


def capture(model: Any, tokens: np.ndarray, provenance: Provenance) -> Recording:
    hooks = _ModuleHooks(len(tokens), len(decoder_layers(model)))
    with contextlib.ExitStack() as handles:
        for name, module in model.named_modules():
            before = functools.partial(hooks.before, name)
            handles.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            handles.enter_context(module.register_forward_hook(functools.partial(hooks.after, name)))
        blocks = run_blocks(model, tokens, hooks.end_block)
    if broken := next((path for path, result in blocks.items() if not np.isfinite(result).all()), None):
        raise CapabilityError(f"transformers' own results are NaN or infinite from {broken} on, so they prove nothing")
    rounding = _measure_rounding(model, tokens, blocks, hooks.streams)
    return Recording(provenance, tokens, blocks, list(hooks.activations.values()), rounding)


def _measure_rounding(
    model: Any, tokens: np.ndarray, blocks: dict[str, np.ndarray], streams: dict[str, Any]
) -> Rounding:
    """A change in the last bit of a block's input makes it round anew throughout, as another implementation would."""
    generator = torch.Generator().manual_seed(0)

    def jittered(stream: Any) -> Any:
        steps = torch.randint(-1, 2, stream.shape, generator=generator)
        return stream * (1 + steps * torch.finfo(torch.float32).eps)

    forced = run_blocks(model, tokens, lambda path, _: jittered(streams[path]))
    free = run_blocks(model, tokens, lambda _, stream: jittered(stream))
    return Rounding(
        blocks={path: error(forced[path], result) for path, result in blocks.items()},
        logits=error(free["output"], blocks["output"]),
    )


class _ModuleHooks:
    """Sketches every distinct value that a module takes or gives."""

    def __init__(self, length: int, layers: int) -> None:
        self._length = length
        self._paths = block_paths(layers)
        self.streams: dict[str, Any] = {}
        self.activations: dict[tuple[str, bytes], Activation] = {}

    def end_block(self, path: str, stream: Any) -> Any:
        self.streams[path] = stream.clone()  # A layer may change it in place.
        return stream

    def before(self, name: str, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._keep(f"the input of {name}", [args, kwargs.get("hidden_states")])

    def after(self, name: str, module: Any, args: tuple[Any, ...], output: Any) -> None:
        self._keep(name, output)
        is_subclass = isinstance(module, torch.nn.Embedding) and type(module) is not torch.nn.Embedding
        if is_subclass and args and isinstance(args[0], torch.Tensor) and args[0].dtype == torch.long:
            # It may scale its rows, which a spec does in an op of its own.
            self._keep(f"the rows of {name}", module.weight[args[0]])

    def _keep(self, name: str, values: Any) -> None:
        arrays = [array for array in map(self._by_token, _tensors(values)) if array is not None]
        integers = {array.shape: array for array in arrays if array.dtype.kind == "i" and array.ndim == 2}
        for array in arrays:
            if array.dtype.kind == "f":
                experts = integers.get(array.shape)
                self._add(name, sketch(array) if experts is None else sketch_routes(experts, array))

    def _add(self, name: str, value: Sketch) -> None:
        """Most values are one module's result and the next one's input. The first name counts."""
        block = self._paths[len(self.streams)]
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
        return by_token(tensor, self._length)


def _tensors(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _tensors(item)
