"""The commands, run as a user runs them."""

import json
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
from typer.testing import CliRunner

import compiler
from compiler import cli
from compiler.tools import families
from tests.reference import PUBLISHED, answers

ROOT = Path(__file__).parent.parent


def specjit(*arguments, stdin=""):
    command = [sys.executable, "-m", "compiler", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, input=stdin, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_output_survives_an_encoding_that_lacks_its_characters(monkeypatch, encoding):
    monkeypatch.setenv("PYTHONIOENCODING", encoding)
    report = ROOT / "tests/compatibility/profile"
    command = [sys.executable, "-m", "compiler", "compare", report, report]
    assert b"layers.0.mlp" in subprocess.check_output(command, cwd=ROOT)


@pytest.mark.hub
def test_generate_prints_text():
    record = answers("pythia")
    options = "--max-tokens", 24, "--temperature", 0, "--dtype", "float32", "--kernels", "xla"
    assert specjit("generate", PUBLISHED["pythia"], record["prompt"], *options).stdout == record["text"] + "\n"


@pytest.mark.slow
def test_import_check_and_generate_a_batch_of_ids(tiny_gpt_oss, tmp_path):
    (spec := tmp_path / "mine.yaml").write_text(specjit("import", tiny_gpt_oss).stdout)
    assert "holds every parameter" in specjit("check", spec, "--weights", tiny_gpt_oss).stdout
    record = answers("gpt_oss")
    prompt = " ".join(map(str, record["tokens"]))
    options = "--weights", tiny_gpt_oss, "--ids", "--max-tokens", 3, "--temperature", 0, "--dtype", "float32"
    lines = specjit("generate", spec, prompt, prompt, *options).stdout.splitlines()
    assert [json.loads(line)["tokens"] for line in lines] == [record["greedy"][:3]] * 2


@pytest.mark.slow
def test_the_interpreter_waits_for_a_worker_that_frees_its_model(tiny_gpt_oss):
    """XLA crashes if a thread frees its objects during the exit. A slow finaliser holds the worker there."""
    code = f"""
import threading, time, weakref, compiler
model = compiler.compile({str(tiny_gpt_oss)!r}, kv_pages=4)
held = weakref.ref(model._engine, lambda _: (time.sleep(1), print("freed by", threading.current_thread().name)))
model._loop._post(lambda: time.sleep(0.2))
del model
time.sleep(0.5)
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (0, "freed by specjit engine\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "gpt-oss-2b"], "gpt-oss-20b"),
        (["check", "gpt2"], "`owner/name`"),
        (["check", "https://huggingface.co/owner/model/tree/main"], "id, `owner/model`"),
        (["generate", "gpt-oss-20b", "Hello"], "needs weights"),
        (["generate", "gpt-oss-20b", "Hello", "--top-p", "2"], "top_p"),
        (["generate", "gpt-oss-20b", "Hello", "--ids"], "token ids"),
        (["chat", "gpt-oss-20b", "--template-arg", "low"], "NAME=VALUE"),
    ],
)
def test_errors_come_without_a_traceback(arguments, message):
    result = specjit(*arguments)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("flags", "sampling", "options"),
    [
        ("", {}, {}),
        ("--top-k 3 --top-p 0.5 --ignore-eos", {"top_k": 3, "top_p": 0.5, "ignore_eos": True}, {}),
        ("--stop a --stop b --kv-dtype float16", {"stop": ["a", "b"]}, {"kv_dtype": "float16"}),
        ("--no-prefix-cache --page-size 8", {}, {"prefix_cache": False, "page_size": 8}),
    ],
)
def test_flags_arrive_as_sampling_and_options(monkeypatch, flags, sampling, options):
    compile_ = Mock(**{"return_value.stream.return_value": []})
    monkeypatch.setattr("compiler.api.compile", compile_)
    CliRunner().invoke(cli.app, f"generate some-spec Hello {flags}", catch_exceptions=False)
    compile_.assert_called_once_with("some-spec", None, revision=None, tokenizer=None, adapter=None, **options)
    compile_.return_value.stream.assert_called_once_with("Hello", compiler.Sampling(**sampling))


def test_the_reply_format_reaches_compile(monkeypatch):
    compile_ = Mock(**{"return_value.stream.return_value": []})
    monkeypatch.setattr("compiler.api.compile", compile_)
    CliRunner().invoke(cli.app, "chat some-spec Hello --reply-format qwen_xml", catch_exceptions=False)
    assert compile_.call_args.kwargs["reply_format"] == "qwen_xml"


def test_serve_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(compiler.CapabilityError, match="uvicorn is not installed; serving needs the serve extra"):
        CliRunner().invoke(cli.app, "serve some-spec", catch_exceptions=False)


def test_serve_refuses_an_open_address_before_it_binds_or_loads(monkeypatch):
    monkeypatch.setattr("socket.socket", Mock(side_effect=AssertionError))
    with pytest.raises(compiler.CapabilityError, match="lets other machines use the model"):
        CliRunner().invoke(
            cli.app, "serve some-spec --host 0.0.0.0", env={"SPECJIT_API_KEY": ""}, catch_exceptions=False
        )


def test_families_lists_every_alias_and_nothing_that_cannot_load():
    listed = specjit("families").stdout.splitlines()
    assert listed == sorted(set(listed))
    assert {"llama", "gpt_oss", "gemma3", "gemma3_text"} <= set(listed)
    assert not {"decoder", "gpt_oss_original"} & set(listed)


def test_a_family_that_refuses_is_not_listed(tmp_path, monkeypatch):
    (tmp_path / "a.yaml").write_text("match: {model_type: [one, two]}")
    (tmp_path / "b.yaml").write_text("match: {model_type: three}\nrefusal: not yet")
    monkeypatch.setattr(families, "bundled", lambda _: {path.stem: path for path in tmp_path.iterdir()})
    assert families.model_types() == ["one", "two"]


@pytest.mark.parametrize("arguments", [["check", "gpt-oss-20b"], ["families"], ["generate", "--help"]])
def test_the_quick_commands_load_neither_jax_nor_numpy(arguments):
    code = f"""
import sys, compiler.cli
compiler.cli.app({arguments}, standalone_mode=False)
sys.exit("jax" in sys.modules or "numpy" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, check=False).returncode == 0


def test_the_version():
    assert specjit("--version").stdout == f"specjit {compiler.__version__}\n"


def test_a_reply_cannot_drive_the_terminal(capsys, monkeypatch):
    pieces = [compiler.Piece("a\x1b[2J\tb\n\N{ZERO WIDTH JOINER}", [])]
    assert cli.text._show(pieces) + "\n" == capsys.readouterr().out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert cli.text._show(pieces) == pieces[0].text
    assert capsys.readouterr().out == "a\\x1b[2J\tb\n\N{ZERO WIDTH JOINER}\n"
