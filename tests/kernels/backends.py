import pytest

from pallas_kernels.hopper import Backend

HOPPER = pytest.param(Backend.HOPPER, marks=pytest.mark.gpu)

slow_in_the_interpreter = pytest.mark.parametrize(
    "backend", [Backend.XLA, pytest.param(Backend.INTERPRETER, marks=pytest.mark.slow), HOPPER], indirect=True
)
