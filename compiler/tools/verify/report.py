"""Compares a model with a recording, and words the verdict."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
import numpy as np

from compiler.errors import CheckpointError, NumericalError, SpecError
from compiler.frontend.model import Model
from compiler.lower.requested import Requested
from compiler.ops.attend import Attend
from compiler.quoting import visible
from compiler.spec import Spec
from compiler.spec.build import build_graph
from compiler.tools.verify.causes import likely_causes
from compiler.tools.verify.distance import error
from compiler.tools.verify.locate import Departure, locate
from compiler.tools.verify.recording import Recording
from compiler.tools.verify.trace import trace_blocks

_PAGE_SIZE = 4
_STEPS = 3


@dataclass(frozen=True)
class Verdict:
    agrees: bool
    lines: list[str]

    def __str__(self) -> str:
        return "\n".join(map(visible, self.lines))


def compile_options(spec: Spec, recording: Recording) -> Requested:
    """The prompt takes several pages and several steps, so that the served path reads its own cache."""
    _require_same_sizes(spec, recording)
    length = len(recording.tokens)
    return Requested(
        dtype="float32",
        kernels="xla",
        context=length,  # LongRoPE then takes the factors that transformers takes for this length.
        page_size=_PAGE_SIZE,
        kv_pages=length // _PAGE_SIZE + 2,
        step_tokens=min(256, -(-length // _STEPS)),
        max_sequences=1,
    )


def _require_same_sizes(spec: Spec, recording: Recording) -> None:
    sizes = {
        "number of layers": (len(spec.layers), len(recording.blocks) - 2),
        "residual stream's width": (spec.streams * spec.hidden, recording.blocks["input"].shape[1]),
        "vocabulary": (spec.vocab, recording.blocks["output"].shape[1]),
    }
    for name, (ours, theirs) in sizes.items():
        if ours != theirs:
            raise CheckpointError(
                f"the {name} is {ours:,} in the spec and {theirs:,} in transformers, so they cannot be compared"
            )
    if len(recording.tokens) > spec.context:
        raise SpecError(f"the prompt has {len(recording.tokens):,} tokens, but the spec's context is {spec.context:,}")


def compare(model: Model, parameters: Mapping[str, jax.Array], recording: Recording) -> Verdict:
    spec = model.program.spec
    provenance, rounding = recording.provenance, recording.rounding
    weights = "a tiny random checkpoint" if provenance.tiny else "the checkpoint"
    lines = [
        f"{spec.name} against transformers {provenance.transformers}, on {weights} and {len(recording.tokens)} tokens:",
        f"  {'':<15}{'error':<10}tolerance",
    ]
    trace = trace_blocks(model.program, parameters, recording)
    lines += [_row(path, value, rounding.tolerance(path)) for path, value in trace.errors.items()]
    if trace.departing:
        block = dict(build_graph(spec, probes=True).blocks)[trace.departing]
        lines += ["", *_describe(locate(trace.departing, block, trace, recording))]
        if _forward_agrees(model, parameters, recording):
            lines.append("The logits agree all the same: the effect is slight, or the layers end at other places.")
        return Verdict(False, lines)

    try:
        served = error(model.logits(recording.tokens.tolist()), recording.blocks["output"])
    except NumericalError:
        served = np.inf
    lines += [_row("served logits", served, rounding.logit_tolerance()), ""]
    if served > rounding.logit_tolerance():
        return Verdict(False, [*lines, *_describe_served(model, parameters, recording)])
    return Verdict(True, [*lines, f"{spec.name} agrees with transformers.", *_untested(spec, recording)])


def _row(name: str, value: float, tolerance: float) -> str:
    return f"  {name:<15}{value:<10.1e}{tolerance:.1e}"


def _forward_agrees(model: Model, parameters: Mapping[str, jax.Array], recording: Recording) -> bool:
    # With a hook, the operations that the trace compiled are used again.
    logits = model.program.forward(parameters, recording.tokens[None], lambda path, value: value)
    return error(np.asarray(logits[0]), recording.blocks["output"]) <= recording.rounding.logit_tolerance()


def _describe(departure: Departure) -> list[str]:
    wrong = departure.wrong_positions
    lines = [f"First departure: {departure.path}"]
    if len(departure.ops) > 1:
        lines.append(f"  It is in one of {', '.join(departure.ops)}, which run side by side.")
    lines.append(
        f"  It differs from {departure.counterpart} by up to {error(departure.ours, departure.theirs):.1e}, "
        f"at {len(wrong)} of {len(departure.ours)} tokens, from position {wrong[0]} on."
    )
    lines += [f"  {name} equals {theirs}" for name, theirs in departure.lines.items() if theirs]
    if unpaired := [name for name, theirs in departure.lines.items() if theirs is None]:
        lines.append(f"  Nothing in transformers confirms {', '.join(unpaired)}.")
    return [*lines, "Likely causes:", *(f"  - {cause}" for cause in likely_causes(departure))]


def _describe_served(model: Model, parameters: Mapping[str, jax.Array], recording: Recording) -> list[str]:
    """Every block is right by itself, so either small errors add up, or serving differs."""
    outputs = model.layer_outputs(recording.tokens.tolist())
    tolerance = recording.rounding.logit_tolerance()
    departing = (path for path, theirs in recording.blocks.items() if error(outputs[path], theirs) > tolerance)
    if _forward_agrees(model, parameters, recording):
        causes = ["a fault in specjit's fusions or caches, and not in the spec, since `program.forward` agrees"]
    else:
        causes = [
            "a slight mistake that adds up over the layers, such as an `eps` or `gelu` in place of `gelu_tanh`",
            "no mistake, but a near tie between two experts; try another `--seed`",
        ]
    heading = f"First departure: {next(departing, 'output')}, when served"
    return [heading, "Likely causes:", *(f"  - {cause}" for cause in causes)]


def _untested(spec: Spec, recording: Recording) -> list[str]:
    attends = [node.op for _, node in build_graph(spec).nodes() if isinstance(node.op, Attend)]
    reach = max((limit for op in attends for limit in (op.window, op.chunk) if limit), default=0)
    if reach < len(recording.tokens):
        return []
    return [f"The prompt is too short to test a window or chunk of {reach:,} tokens; `--length` sets its length."]
