import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.experts import Router, routed_experts
from pallas_kernels.hopper import Backend
from pallas_kernels.matmul import Activation, Matrices
from pallas_kernels.matmul.expansion import expand_registers, remaining_factor
from pallas_kernels.matmul.linear import linear
from pallas_kernels.matmul.packed import Layout, Quantised, pack, unpack
from pallas_kernels.matmul.tiling import Tiling
from pallas_kernels.packing import NVFP4, Packing
from tests.h100 import compile_for_h100, needs_cuda_compiler
from tests.kernels.backends import HOPPER
from tests.kernels.ptx import pairs, ptx
from tests.kernels.quantised import PACKINGS, random_matrix
from tests.kernels.routing import route_for
from tests.reference import distance
from tests.tiers import quick_only

FLOAT32 = jnp.dtype("float32")
SWIGLU = Activation("silu", gated=True)
jitted_pack = jax.jit(pack)


@pytest.mark.parametrize("name", quick_only(PACKINGS, ["int4-128-zeros"]))
def test_unpacking_gives_exactly_the_values_of_the_codes(name):
    packing = PACKINGS[name]
    matrix, values = random_matrix(np.random.default_rng(0), packing, 72, 200)
    unpacked = np.asarray(jax.jit(unpack)(packing, jitted_pack(packing, matrix)))
    np.testing.assert_array_equal(unpacked[:72, :200], values)
    assert not unpacked[72:].any()
    assert np.isfinite(unpacked).all()


@pytest.mark.parametrize("name", quick_only(PACKINGS, ["mxfp4"]))
def test_a_matrix_times_a_vector_uses_exactly_the_values_of_the_codes(name):
    packing = PACKINGS[name]
    matrix, values = random_matrix(np.random.default_rng(0), packing, 72, 200)
    run = functools.partial(linear, packing=packing, outputs=72, dtype=FLOAT32, backend=Backend.XLA)
    weight = jitted_pack(packing, matrix)
    columns = [np.asarray(run(unit[None], weight).values)[0, 0] for unit in np.eye(200, dtype=np.float32)]
    np.testing.assert_array_equal(np.transpose(columns), values)


@pytest.mark.slow
@pytest.mark.optimised
@needs_cuda_compiler
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "fp8-128", "int4-128-zeros"])
def test_xla_decodes_one_tokens_experts_on_a_gpu_with_no_loop_and_no_wide_copy(name):
    layout = Layout(PACKINGS[name])
    shape = 16, 32, layout.header + 2048 // layout.inputs * layout.lines, 32

    def run(rows, logits, *weights):
        routes = route_for(Backend.XLA, logits, None, jnp.ones(1, bool), router=Router(4), used=1)
        up, down = (Matrices(weight, None, layout.packing) for weight in weights)
        activation = Activation("silu", gated=False)
        return routed_experts(rows, routes, up, down, activation=activation, backend=Backend.XLA).total()

    weight = jax.ShapeDtypeStruct(shape, jnp.uint32)
    compiled = compile_for_h100(run, jnp.ones((1, 2048), jnp.bfloat16), jnp.ones((1, 16)), weight, weight)
    assert " while(" not in compiled.as_text()
    bytes_read = 2 * 4 * 4 * np.prod(shape[1:])
    assert compiled.memory_analysis().temp_size_in_bytes < 0.75 * bytes_read


@pytest.mark.slow
def test_xla_expands_a_large_matrix_in_parts(monkeypatch):
    monkeypatch.setattr("pallas_kernels.matmul.linear._MOST_UNPACKED_VALUES", 2 * 64 * 128)
    random = np.random.default_rng(0)
    matrix, values = random_matrix(random, NVFP4, 300, 80)
    inputs = random.normal(size=(3, 80)).astype(np.float32)
    run = functools.partial(linear, packing=NVFP4, outputs=300, dtype=FLOAT32, backend=Backend.XLA)
    weight = jitted_pack(NVFP4, matrix)
    assert distance(np.asarray(run(inputs, weight).total()), inputs.astype(float) @ values.T) < 1e-6
    assert "f32[320,128]" not in str(jax.make_jaxpr(run)(inputs, weight))


@pytest.mark.parametrize(
    ("name", "bits_on_disk"),
    [
        ("fp8-128", 8),
        ("fp8-row", 8),
        ("int4-32", 4.5),
        ("int4-32-zeros", 4.625),
        ("int4-128-zeros", 4.15625),
        ("int4-row-zeros", 4),
        ("nvfp4", 4.5),
    ],
)
def test_a_packed_matrix_is_within_five_percent_of_its_size_on_disk(name, bits_on_disk):
    matrix, _ = random_matrix(np.random.default_rng(0), PACKINGS[name], 64, 2048)
    assert 32 * jitted_pack.eval_shape(PACKINGS[name], matrix).size < 1.05 * bits_on_disk * 64 * 2048


def test_what_does_not_fit_a_packing_is_refused():
    with pytest.raises(ValueError, match=r"int4 takes groups of .*, not 48"):
        Packing("int4", 48)
    with pytest.raises(ValueError, match="fp8 has no zero points"):
        Packing("fp8", zero_points=True)
    with pytest.raises(ValueError, match=r"`scales` must be \(8, 2\), not \(8, 1\)"):
        pack(Packing("fp8", 128), Quantised(np.zeros((8, 256), np.uint8), np.ones((8, 1))))


def test_describing_a_packing_needs_no_jax():
    code = "import sys, pallas_kernels.packing; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("name", quick_only([name for name in PACKINGS if name != "mxfp4"], ["int4-128-zeros"]))
def test_the_kernels_instructions_give_the_values_of_the_codes(name):
    """The interpreter cannot run them. They round a group's scale to bfloat16, and then the product."""
    layout = Layout(PACKINGS[name])
    matrix, values = random_matrix(np.random.default_rng(0), layout.packing, 72, 200)
    words = np.asarray(jitted_pack(layout.packing, matrix))[0]
    slab = words[layout.header :].ravel()
    thread = np.arange(128)

    def load(line, count, sharers):
        return [slab[32 * line + thread // sharers * count + word] for word in range(count)]

    expanded = np.full((64, layout.inputs), np.nan)
    for block in range(layout.blocks):
        for index, register in enumerate(expand_registers(layout, block, load, ptx)):
            rows = thread // 32 * 16 + index % 2 * 8 + thread % 32 // 4
            columns = 64 * block + index // 2 * 8 + thread % 4 * 2
            expanded[rows[:, None], columns[:, None] + [0, 1]] = pairs(register) * remaining_factor(layout)
    expected = values[:64, : layout.inputs]
    if layout.header:  # No rounding is left: the row's scale is applied in float32.
        row_scales = words[: layout.header].view(np.float32).reshape(64, 1)
        np.testing.assert_array_equal(expanded.astype(np.float32) * row_scales, expected)
    else:
        np.testing.assert_allclose(expanded, expected, rtol=2**-7)


def check_projection(backend, name, tokens, outputs, inputs, *, gated=False, tiling=None):
    packing = PACKINGS[name]
    random = np.random.default_rng(0)
    matrix, values = random_matrix(random, packing, outputs, inputs)
    rows = random.normal(0, inputs**-0.5, (tokens, inputs)).astype(jnp.bfloat16)
    bias = random.normal(0, 0.1, outputs).astype(np.float32)
    partials = linear(
        rows,
        jitted_pack(packing, matrix),
        bias,
        packing=packing,
        outputs=outputs,
        activation=SWIGLU if gated else None,
        dtype=FLOAT32,
        split=True,
        backend=backend,
        tiling=tiling,
    )
    expected = rows.astype(np.float32) @ values.T + bias
    assert_within_bfloat16_error(np.asarray(partials.values).sum(0), swiglu(expected) if gated else expected)


def check_experts(backend, name, tokens, experts, hidden, width):
    packing = PACKINGS[name]
    random = np.random.default_rng(0)

    def stack(outputs, inputs):
        matrix, values = random_matrix(random, packing, experts * outputs, inputs)
        packed = jitted_pack(packing, matrix)
        return Matrices(packed.reshape(experts, -1, *packed.shape[1:]), None, packing), np.split(values, experts)

    up, up_values = stack(2 * width, hidden)
    down, down_values = stack(hidden, width)
    rows = random.normal(0, hidden**-0.5, (tokens, hidden)).astype(jnp.bfloat16)
    logits = random.normal(size=(tokens, experts)).astype(np.float32)
    router = Router(2, sigmoid=True, renormalize=False)
    routes = route_for(backend, logits, None, np.ones(tokens, bool), router=router, used=tokens)
    result = routed_experts(rows, routes, up, down, activation=SWIGLU, dtype=FLOAT32, backend=backend).total()

    expected = np.zeros((tokens, hidden))
    for expert in range(experts):
        own, _ = np.nonzero(logits.argsort(1)[:, -2:] == expert)
        inner = swiglu(rows[own].astype(np.float32) @ up_values[expert].T)
        expected[own] += inner @ down_values[expert].T / (1 + np.exp(-logits[own, expert, None]))
    assert_within_bfloat16_error(np.asarray(result), expected)


def swiglu(product):
    gate, up = product.reshape(len(product), product.shape[1] // 16, 2, 8).transpose(2, 0, 1, 3)
    return (gate / (1 + np.exp(-gate)) * up).reshape(len(product), product.shape[1] // 2)


def assert_within_bfloat16_error(result, expected):
    assert result.shape == expected.shape
    assert (np.linalg.norm(result - expected, axis=1) <= 0.008 * np.linalg.norm(expected, axis=1)).all()


@pytest.mark.slow
@pytest.mark.parametrize("backend", [Backend.INTERPRETER, HOPPER], indirect=True)
@pytest.mark.parametrize(
    ("name", "tokens", "gated", "tiling"),
    [
        ("nvfp4", 3, True, Tiling(2, 3, 2, reuse_registers=True)),
        ("int4-128-zeros", 1, False, Tiling(1, 2, 2, splits=2)),
        ("fp8-row", 130, False, None),
    ],
    ids=["a consumer without outputs", "split", "two tiles"],
)
def test_a_projection_of_uneven_sizes(name, tokens, gated, tiling, backend):
    check_projection(backend, name, tokens, 144 if gated else 40, 200, gated=gated, tiling=tiling)


@pytest.mark.slow
@pytest.mark.parametrize("backend", [Backend.XLA, Backend.INTERPRETER, HOPPER], indirect=True)
def test_experts_whose_width_is_half_a_group(backend):
    check_experts(backend, "fp8-128", 4, 3, 64, 64)


@pytest.mark.slow
def test_tiles_run_in_bands(backend):
    check_projection(backend, "fp8-128-bf16", 512, 128, 256, tiling=Tiling(1, 2, 2, splits=2, band=2))


@pytest.mark.slow
@needs_cuda_compiler
@pytest.mark.parametrize(("name", "tokens"), [("fp8-128", 4096), ("int4-128-zeros", 1), ("nvfp4", 8)])
def test_a_projection_compiles_to_one_kernel_for_an_h100(name, tokens):
    packing = PACKINGS[name]
    layout = Layout(packing)
    weight = jax.ShapeDtypeStruct((544, layout.header + 5120 // layout.inputs * layout.lines, 32), jnp.uint32)
    run = functools.partial(linear, packing=packing, activation=SWIGLU, dtype=jnp.bfloat16, backend=Backend.HOPPER)
    compiled = compile_for_h100(run, jax.ShapeDtypeStruct((tokens, 5120), jnp.bfloat16), weight)
    assert f"{packing.kind}_matmul_silu" in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20


@pytest.mark.gpu
@pytest.mark.parametrize("name", PACKINGS)
def test_a_projection_at_full_width(name):
    check_projection(Backend.HOPPER, name, 8, 5120, 5120)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8-128", "int4-128-zeros", "nvfp4"])
@pytest.mark.parametrize("tokens", [1000, 2048])
def test_prefill_at_full_width(name, tokens):
    check_projection(Backend.HOPPER, name, tokens, 5120, 5120, gated=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "tokens"), [("fp8-128", 8), ("fp8-128", 1000), ("int4-32", 100), ("nvfp4", 32)])
def test_experts_at_full_width(name, tokens):
    check_experts(Backend.HOPPER, name, tokens, 16, 2048, 512)
