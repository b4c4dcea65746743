"""The real gpt-oss-20b step, compiled for an H100 that need not be there."""

import re

import jax
import pytest

import compiler
from compiler.devices import bytes_per_device
from tests.h100 import compile_for_h100, needs_cuda_compiler
from tests.hlo import cache_copies, kernel_calls

pytestmark = [needs_cuda_compiler, pytest.mark.optimised]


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
    assert [calls[name] for name in (attention, "rotate_and_store", "mxfp4_matmul_silu", "mxfp4_matmul")] == [24] * 4
    assert len(re.findall("(?:may|must)-alias", text.partition("\n")[0])) == len(jax.tree.leaves(program.abstract_kv))
    assert memory.alias_size_in_bytes == bytes_per_device(program.abstract_kv)
    assert cache_copies(text, program) == []
    assert "%dynamic_slice_fusion" not in text, "a kernel would get a view that may be misaligned"
    assert bytes_per_device(program.abstract_weights) + memory.temp_size_in_bytes < 14.2e9
