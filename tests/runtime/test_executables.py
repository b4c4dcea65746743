"""The cache of whole executables. It is for GPUs, and these tests let the CPU have it too."""

import dataclasses
import shutil
import subprocess
import sys
import time
import warnings
from pathlib import Path

import jax
import pytest

import compiler
from compiler.engine import executables, fingerprint
from compiler.engine.programs import Programs
from tests.runtime.checks import assert_exact, greedy

ROOT = Path(__file__).parents[2]
SIZES = {"kv_pages": 8, "max_sequences": 1, "step_tokens": 8, "kernels": "xla", "dtype": "float32"}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(executables, "CACHED_PLATFORMS", {"cpu", "gpu"})
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    yield tmp_path / "executables"
    jax.config.update("jax_compilation_cache_dir", before)


def reply(windowed):
    return compiler.compile(*windowed, **SIZES).generate([[1, 2, 3]], greedy(3))[0]


@pytest.mark.slow
def test_a_second_start_traces_nothing_and_a_damaged_entry_is_replaced(windowed, unpaged, cache, monkeypatch):
    def assert_nothing_is_traced():
        with monkeypatch.context() as patch, warnings.catch_warnings(action="error"):
            patch.delattr(Programs, "_trace")
            assert_exact(unpaged, [1, 2, 3], reply(windowed))

    reply(windowed)
    assert_nothing_is_traced()

    cut, overwritten, whole, *_ = sorted(cache.iterdir())
    cut.write_bytes(cut.read_bytes()[:-1])
    shutil.copy(whole, overwritten)
    with pytest.warns(UserWarning, match="compiled again: it is damaged") as caught:
        assert_exact(unpaged, [1, 2, 3], reply(windowed))
    assert len(caught) == 2
    assert_nothing_is_traced()


@pytest.mark.slow
def test_a_cache_that_cannot_be_written_only_warns(windowed, unpaged, cache):
    cache.write_text("a file in its place")
    with pytest.warns(UserWarning, match="cannot write to the compile cache"):
        assert_exact(unpaged, [1, 2, 3], reply(windowed))


def test_whatever_changes_a_program_changes_its_entry(windowed, cache, tmp_path, monkeypatch):
    def entry(old="", new="", key="step", **options):
        (tmp_path / "spec.yaml").write_text(windowed[0].read_text().replace(old, new))
        return executables.cached_executable(compiler.lower(tmp_path / "spec.yaml", **SIZES | options), key).file

    plain = entry()
    assert entry("version: 1", "version: 1  # A remark.") == plain
    others = [entry("alpha: 1.702", "alpha: 1.7"), entry("factor: 32", "factor: 16"), entry("window: 3", "window: 4")]
    others += [entry(dtype="bfloat16"), entry(kv_pages=9), entry(key="another")]
    with jax.default_matmul_precision("bfloat16"):
        others.append(entry())
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    others.append(entry())
    assert len({plain, *others}) == 1 + len(others)


def test_hidden_fields_count_and_functions_have_no_fingerprint():
    hiding = dataclasses.make_dataclass("Hiding", [("value", object, dataclasses.field(repr=False, compare=False))])
    assert len({fingerprint.fingerprint(hiding(each)) for each in (1, 1.0, True, "1", (1,), [1])}) == 6
    with pytest.raises(fingerprint.NoFingerprint):
        fingerprint.fingerprint(hiding(lambda x: x))


@pytest.mark.slow
def test_an_edit_to_specjit_changes_every_entry_and_a_process_that_ran_through_it_has_none(tmp_path):
    for folder in "compiler", "pallas_kernels", "specs":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    time.sleep(0.02)  # A process's start is known to a hundredth of a second.
    code = """if True:
        import compiler, time
        from compiler.engine.fingerprint import program_fingerprint
        program = compiler.lower("gpt-oss-20b", kv_pages=8)
        print(program_fingerprint(program, "step"), flush=True)
        time.sleep(0.05)
        with open("pallas_kernels/tuning.yaml", "a") as file:
            file.write(edit)
        program_fingerprint(program, "step")
    """
    runs = [
        subprocess.run([sys.executable, "-c", f"edit = {edit!r}\n{code}"], cwd=tmp_path, capture_output=True, text=True)
        for edit in ("", "# An edit.", "")
    ]
    assert runs[0].stdout == runs[1].stdout != runs[2].stdout != ""
    assert ["NoFingerprint" in run.stderr for run in runs] == [False, True, False]
    assert ["files have changed since this process started" in run.stderr for run in runs] == [False, True, False]
