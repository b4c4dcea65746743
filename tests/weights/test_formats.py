"""A spec's `format`, and `quantize`."""

import math
import re

import jax
import ml_dtypes
import numpy as np
import pytest

import compiler
from compiler.devices import Devices, bytes_per_device
from compiler.ir.weights import PACKINGS, Init, Parameter, Weight
from compiler.spec import literal_spec, load_spec
from compiler.spec.build import build_graph
from compiler.weights.load import load_weights
from compiler.weights.random import random_weights
from pallas_kernels.matmul.packed import unpack
from tests.reference import quantised
from tests.reference.agreement import SMALL, TOLERANCE
from tests.tiers import slow
from tests.weights.saved import save, tensors_of

SPEC = """
version: 1
hidden: 128
vocab: 64
context: 16
define:
  pair:
    equations:
      first: linear(x, 64, format='int4')
      second: mlp(x, 64, format='mxfp4') + linear(first, hidden)
  own:
    fields: {format: short}
    equations: {out: "linear(x, hidden) if format == 'fp8' else x"}
ops:
  attention: {op: attention, heads: 2, head_dim: 64, format: fp8}
  mlp: {op: mlp, width: 160, format: int4}
  experts: {op: prenorm_moe, experts: 2, width: 64, top_k: 1, activation: swiglu, format: nvfp4}
  pair: {op: pair, format: fp8}
  own: {op: own, format: fp8}
layer_types:
  only: [residual: [attention], residual: [sum: [mlp, experts, pair, own]]]
input: [{op: embedding}]
layers: [only]
output: [{op: lm_head, format: nvfp4}]
"""


@pytest.fixture
def spec(tmp_path):
    def write(text=SPEC):
        (tmp_path / "spec.yaml").write_text(text)
        return tmp_path / "spec.yaml"

    return write


def kinds(graph):
    matrices = {name: weight for name, weight in graph.weights().items() if weight.sources[0].packable}
    names = {re.sub(r"layers\.0\.|\.weight", "", name): weight.packing for name, weight in matrices.items()}
    return {name: packing.kind if packing else "dense" for name, packing in names.items()}


def test_format_applies_to_an_ops_matrices_but_not_to_its_router(spec):
    expected = {
        "fp8": "attention.q attention.k attention.v attention.out pair.second",
        "int4": "mlp.gate mlp.up mlp.down pair.first",
        "nvfp4": "experts.gate+experts.up experts.down output.lm_head",
        "mxfp4": "pair.second.gate pair.second.up pair.second.down",
        "dense": "experts.router own.out",
    }
    loaded = load_spec(spec())
    assert kinds(build_graph(loaded)) == {name: kind for kind, names in expected.items() for name in names.split()}
    assert load_spec(spec(literal_spec(spec(), None))) == loaded


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("op: pair, format: fp8", "op: pair, format: fp6", "`format` must be 'dense', 'fp8'"),
        ("160, format: int4", "168, format: nvfp4", "multiples of 16, but `mlp.down.weight` takes 168"),
        ("op: lm_head,", "op: lm_head, tied: true,", "a tied head uses the embedding's table"),
    ],
)
def test_formats_that_cannot_apply(spec, old, new, message):
    with pytest.raises(compiler.SpecError, match=re.escape(message)):
        load_spec(spec(SPEC.replace(old, new)))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:mesh")
def test_random_weights_in_every_format_do_not_depend_on_the_mesh(spec):
    with jax.default_device(jax.devices("cpu")[0]):
        one, two = (compiler.compile(spec(), "random", **SMALL, mesh=mesh) for mesh in (None, {"tensor": 2}))
        np.testing.assert_allclose(two.logits([5, 9, 60]), one.logits([5, 9, 60]), atol=1e-4, equal_nan=False)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["fp8", "int4", "nvfp4", "mxfp4"])
def test_a_random_matrix_has_its_deviation(format, spec):
    weight = Weight((Parameter("w", (64, 160), Init(0.0, 0.1)),), packing=PACKINGS[format])
    [packed] = random_weights({"w": weight}, load_spec(spec()), np.dtype("float32"), Devices.find(None)).values()
    values = np.asarray(jax.jit(unpack, static_argnums=0)(weight.packing, packed))[:, :160]
    assert abs(values.mean()) < 0.01
    assert values.std() == pytest.approx(0.1, rel=0.6 if format == "mxfp4" else 0.05)  # Its scales are powers of two.


class OneMatrix:
    """Its rows and its groups differ in size, and one group is all zeros."""

    values = np.random.default_rng(0).normal(size=(64, 300)) * np.geomspace(1e-3, 1, 64)[:, None]
    values = (values * np.repeat([1, 0, 30], [128, 128, 44])).astype(np.float32)

    def read(self, *_):
        return self.values


@pytest.mark.slow
@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_rounding_errs_by_half_a_step_at_most(format):
    weight = Weight((Parameter("w", (64, 300)),), packing=PACKINGS[format])
    [packed] = load_weights({"w": weight}, OneMatrix(), np.dtype("float32"), Devices.find(None)).values()
    errors = np.abs(jax.jit(unpack, static_argnums=0)(weight.packing, packed)[:, :300] - OneMatrix.values)
    for group in np.s_[:, :128], np.s_[:, 128:256], np.s_[:, 256:]:
        values = OneMatrix.values[group]
        if format == "fp8":  # Three bits of mantissa, down to the subnormals.
            bound = np.maximum(np.abs(values) / 16, np.abs(values).max(1, keepdims=True) / 448 * 2.0**-10)
        else:  # A scale that was rounded down to bfloat16 leaves the last code a little short.
            bound = np.ptp(values, axis=1, keepdims=True) / 15 * (0.5 + 15 * 2.0**-8)
        assert np.all(errors[group] <= 1.001 * bound)


@pytest.mark.slow
def test_quantize_rounds_the_layers_of_a_wide_checkpoint(tmp_path):
    """Its rows are shorter than a group, so each has one scale."""
    tensors = tensors_of("mixtral")
    for name, matrix in tensors.items():
        if re.search(r"(_proj|\.w\d)\.weight", name):
            scales = (np.abs(matrix).max(axis=1, keepdims=True) / 448).astype(ml_dtypes.bfloat16).astype(np.float32)
            tensors[name] = (matrix / scales).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * scales
    expected = compiler.compile(save(tmp_path / "rounded", "mixtral", tensors), **SMALL).logits(quantised.TOKENS)
    model = compiler.compile(save(tmp_path / "wide", "mixtral"), **SMALL, quantize="fp8")
    wide = {name for name, kind in kinds(model.program.graph).items() if kind == "dense"}
    assert wide == {"experts.router", "layers.1.experts.router", "output.lm_head"}
    np.testing.assert_allclose(model.logits(quantised.TOKENS), expected, rtol=0, atol=TOLERANCE)


def test_quantize_refuses_a_quantised_checkpoint(tmp_path):
    with pytest.raises(compiler.CapabilityError, match=r"attention\.q\.weight is int4 in groups of 32; leave it out"):
        compiler.compile(quantised.write_checkpoint("awq-llama", tmp_path), quantize="fp8")


@pytest.mark.parametrize(("format", "bits"), [slow("fp8", 8), slow("int4", 4 + 20 / 128)])
def test_real_sizes_take_within_5_percent_of_their_published_bytes(format, bits):
    program = compiler.lower("qwen3-30b-a3b", quantize=format)
    packed = {name: weight for name, weight in program.graph.weights().items() if weight.packing}
    values = sum(math.prod(source.shape) for weight in packed.values() for source in weight.sources)
    assert values > 29e9
    assert 1 < bytes_per_device([program.abstract_weights[name] for name in packed]) / (values * bits / 8) < 1.05
