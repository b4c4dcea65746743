"""`compiler.lower`, and `step` under the caller's own jit."""

import jax
import jax.numpy as jnp
import numpy as np
import psutil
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
from tests.reference import answers, distance, families, tiny
from tests.reference.agreement import SMALL, TOLERANCE


@pytest.fixture(scope="module")
def model(tiny_gpt_oss):
    return compiler.compile(weights=tiny_gpt_oss, dtype="float32", kernels="xla", kv_pages=37, page_size=4)


@pytest.mark.slow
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


@pytest.mark.slow
def test_one_token_through_packed_experts_with_64_bit_jax(model):
    program, record = model.program, answers("gpt_oss")
    with jax.enable_x64(True):
        logits, _ = jax.jit(program.step)(model.weights, program.new_kv(), program.batch([record["tokens"][:1]]))
    assert distance(logits[0], record["logits"][0]) < 2e-4


@pytest.mark.slow
def test_rows_may_join_a_batch_later(model):
    program, record = model.program, answers("gpt_oss")
    tokens, step = record["tokens"], jax.jit(program.step, donate_argnums=1)
    _, kv = step(model.weights, program.new_kv(), program.batch([tokens[:30], tokens[:20]]))
    logits, _ = step(model.weights, kv, program.batch([tokens[30:32], tokens[20:50], tokens[9:0:-1]], [30, 20, 0]))
    assert distance(logits[:2], record["logits"][[31, 49]]) < 2e-4
    with pytest.raises(compiler.RequestError, match="row 0 of 3 needs 10 pages, but has 9"):
        program.batch([[], [], [1]], [40, 0, 0])


@pytest.mark.parametrize(
    ("batches", "resumed"),
    [
        ([([[1] * 100], None), ([[], [1]], None)], ([[1]], [100])),
        ([([[1] * 100], None), ([[], [1]], [0, 0])], ([[1]], [100])),
        ([([[1], [1]], None), ([[1] * 100], [1])], ([[], [1]], [0, 1])),
    ],
    ids=["empty", "empty from 0", "left out"],
)
def test_a_row_whose_pages_were_taken_while_it_sat_out_cannot_go_on(tiny_gpt_oss, batches, resumed):
    program = compiler.lower(tiny_gpt_oss, kv_pages=37, page_size=4)
    for batch in batches:
        program.batch(*batch)
    with pytest.raises(compiler.RequestError, match=r"row \d cannot go on: row \d overwrote its pages"):
        program.batch(*resumed)
    program.batch([[1], [1]])
    assert program.batch([[1], [1]], [1, 1]).bucket.decode


@pytest.mark.slow
def test_yarn_lengthens_the_context(tmp_path):
    """The config keeps the context from before YaRN, as Qwen's model cards have it."""
    config = families.config_of("qwen3") | {"max_position_embeddings": 20}
    folder, record = families.seeded(config, families.shapes_of("qwen3")).write(tmp_path), families.record_of("qwen3")
    model = compiler.compile(folder, **SMALL, context=16 * 16)
    np.testing.assert_allclose(model.logits(record["tokens"]), record["logits"], rtol=0, atol=TOLERANCE)
    assert compiler.lower(folder).options.context == 20
    with pytest.raises(compiler.CapabilityError, match="context=257 exceeds the spec's 256"):
        compiler.lower(folder, context=257)


def test_array_scalars_are_numbers(model):
    options = compiler.lower("gemma-3-1b", context=jnp.int32(64), kv_pages=np.array(4), prefix_cache=np.False_).options
    assert (options.context, options.kv_pages, options.prefix_cache) == (64, 4, False)
    assert model.program.batch([[1]], jnp.array([3])).rows[2] == 3


def test_logits_and_the_samplers_state_count_as_memory():
    with pytest.raises(compiler.CapabilityError, match=r"[\d.]{6,} GB for logits and sampling"):
        compiler.compile("gemma-3-1b", "random", kv_pages=8, context=16, max_sequences=10**6)


def test_memory_that_other_programs_hold_is_not_free(tiny_gpt_oss, monkeypatch):
    memory = psutil.virtual_memory()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory._replace(available=10**6))
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(compiler.CapabilityError, match="other programs"):
        compiler.compile(tiny_gpt_oss, kv_pages=8)


def test_more_memory_than_there_is_is_refused():
    with pytest.raises(compiler.CapabilityError, match="lower kv_pages"):
        compiler.compile("gemma-3-1b", "random", kv_pages=10**9)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("kv_dtype", ["float32", "bfloat16", "float16", "float8_e4m3fn"])
def test_the_xla_step_aliases_every_kv_array_and_copies_none(tiny_gpt_oss, kv_dtype):
    program = compiler.lower(tiny_gpt_oss, kernels="xla", kv_pages=1009, kv_dtype=kv_dtype)
    arguments = program.abstract_weights, program.abstract_kv, program.batch([[1, 2, 3], [4]])
    compiled = jax.jit(program.step, donate_argnums=1).lower(*arguments).compile()
    assert compiled.memory_analysis().alias_size_in_bytes == bytes_per_device(program.abstract_kv)
    assert cache_copies(compiled.as_text(), program) == []


@pytest.mark.slow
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
    on_kernel = {node.kind: node.on_kernel for _, node in program.graph.nodes()}
    assert (on_kernel["Attend"], on_kernel["Experts"]) == (False, True)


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
        {"kernels": np.arange(3)},
        {"dtype": np.arange(3)},
        {"value_dtype": "int4"},
        {"mesh": np.arange(3)},
        {"mesh": {"data": 2}},
        {"mesh": {"tensor": 0}},
        {"mesh": 4},
        {"kv_page": 4},
        {"fit_sequences": True},
        {"prefix_cache": "no"},
    ],
    ids=str,
)
def test_a_bad_option_is_named(option):
    with pytest.raises(compiler.CapabilityError, match=next(iter(option))):
        compiler.lower("gpt-oss-20b", **option)


@pytest.mark.parametrize(
    ("given", "fits"), [({}, True), ({"max_sequences": None}, True), ({"max_sequences": 3}, False)]
)
def test_only_the_default_number_of_sequences_may_be_fitted(given, fits):
    spec, _ = resolve("gemma-3-1b", None)
    assert resolve_options(spec, default_device(), **given).fit_sequences is fits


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
        ([[1]], np.array(3), "starts"),
        (np.array(3), None, "list of rows"),
        ([[384]], None, "0 to 383"),
        ([[1]], [-1], "starts"),
        ([[1] * 200], None, "raise kv_pages"),
    ],
)
def test_a_bad_batch_is_refused(model, tokens, starts, message):
    with pytest.raises(compiler.RequestError, match=message):
        model.program.batch(tokens, starts)
