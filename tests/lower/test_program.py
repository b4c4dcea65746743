"""`compiler.lower`, and `step` under the caller's own jit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import compiler
from compiler.devices import Devices, bytes_per_device, default_device
from compiler.lower.options import resolve_options
from compiler.lower.program import Program
from compiler.spec.bundled import bundled
from compiler.weights.binding import bind
from compiler.weights.load import load_weights
from compiler.weights.sources import resolve
from pallas_kernels.hopper import Backend
from tests.hlo import cache_copies
from tests.reference import answers, distance, tiny


@pytest.fixture(scope="module")
def model(tiny_gpt_oss):
    return compiler.compile(weights=tiny_gpt_oss, dtype="float32", kernels="xla", kv_pages=37, page_size=4)


@pytest.mark.parametrize("filler", [0, np.nan])
def test_steps_by_hand_whatever_the_unused_slots_hold(model, filler):
    program, record = model.program, answers("gpt_oss")
    tokens, step = record["tokens"], jax.jit(program.step, donate_argnums=1)
    kv = jax.tree.map(lambda x: x if x.dtype == jnp.int32 else jnp.full_like(x, filler), program.new_kv())
    logits, kv = step(model.weights, kv, program.batch([tokens[:30], tokens[:3]]))
    assert distance(logits, record["logits"][[29, 2]]) < 2e-4
    for start in range(30, 40):
        logits, kv = step(model.weights, kv, program.batch([[tokens[start]], []], starts=[start, 3]))
        assert distance(logits[0], record["logits"][start]) < 2e-4


def test_rows_may_join_a_batch_later(model):
    program, record = model.program, answers("gpt_oss")
    tokens, step = record["tokens"], jax.jit(program.step, donate_argnums=1)
    _, kv = step(model.weights, program.new_kv(), program.batch([tokens[:30], tokens[:20]]))
    logits, _ = step(model.weights, kv, program.batch([tokens[30:32], tokens[20:50], tokens[9:0:-1]], [30, 20, 0]))
    assert distance(logits[:2], record["logits"][[31, 49]]) < 2e-4
    with pytest.raises(compiler.RequestError, match="row 0 of 3 needs 10 pages, but has 9"):
        program.batch([[], [], [1]], [40, 0, 0])


def test_more_memory_than_there_is_is_refused():
    with pytest.raises(compiler.CapabilityError, match="lower kv_pages"):
        compiler.compile("gemma-3-1b", "random", kv_pages=10**9)


@pytest.mark.optimised
@pytest.mark.parametrize("kv_dtype", ["float32", "bfloat16", "float16", "float8_e4m3fn"])
def test_the_xla_step_aliases_every_kv_array_and_copies_none(tiny_gpt_oss, kv_dtype):
    program = compiler.lower(tiny_gpt_oss, kernels="xla", kv_pages=1009, kv_dtype=kv_dtype)
    arguments = program.abstract_weights, program.abstract_kv, program.batch([[1, 2, 3], [4]])
    compiled = jax.jit(program.step, donate_argnums=1).lower(*arguments).compile()
    assert compiled.memory_analysis().alias_size_in_bytes == bytes_per_device(program.abstract_kv)
    assert cache_copies(compiled.as_text(), program) == []


@pytest.mark.optimised
def test_the_kernels_in_the_interpreter_run_a_whole_model(tmp_path, monkeypatch):
    monkeypatch.setattr("pallas_kernels.attention.tiling._MOST_SPLITS", 2)  # The interpreter runs them one by one.
    spec, files = resolve(None, tiny.gpt_oss(layers=2, width=64, experts=4, top_k=2).write(tmp_path))
    binding, device, tokens = bind(spec, files), default_device(), answers("gpt_oss")["tokens"][:21]

    def logits(dtype, backend):
        options = resolve_options(spec, device, dtype=dtype, kv_pages=4, max_sequences=1, step_tokens=32, context=64)
        program = Program(spec, options, Devices(device), binding.formats, backend)
        weights, step = (
            load_weights(program.graph.weights(), binding, options.dtype, Devices(device)),
            jax.jit(program.step),
        )
        prefilled, kv = step(weights, program.new_kv(), program.batch([tokens[:-1]]))
        decoded, _ = step(weights, kv, program.batch([tokens[-1:]], [20]))
        return np.concatenate([prefilled, decoded])

    exact = logits("float32", Backend.XLA)
    assert distance(logits("bfloat16", Backend.INTERPRETER), exact) < 2 * distance(
        logits("bfloat16", Backend.XLA), exact
    )


def test_a_kernel_that_cannot_take_a_node_says_why():
    with pytest.raises(compiler.CapabilityError, match=r"layers\.0\.attention and 23 more: .*page_size.* not 4"):
        compiler.lower("gpt-oss-20b", kernels="pallas", page_size=4)


def test_auto_reports_what_it_leaves_to_xla():
    spec, _ = resolve("gpt-oss-20b", None)
    options = resolve_options(spec, default_device(), dtype="bfloat16", page_size=4)
    with pytest.warns(UserWarning, match="run on XLA.*page_size"):
        program = Program(spec, options, Devices(default_device()), {}, Backend.HOPPER)
    backends = {type(node.op).__name__: node.backend for _, node in program.graph.nodes()}
    assert (backends["Attend"], backends["Experts"]) == (Backend.XLA, Backend.HOPPER)


def test_pallas_needs_a_hopper_gpu():
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(compiler.CapabilityError, match="Hopper"):
        compiler.compile("gpt-oss-20b", weights="random", kernels="pallas")


def test_lower_stays_a_function_beside_its_package():
    assert compiler.lower.__name__ == "lower"
    assert isinstance(compiler.lower("gpt-oss-120b"), compiler.Program)


@pytest.mark.parametrize(
    "option",
    [
        {"dtype": "int8"},
        {"kv_dtype": "fp8"},
        {"context": 10**6},
        {"page_size": 0},
        {"kv_pages": -1},
        {"step_tokens": 1.5},
        {"max_sequences": True},
        {"kernels": "triton"},
        {"mesh": {"data": 2}},
        {"mesh": {"tensor": 0}},
        {"mesh": 4},
        {"kv_page": 4},
        {"prefix_cache": "no"},
    ],
    ids=str,
)
def test_a_bad_option_is_named(option):
    with pytest.raises(compiler.CapabilityError, match=next(iter(option))):
        compiler.lower("gpt-oss-20b", **option)


def test_a_family_is_lowered_with_the_config_of_its_weights(tiny_gpt_oss):
    assert compiler.lower(bundled("families")["gpt_oss"], weights=tiny_gpt_oss).spec.hidden == 128


def test_a_spec_alone_has_no_weights():
    with pytest.raises(compiler.CheckpointError, match=r'needs weights.*"random"'):
        compiler.compile("gpt-oss-20b")


@pytest.mark.parametrize(
    ("tokens", "starts", "message"),
    [
        ([], None, "1 to max_sequences"),
        ([[]], None, "empty"),
        (None, None, "list of rows"),
        ([[1]], 3, "starts"),
        ([[384]], None, "0 to 383"),
        ([[1]], [-1], "starts"),
        ([[1] * 200], None, "raise kv_pages"),
    ],
)
def test_a_bad_batch_is_refused(model, tokens, starts, message):
    with pytest.raises(compiler.RequestError, match=message):
        model.program.batch(tokens, starts)
