"""Which tests get the GPU. Pallas's interpreter hangs if that is JAX's default device."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest


def run_pytest(*arguments, env=None):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_an_unmarked_test_has_only_the_cpu():
    assert jax.config.jax_platforms == os.environ.get("JAX_PLATFORMS") == "cpu"


@pytest.mark.slow
def test_a_machine_with_a_gpu_runs_unmarked_tests_on_its_cpu(tmp_path):
    (tmp_path / "nvidia-smi").touch(mode=0o755)
    env = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    env["PATH"] = f"{tmp_path}{os.pathsep}{env['PATH']}"
    # The kernels' conftest imports JAX before pytest is configured.
    report = run_pytest("tests/kernels/test_norm.py", __file__, "-k", "an_unmarked_test_has_only_the_cpu", env=env)
    assert "1 passed" in report


@pytest.mark.slow
def test_no_gpu_test_uses_the_interpreter():
    selected = run_pytest("tests/kernels", "--collect-only", "-m", "gpu")
    assert "[hopper" in selected
    assert "interpreter" not in selected
