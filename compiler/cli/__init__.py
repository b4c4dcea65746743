"""The `specjit` command. Each subcommand imports what it needs, so that the quick ones never load JAX."""

import io
import os
import sys
import warnings
from typing import Annotated, NoReturn

import typer
from typer import Option

import compiler
from compiler.cli import performance, serving, specs, text, verify
from compiler.quoting import visible

app = typer.Typer(
    help="Compile a YAML model spec into a jitted JAX program, and run it.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command()(text.generate)
app.command()(text.chat)
app.command()(serving.serve)
app.command()(serving.batch)
app.command()(specs.check)
app.command()(verify.verify)
app.command("import")(specs.import_)
app.command()(specs.families)
app.command()(specs.schema)
app.command()(performance.bench)
app.command()(performance.explain)
app.command()(performance.profile)
app.command()(performance.compare)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"specjit {compiler.__version__}")
        raise typer.Exit


@app.callback()
def _common_options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # As stderr does with what its encoding lacks.
    try:
        app(prog_name="specjit")
    except (compiler.Error, OSError) as error:
        _fail(visible(str(error), keep="\n"))
    except UnicodeDecodeError as error:
        _fail(f"the input is not {error.encoding} text, at byte {error.start}; convert it")


def _fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr, flush=True)
    if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        os._exit(1)  # An orderly exit would wait for the other processes, which are waiting for this one.
    sys.exit(1)
