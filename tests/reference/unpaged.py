"""A spec's forward pass in float64 NumPy, with no graph, pages, cache or batching. It covers gpt-oss, and SwiGLU."""

import functools

import numpy as np

from compiler.spec import ops, tree
from compiler.weights.binding import bind
from compiler.weights.formats.mxfp4 import Mxfp4Tensor
from compiler.weights.sources import resolve
from tests.reference.tiny import decode_mxfp4


class Unpaged:
    def __init__(self, spec, weights):
        self.spec, files = resolve(spec, weights)
        self._binding = bind(self.spec, files)
        self.parameter = functools.cache(self._read)

    def logits(self, tokens):
        x = np.array(tokens)
        for block in (self.spec.input, *self.spec.layers, self.spec.output):
            x = self.run(block, x)
        return x

    def logprobs(self, prompt, reply):
        """Over the whole vocabulary, at each position where a token of the reply was chosen."""
        logits = self.logits(prompt + reply[:-1])[len(prompt) - 1 :]
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    def _read(self, path):
        tensor = self._binding.read(path)
        return (decode_mxfp4(*tensor) if isinstance(tensor, Mxfp4Tensor) else tensor).astype(float)

    def run(self, block, x):
        for step in block:
            x = x + self.run(step.body, x) if isinstance(step, tree.Residual) else self._apply(step.path, step.op, x)
        return x

    def _linear(self, path, x, expert=...):
        return x @ self.parameter(f"{path}.weight")[expert].T + self.parameter(f"{path}.bias")[expert]

    def _apply(self, path, op, x):
        match op:
            case ops.Embedding():
                return self.parameter(f"{path}.weight")[x]
            case ops.Norm():
                return x / np.sqrt((x * x).mean(1, keepdims=True) + op.eps) * self.parameter(f"{path}.weight")
            case ops.Attention():
                return self._attention(path, op, x)
            case ops.Moe():
                return self._experts(path, op, x)
            case ops.Mlp():
                gate = self._linear(f"{path}.gate", x)
                return self._linear(f"{path}.down", gate / (1 + np.exp(-gate)) * self._linear(f"{path}.up", x))
            case ops.LmHead():
                return x @ self.parameter(f"{path}.weight").T

    def _attention(self, path, op, x):
        q, k, v = (self._linear(f"{path}.{part}", x).reshape(len(x), -1, op.head_dim).swapaxes(0, 1) for part in "qkv")
        k, v = (np.repeat(each, op.heads // op.key_heads, axis=0) for each in (k, v))
        scores = (_rotated(q, op.rope) @ _rotated(k, op.rope).conj().swapaxes(1, 2)).real / np.sqrt(op.head_dim)
        distance = np.arange(len(x))[:, None] - np.arange(len(x))
        weights = np.exp(scores) * ((distance >= 0) & (distance < (op.window or np.inf)))
        weights /= weights.sum(2, keepdims=True) + np.exp(self.parameter(f"{path}.sinks"))[:, None, None]
        return self._linear(f"{path}.out", (weights @ v).swapaxes(0, 1).reshape(len(x), -1))

    def _experts(self, path, op, x):
        logits, act = self._linear(f"{path}.router", x), op.activation
        shares = np.exp(logits) * (logits >= np.sort(logits)[:, [-op.router.top_k]])
        total = 0
        for expert, share in enumerate((shares / shares.sum(1, keepdims=True)).T):
            gate = np.minimum(self._linear(f"{path}.gate", x, expert), act.clamp)
            up = np.clip(self._linear(f"{path}.up", x, expert), -act.clamp, act.clamp) + act.up_offset
            total += share[:, None] * self._linear(f"{path}.down", gate / (1 + np.exp(-act.alpha * gate)) * up, expert)
        return total


def _rotated(heads, rope):
    """As complex numbers, under YaRN without truncation."""
    half, yarn = heads.shape[2] // 2, rope.yarn
    speed = rope.theta ** (-np.arange(half) / half)
    turns = np.log(yarn.original_context * speed / (2 * np.pi))
    slowed = np.clip((np.log(yarn.beta_fast) - turns) / np.log(yarn.beta_fast / yarn.beta_slow), 0, 1)
    angles = np.arange(heads.shape[1])[:, None] * speed * (1 - slowed + slowed / yarn.factor)
    return (heads[..., :half] + 1j * heads[..., half:]) * np.exp(1j * angles) * (1 + 0.1 * np.log(yarn.factor))
