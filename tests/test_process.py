"""specjit as a guest in someone's process: exits, forks, threads and JAX's settings."""

import gc
import os
import subprocess
import sys
import types
from pathlib import Path

import jax
import pytest
from jaxlib import xla_client

from compiler import devices, environment
from compiler.parallel import background_jobs, map_in_threads
from tests.reference import families

FRACTIONS = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
THRESHOLD = "jax_persistent_cache_min_compile_time_secs"
START = """
import os, signal, sys, threading, time, compiler
def load():
    return compiler.compile(sys.argv[1], kv_pages=64, max_sequences=1, step_tokens=8)
"""


@pytest.fixture
def run(tmp_path):
    def run_program(code):
        command = [sys.executable, "-c", START + code, families.write_checkpoint("llama", tmp_path)]
        settings = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
        root = Path(__file__).parents[1]
        return subprocess.run(command, cwd=root, env=settings, capture_output=True, text=True, timeout=120)

    return run_program


@pytest.mark.slow
@pytest.mark.parametrize("attempt", range(3))
def test_a_clean_exit_while_daemon_threads_keep_calling(run, attempt):
    result = run(f"""
model = load()
calls = [lambda: model.generate([[1, 2]]), lambda: list(model.stream([1])), lambda: model.logits([1]), model.stats]
def keep_calling(call):
    while True:
        try:
            call()
        except Exception:
            pass
for call in calls:
    call()
for call in calls * 2:
    threading.Thread(target=keep_calling, args=(call,), daemon=True).start()
time.sleep(0.1 + {attempt} / 7)
""")
    assert (result.returncode, result.stderr) == (0, "")


def test_the_exit_does_not_wait_for_a_call_that_ctrl_c_cut_short():
    """An interrupt can come after the block is entered and before anything would leave it."""
    code = "from compiler import lifecycle; call = lifecycle.using_jax(); call.__enter__(); lifecycle.begin_exit()"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], timeout=60).returncode == 0


@pytest.mark.slow
def test_a_forked_child_is_told_so_and_the_parent_goes_on(run):
    result = run("""
model = load()
stream = model.stream([1], compiler.Sampling(max_tokens=200, ignore_eos=True))
next(stream)
if not os.fork():
    signal.alarm(60)
    profile = model.profile(sys.argv[1]).__enter__
    for call in (lambda: model.generate([[1]]), lambda: list(stream), model.warm_up, model.stats, load, profile):
        try:
            call()
        except compiler.CapabilityError as error:
            print("fork" in str(error), flush=True)
    os._exit(0)
print(os.wait()[1], len(list(stream)))
""")
    assert result.stdout.split() == ["True"] * 6 + ["0", "199"]


@pytest.mark.slow
def test_a_thread_may_compile_after_the_main_one_has_returned(run):
    result = run("""
import compiler.api
def late():
    model = load()
    print(len(model.logits([1, 2])))
    model.warm_up()
    print(len(model.generate([[1]], compiler.Sampling(max_tokens=3, ignore_eos=True))[0].tokens))
threading.Timer(0.2, late).start()
""")
    assert result.stdout == "2\n3\n"


def test_threads_keep_the_order_and_stop_at_an_error():
    assert map_in_threads(str, range(50), 4) == list(map(str, range(50)))
    started = []
    with pytest.raises(ZeroDivisionError):
        map_in_threads(lambda item: started.append(item) or 1 / item, [1, 0, 2], 1)
    assert started == [1, 0]


def test_a_background_jobs_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError), background_jobs() as start:
        start(lambda: 1 / 0)


@pytest.mark.parametrize("name", [None, *FRACTIONS])
def test_the_users_memory_fraction_wins(name, monkeypatch):
    for each in FRACTIONS:
        monkeypatch.delenv(each, raising=False)
    devices.default_device()
    assert not os.environ.keys() & set(FRACTIONS)
    if name:
        monkeypatch.setenv(name, "0.3")
    with environment.default_memory_fraction():
        assert xla_client.generate_pjrt_gpu_plugin_options()["memory_fraction"] == (0.3 if name else 0.92)


@pytest.mark.parametrize(("variable", "config", "expected"), [(None, 1, 0), ("7", 1, 7), ("1", 1, 1), (None, 5, 5)])
def test_the_users_cache_threshold_wins(variable, config, expected, monkeypatch):
    settings = types.SimpleNamespace(jax_compilation_cache_dir=None, **{THRESHOLD: config})
    settings.update = lambda name, value: setattr(settings, name, value)
    monkeypatch.setattr(environment, "jax", types.SimpleNamespace(config=settings))
    monkeypatch.setenv(THRESHOLD.upper(), variable or "")
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "theirs")
    environment.enable_compile_cache()
    assert (getattr(settings, THRESHOLD), settings.jax_compilation_cache_dir) == (expected, "theirs")


@pytest.mark.parametrize(("given", "expected"), [(700, 10_000), (2000, 10_000), (0, 0), (50, 50), (10**5, 10**5)])
def test_the_users_gc_threshold_wins(given, expected):
    before = gc.get_threshold()
    gc.set_threshold(given)
    try:
        environment.raise_gc_threshold()
        assert gc.get_threshold() == (expected, *before[1:])
    finally:
        gc.set_threshold(*before)


@pytest.mark.gpu
def test_memory_that_another_process_holds_is_not_free():
    here = devices.Devices(jax.devices()[0])
    size = here.free_bytes() // 2
    code = f"import jax; held = jax.numpy.zeros({size // 4}).block_until_ready(); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        left = here.free_bytes()
        other.communicate(b"\n")
    assert left < 1.5 * size
