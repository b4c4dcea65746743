"""The commands that show what a model costs."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import compiler
from compiler.cli.flags import (
    COMPILE_FLAGS,
    TIMING_FLAGS,
    Revision,
    Source,
    Weights,
    compile_with,
    options_of,
    sampling_of,
    with_flags,
)
from compiler.frontend.sampling import Sampling


@with_flags("temperature", "top_p", *TIMING_FLAGS)
def bench(
    spec: Source,
    work: Annotated[
        list[str] | None, Option(help="REQUESTSxPROMPT+REPLY, in tokens. Default: 1x64+1024. Repeatable.")
    ] = None,
    weights: Annotated[str, Option(help='A checkpoint folder, a Hugging Face id or "random".')] = "random",
    revision: Revision = None,
    out: Annotated[Path | None, Option("--json", help="Also write the figures to this file.", dir_okay=False)] = None,
    **flags: Any,
) -> None:
    """Time generation end to end, with the prefix cache off, against the device's limits."""
    from rich.console import Console

    from compiler.tools.bench import Work, as_table, bench

    works = [Work.parse(text) for text in work or ()]
    sampling = sampling_of(flags)
    began = time.perf_counter()
    model = compile_with(spec, weights, flags, revision=revision, prefix_cache=False)
    startup = time.perf_counter() - began
    report = bench(model, works or [Work(1, 64, 1024).fitted(model.program)], sampling, startup)
    Console(markup=False, emoji=False).print(as_table(report))
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(json.dumps(report, indent=2) + "\n")


@with_flags(*COMPILE_FLAGS)
def explain(
    spec: Source,
    device: Annotated[str, Option(help="A GPU such as h100 or rtx-4090, or a YAML file of its figures.")] = "h100",
    batch: Annotated[int, Option(help="Sequences in a step.")] = 1,
    length: Annotated[int | None, Option(help="Tokens in a sequence. Default: 1,024.")] = None,
    weights: Annotated[str | None, Option(help="A checkpoint: its config.json, and its formats if quantised.")] = None,
    revision: Revision = None,
    after: Annotated[str | None, Option(help='Print only the graph after this pass, or after "build".')] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    emit: Annotated[Path | None, Option(help="Write StableHLO, HLO and PTX to this folder.", file_okay=False)] = None,
    **flags: Any,
) -> None:
    """Show whether a spec fits a GPU, how fast it could run, and its graph, without weights or the GPU."""
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    explanation = compiler.explain(
        spec, device, weights=weights, revision=revision, batch=batch, length=length, **options_of(flags)
    )
    graph = explanation.graph(after)
    if as_json:
        print(json.dumps(explanation.as_dict() | {"graph": graph}, indent=2))
    elif after:
        print(graph)
    else:
        print(explanation)
    if emit:
        for path in explanation.emit(emit):
            print(f"Wrote {path}", file=sys.stderr)


@with_flags(*TIMING_FLAGS)
def profile(
    spec: Source,
    out: Annotated[Path, Option(help="The folder for the trace and the report.", file_okay=False)],
    work: Annotated[str | None, Option(help="REQUESTSxPROMPT+REPLY, in tokens. Default: 1x1024+33.")] = None,
    weights: Weights = None,
    revision: Revision = None,
    **flags: Any,
) -> None:
    """Trace a run, and report where its time went by spec path. A bare spec gets random weights."""
    from compiler.tools.bench import Work
    from compiler.weights.sources import resolve

    asked = Work.parse(work) if work else None
    if not weights:
        _, checkpoint = resolve(spec, None, revision)
        weights = None if checkpoint else "random"
    model = compile_with(spec, weights, flags, revision=revision, prefix_cache=False)
    chosen = asked or Work(1, 1024, 33).fitted(model.program)
    chosen.check(model.program)
    prompts = chosen.prompts(model.program.spec.vocab)
    sampling = Sampling(chosen.reply, ignore_eos=True)
    model.generate(prompts, sampling)  # Compiles, outside the trace.
    with model.profile(out) as taken:
        model.generate(prompts, sampling)
    print(taken)


def compare(
    before: Annotated[Path, Argument(help="A folder that `profile` wrote.")],
    after: Annotated[Path, Argument(help="Another.")],
) -> None:
    """Set two profiles side by side, node by node."""
    print(compiler.compare(before, after))
