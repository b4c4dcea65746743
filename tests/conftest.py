import gc
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")  # For meshes.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Test processes, and torch, share the GPU.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin on the other worker's core.

MOST_MAPPINGS = 25_000


def on_cpu(config):
    """Only `-m gpu` takes the GPU, since Pallas's interpreter hangs if that is JAX's default device."""
    return not (config.option.markexpr.startswith("gpu") and shutil.which("nvidia-smi"))


def pytest_configure(config):
    if not on_cpu(config):
        return
    set_jax_option("jax_platforms", "cpu")
    # Models have many programs in common, so xdist's workers and the tests' subprocesses all inherit one cache.
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="specjit-programs-")
        config.add_cleanup(folder.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder.name


def pytest_collection_finish():
    """Spares every later collection of garbage from walking through all that was imported."""
    gc.freeze()
    gc.set_threshold(20_000)


def set_jax_option(name, value):
    """For this process and for those that it starts."""
    os.environ[name.upper()] = str(value)
    if jax := sys.modules.get("jax"):
        jax.config.update(name, value)


@pytest.hookimpl(tryfirst=True)  # Fixtures compile too.
def pytest_runtest_setup(item):
    if on_cpu(item.config):
        # A tiny model spends nearly all its time being compiled. Real ones need the optimisations to run fast.
        optimised = any(map(item.get_closest_marker, ("hub", "optimised")))
        set_jax_option("jax_disable_most_optimizations", not optimised)
        set_jax_option("jax_optimization_level", "UNKNOWN" if optimised else "O0")
        set_jax_option("jax_compilation_cache_include_metadata_in_key", optimised)  # They read a program's names.
    if item.get_closest_marker("gpu"):
        import jax

        from pallas_kernels.hopper import is_hopper

        if not is_hopper(jax.devices()[0]):
            pytest.skip("needs a Hopper GPU and -m gpu")


@pytest.fixture(autouse=True)
def bounded_mappings():
    """Linux allows a process 65,530 memory mappings, and every program that JAX caches keeps hundreds."""
    yield
    jax, mappings = sys.modules.get("jax"), Path("/proc/self/maps")
    if jax and mappings.exists() and mappings.read_bytes().count(b"\n") > MOST_MAPPINGS:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def tiny_gpt_oss(tmp_path_factory):
    from tests.reference import tiny

    return tiny.write_checkpoint("gpt_oss", tmp_path_factory.mktemp("gpt_oss"))


@pytest.fixture
def derive(tmp_path):
    from compiler.spec import load_with_notes

    def spec_and_notes(config):
        (path := tmp_path / "config.json").write_text(json.dumps(config))
        return load_with_notes(None, path)

    return spec_and_notes
