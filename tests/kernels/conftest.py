import jax
import pytest

from pallas_kernels.hopper import Backend
from tests.kernels.backends import HOPPER


@pytest.fixture(params=[Backend.XLA, Backend.INTERPRETER, HOPPER])
def backend(request, capfd, monkeypatch):
    """Every case runs on the JAX reference, in the interpreter (which prints the races it finds), and on hardware."""
    if request.param is Backend.INTERPRETER:  # It runs blocks one by one, and has no chip to fill with splits.
        monkeypatch.setattr("pallas_kernels.attention.tiling._MOST_SPLITS", 1)
        monkeypatch.setattr("pallas_kernels.attention.tiling._MOST_WIDE_SPLITS", 1)
    yield request.param
    assert "RACE DETECTED" not in capfd.readouterr().out


@pytest.fixture
def gpu_branches(monkeypatch):
    """The JAX references take the branches that they would on a GPU, whatever they run on."""
    monkeypatch.setattr("jax.lax.platform_dependent", lambda *operands, cpu, default: default(*operands))
    jax.clear_caches()
    yield
    jax.clear_caches()
