import pytest
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

from pallas_kernels.hopper import Backend


@pytest.fixture(params=[Backend.XLA, Backend.INTERPRETER, pytest.param(Backend.HOPPER, marks=pytest.mark.gpu)])
def backend(request):
    """Every case runs on the twin, in the interpreter with race detection, and on hardware."""
    yield request.param
    if request.param is Backend.INTERPRETER:
        raced = gpu_callbacks.get_races().races_found
        gpu_callbacks.reset_gpu_interpret_mode_state()
        assert not raced
