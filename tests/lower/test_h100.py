"""The real gpt-oss-20b step, compiled for an H100 that need not be there."""

import re
from collections import Counter

import jax
import pytest

import compiler
from compiler.devices import bytes_per_device
from compiler.engine.capacity import sampler_bytes
from compiler.engine.programs import GPU_COMPILER_OPTIONS, Programs
from compiler.engine.sampling.programs import SamplerKey, SamplerShapes
from compiler.engine.sampling.stages import STAGES
from compiler.state.rows import Bucket
from compiler.tools.profile.places import Places
from compiler.tools.profile.schedule import read_schedule
from compiler.tools.targets import target_named
from pallas_kernels.hopper import lower_once
from tests.h100 import compile_for_h100, needs_cuda_compiler
from tests.hlo import cache_copies, kernel_calls, kernel_hashes

pytestmark = [needs_cuda_compiler, pytest.mark.optimised]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "attention"),
    [([[1]], "decode_attention"), ([[1], [2] * 1023], "prefill_attention")],
    ids=["decode", "prefill"],
)
def test_the_step_holds_the_kernels_and_updates_the_cache_in_place(rows, attention):
    program = compiler.lower("gpt-oss-20b", kernels="pallas", kv_pages=4001, max_sequences=8)
    arguments = program.abstract_weights, program.abstract_kv, program.batch(rows)
    compiled = compile_for_h100(program.step, *arguments, donate=1)
    text, memory = compiled.as_text(), compiled.memory_analysis()

    calls = kernel_calls(text)
    assert [calls[name] for name in ("rotate_and_store", "mxfp4_matmul_silu", "mxfp4_matmul")] == [24] * 3
    # The last layer attends for one token a row, in prefill too.
    expected = Counter({attention: 23}) + Counter(decode_attention=1)
    assert {name: count for name, count in calls.items() if name.endswith("_attention")} == expected
    assert len(re.findall("(?:may|must)-alias", text.partition("\n")[0])) == len(jax.tree.leaves(program.abstract_kv))
    assert memory.alias_size_in_bytes == bytes_per_device(program.abstract_kv)
    assert cache_copies(text, program) == []
    assert "%dynamic_slice_fusion" not in text, "a kernel would get a view that may be misaligned"
    assert bytes_per_device(program.abstract_weights) + memory.temp_size_in_bytes < 14.2e9


@pytest.mark.slow
def test_kernels_that_are_lowered_once_keep_their_order_and_their_nodes():
    program = compiler.lower("gpt-oss-20b", kernels="pallas", kv_pages=4001, max_sequences=8)
    arguments = program.abstract_weights, program.abstract_kv, program.batch([[1]]), program._prefilter.arrays
    places = Places([program.graph])

    def kernels():
        text = compile_for_h100(lambda *operands: program._run(*operands)[:2], *arguments, donate=1).as_text()
        assert cache_copies(text, program) == []
        launches = read_schedule(text).launches
        return [(each.kernel, places.of_scope(each.scope).path) for each in launches if "mpmd_map" in each.name]

    plain = kernels()
    with lower_once(True):
        assert kernels() == plain
    assert plain[-2:] == [
        ("int8_matmul_1x201088x2880", "output.lm_head"),
        ("dense_matmul_3142x64x2880", "output.lm_head"),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("rows", [[[1]], [[1], [2] * 255]], ids=["decode", "prefill"])
def test_64_bit_jax_gets_the_same_kernels(rows):
    found = []
    for x64 in False, True:
        with jax.enable_x64(x64), lower_once(True):
            program = compiler.lower("gpt-oss-20b", kernels="pallas", kv_pages=4001, max_sequences=8)
            arguments = program.abstract_weights, program.abstract_kv, program.batch(rows)
            text = compile_for_h100(program.step, *arguments, donate=1).as_text()
        found.append(kernel_hashes(text))
    assert found[0] == found[1] != []


@pytest.mark.slow
def test_the_longest_prefill_of_gpt_oss_120b_compiles_with_default_options():
    program = compiler.explain("gpt-oss-120b", "h100")._program
    arguments = program.abstract_weights, program.abstract_kv, program.batch([[1] * 4096])
    compiled = compile_for_h100(program.step, *arguments, donate=1, **GPU_COMPILER_OPTIONS)
    text, memory = compiled.as_text(), compiled.memory_analysis()

    assert re.findall(r"%\S*remat\S* =", text) == []
    assert "[4096,128,128]" not in text, "a kernel over all pairs of experts takes JAX 0.11 minutes to compile"
    needed = memory.argument_size_in_bytes + memory.temp_size_in_bytes + sampler_bytes(program)
    assert needed < target_named("h100").memory_stats()["bytes_limit"]


@pytest.mark.slow
@pytest.mark.parametrize("stage", [*STAGES, "sample", "argmax"])
def test_sampling_stores_no_copy_of_the_logits_but_top_ps_probabilities(stage):
    shapes = SamplerShapes(compiler.lower("gpt-oss-20b", kernels="pallas", max_sequences=256))
    function, arguments, donated = shapes.signature(SamplerKey(stage, 256))
    compiled = compile_for_h100(function, *arguments, donate=donated, **GPU_COMPILER_OPTIONS)
    copies = 1 if stage == "top_p" else 0
    assert compiled.memory_analysis().temp_size_in_bytes < (copies + 0.1) * bytes_per_device(shapes.input(256))


@pytest.mark.parametrize(
    ("options", "tokens", "concurrent"),
    [({}, 64, True), ({}, 256, False), ({"kernels": "xla"}, 64, False), ({"mesh": {"tensor": 2}}, 64, False)],
)
def test_only_small_steps_on_the_kernels_run_their_branches_side_by_side(options, tokens, concurrent):
    programs = Programs(compiler.lower("gpt-oss-20b", **{"kernels": "pallas"} | options))
    assert programs._suits_concurrency(Bucket(8, tokens, decode=False)) == concurrent
