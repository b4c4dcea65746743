import pytest

from pallas_kernels.hopper import Backend


@pytest.fixture(params=[Backend.XLA, Backend.INTERPRETER, pytest.param(Backend.HOPPER, marks=pytest.mark.gpu)])
def backend(request, capfd):
    """Every case runs on the twin, in the interpreter, and on hardware. The interpreter prints the races it finds."""
    yield request.param
    assert "RACE DETECTED" not in capfd.readouterr().out
