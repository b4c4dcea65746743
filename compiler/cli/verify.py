"""The command that compares a spec with transformers."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import compiler
from compiler.cli.flags import Revision, Source, parse_assignment
from compiler.quoting import quote

DEPARTS = 3
"""The exit status. 1 is that of an error, and 2 that of a wrong flag."""


def verify(
    spec: Source,
    weights: Annotated[
        str | None, Option(help="A checkpoint folder or a Hugging Face id. Without one, a family gets a tiny one.")
    ] = None,
    revision: Revision = None,
    record: Annotated[Path | None, Option(help="Also write what transformers computes to this file.")] = None,
    recording: Annotated[Path | None, Option(help="Read such a file, in place of running transformers.")] = None,
    length: Annotated[int | None, Option(min=2, help="The tokens in the random prompt.", show_default="37")] = None,
    seed: Annotated[int | None, Option(min=0, help="Of the prompt and the tiny checkpoint.", show_default="0")] = None,
    settings: Annotated[
        list[str] | None, Option("--set", help="NAME=VALUE, for the tiny checkpoint's config. Repeatable.")
    ] = None,
) -> None:
    """Compare a spec with transformers, and name the first path that departs. Then the exit status is 3."""
    from compiler.tools.verify.recording import read_recording, write_recording
    from compiler.tools.verify.reference import DEFAULT_LENGTH, Subject, replay, run_transformers, unused_keys
    from compiler.tools.verify.report import compare, compile_options
    from compiler.weights.sources import resolve

    if recording and (record or settings or length is not None or seed is not None):
        raise compiler.RequestError(
            "--record, --length, --seed and --set apply to a run of transformers, not --recording"
        )
    if record and (record.is_dir() or not record.parent.is_dir()):
        raise compiler.RequestError(f"--record takes a file in a folder that exists, not {quote(str(record))}")
    if record and record.exists():
        try:
            read_recording(record)
        except compiler.CheckpointError:
            raise compiler.RequestError(
                f"--record replaces only a recording, which {quote(str(record))} is not; name another file"
            ) from None
    given = dict(parse_assignment(text, "--set", "sliding_window=4") for text in settings or ())
    subject = Subject(spec, weights, revision)
    with tempfile.TemporaryDirectory(prefix="specjit-tiny-") as scratch:
        if recording:
            reference = replay(subject, Path(scratch), recording)
        else:
            length = length or DEFAULT_LENGTH
            reference = run_transformers(subject, Path(scratch), length, seed or 0, given, must_fit=not record)
        if record:
            write_recording(reference, record)
        if reference.provenance.tiny:
            weights = scratch
        resolved, _ = resolve(spec, weights, revision)
        with compiler.compile(spec, weights, revision=revision, **compile_options(resolved, reference)) as model:
            verdict = compare(model, model.parameters(), reference)
        print(verdict, *unused_keys(Subject(spec, weights, revision)), sep="\n")
    if not verdict.agrees:
        raise typer.Exit(DEPARTS)
