"""Steps that other processes trace. That is for the kernels, and these tests let XLA on a CPU have it too."""

import sys
import warnings

import jax
import psutil
import pytest

import compiler
from compiler.engine import tracing_pool
from compiler.engine.keys import MultiStep, bucket_of
from compiler.engine.programs import Programs
from compiler.engine.signatures import Signatures
from compiler.engine.tracing_pool import TracingPool
from compiler.state.rows import Bucket
from compiler.tools.profile.places import Places
from compiler.tools.profile.schedule import read_schedule
from pallas_kernels.hopper import Backend, lower_once
from tests.h100 import compile_for_h100, needs_cuda_compiler
from tests.hlo import kernel_calls, kernel_hashes
from tests.runtime.checks import assert_exact, greedy

pytestmark = pytest.mark.slow

SIZES = {"kv_pages": 8, "max_sequences": 1, "step_tokens": 8, "kernels": "xla", "dtype": "float32"}
STEPS = [Bucket(1, 1, decode=True), Bucket(1, 8, decode=False)]


@pytest.fixture(autouse=True)
def _pooled(monkeypatch):
    monkeypatch.setitem(tracing_pool.POOLED_BACKENDS, Backend.XLA, jax.export.default_export_platform())
    monkeypatch.setattr(tracing_pool, "_spare_cores", lambda: 2)


def exported(program, keys):
    with TracingPool(program, keys) as pool, warnings.catch_warnings(action="error"):
        return dict(pool.results())


def test_a_warm_up_traces_no_step_itself(windowed, unpaged, monkeypatch, tmp_path):
    (tmp_path / "compiler.py").write_text("raise SystemExit('a stranger in the working directory')")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("print('a greeting from every interpreter')")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    model = compiler.compile(*windowed, **SIZES)
    monkeypatch.delattr(compiler.Program, "_run")
    with warnings.catch_warnings(action="error"):
        model.warm_up()
    assert_exact(unpaged, [1, 2, 3], model.generate([[1, 2, 3]], greedy(3))[0])


@pytest.mark.parametrize("fault", ["no interpreter", "another specjit"])
def test_a_process_that_fails_only_makes_it_slower(fault, windowed, unpaged, monkeypatch):
    if fault == "no interpreter":
        monkeypatch.setattr(sys, "executable", "/nowhere/python")
    else:
        monkeypatch.setattr(tracing_pool, "installation", lambda: "another")
    model = compiler.compile(*windowed, **SIZES)
    with pytest.warns(UserWarning, match="warm-up is slower: .*(/nowhere/python|another specjit)"):
        model.warm_up()
    compilations = model.stats()["compilations"]
    assert_exact(unpaged, [1, 2, 3], model.generate([[1, 2, 3]], greedy(3))[0])
    assert model.stats()["compilations"] == compilations


def test_the_warning_names_a_failure_inside_jax(windowed):
    program = compiler.lower(windowed[0], **SIZES)
    program.abstract_weights = {}
    with TracingPool(program, STEPS) as pool, pytest.warns(UserWarning, match="status 1: KeyError: .*embed"):
        assert dict(pool.results()) == dict.fromkeys(STEPS)


def test_the_other_processes_ignore_the_callers_platform(windowed, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORM_NAME", "gpu")
    assert exported(compiler.lower(windowed[0], **SIZES), STEPS).keys() == set(STEPS)


def test_a_process_stops_when_nobody_reads_its_steps(windowed):
    with TracingPool(compiler.lower(windowed[0], **SIZES), STEPS * 3) as pool:
        for process in pool._processes:
            process.results.close()
        assert [process._popen.wait() for process in pool._processes] == [1, 1]


def test_an_interruption_ends_the_processes_without_waiting_for_them(windowed):
    others = set(psutil.Process().children())
    with TracingPool(compiler.lower(windowed[0], **SIZES), STEPS):
        children = set(psutil.Process().children()) - others
        for child in children:
            child.suspend()
    assert [child.is_running() for child in children] == [False, False]


def test_the_callers_jax_settings_hold_in_the_other_processes(windowed):
    program = compiler.lower(windowed[0], **SIZES)

    def names_its_sources():
        return "emit.py" in jax.export.deserialize(exported(program, STEPS)[STEPS[0]].function.serialised).mlir_module()

    assert names_its_sources()
    before = jax.config.jax_traceback_in_locations_limit
    jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        assert not names_its_sources()
    finally:
        jax.config.update("jax_traceback_in_locations_limit", before)


@needs_cuda_compiler
@pytest.mark.optimised
def test_another_process_gives_the_same_kernels_for_the_same_nodes():
    program = compiler.lower("gpt-oss-20b", kernels="pallas", kv_pages=4001, max_sequences=8)
    keys = [MultiStep(STEPS[0], top_p=True), Bucket(8, 64, decode=False)]
    functions = exported(program, keys)
    for key in keys:
        places = Places([program._plan(bucket_of(key))])
        function, arguments, donated = Signatures(program)[key]
        found = []
        for each in function, functions[key].function:
            with lower_once(True):
                text = compile_for_h100(lambda *given, each=each: each(*given), *arguments, donate=donated).as_text()
            launches = sorted((each.kernel, places.of_scope(each.scope)) for each in read_schedule(text).launches)
            found.append((launches, kernel_hashes(text)))
        assert found[0] == found[1]
        assert len(found[0][1]) > 200


@pytest.mark.gpu
def test_a_gpu_compiles_the_same_kernels_from_another_process(dense):
    program = compiler.lower(dense[0], kernels="pallas", kv_pages=64, max_sequences=1, step_tokens=8)
    signatures = exported(program, STEPS)
    for key in STEPS:
        with lower_once(True):
            lowered = [Programs(program)._trace(key, each).lower() for each in (None, signatures[key])]
            texts = [each.compile().as_text() for each in lowered]
        here, there = map(kernel_calls, texts)
        assert here and here == there
        if jax.__version_info__ >= (0, 12):  # Before that, JAX numbers a kernel's name differently in each process.
            here, there = map(kernel_hashes, texts)
            assert here == there != []
