"""Prefill steps that are launched in segments. That is for the kernels, and these tests let XLA have it too."""

import random
import threading
import warnings

import jax
import pytest

import compiler
from compiler.engine import tracing_pool
from compiler.engine.keys import SegmentStep
from compiler.engine.programs import GPU_COMPILER_OPTIONS
from compiler.engine.signatures import Signatures
from compiler.lower import segments
from compiler.state.rows import Bucket
from pallas_kernels.hopper import Backend, lower_once
from tests.h100 import compile_for_h100, needs_cuda_compiler
from tests.hlo import cache_copies, kernel_hashes
from tests.runtime.checks import assert_exact, assert_idle, greedy, random_tokens
from tests.runtime.test_kinds_of_state import SPEC, logprob_error
from tests.runtime.traffic import send_traffic

XLA = {"dtype": "float32", "kernels": "xla"}
SMALL = {"kv_pages": 8, "max_sequences": 1, "step_tokens": 8, **XLA}


@pytest.fixture
def segmented(monkeypatch):
    """The specs here are laid out around these cuts, whatever the default is tuned to."""
    monkeypatch.setattr(segments, "SEGMENTED_BACKENDS", set(Backend))
    monkeypatch.setattr(segments, "_CUTS", (0.2, 0.47))


def write_spec(folder, layers):
    (folder / "spec.yaml").write_text(f"{SPEC}layers: {layers}")
    return folder / "spec.yaml"


def first_blocks(program):
    return [program.graph.blocks[segment.blocks][0][0] for segment in program._segments]


@pytest.mark.parametrize(
    ("options", "starts"),
    [({}, ["input", "layers.6", "layers.14"]), ({"kernels": "xla"}, []), ({"mesh": {"tensor": 2}}, [])],
)
def test_only_the_kernels_on_one_device_get_segments(options, starts):
    assert first_blocks(compiler.lower("gpt-oss-20b", **{"kernels": "pallas"} | options)) == starts


@pytest.mark.usefixtures("segmented")
@pytest.mark.parametrize(
    ("layers", "starts"),
    [
        ("[sliding, sliding]", []),
        ("[keep_all, sliding, sliding, read_all]", []),
        ("[sliding, keep_all, sliding, read_all]", ["input", "layers.1"]),
        ("[sliding, sliding, keep_all, sliding, sliding, sliding, sliding, read_all]", ["input", "layers.1"]),
    ],
)
def test_no_shared_value_crosses_a_cut(tmp_path, layers, starts):
    assert first_blocks(compiler.lower(write_spec(tmp_path, layers), **XLA)) == starts


@pytest.mark.usefixtures("segmented")
def test_no_cut_follows_the_last_state(tmp_path):
    """From there on, the stream has only the sampled tokens."""
    spec = write_spec(tmp_path, "[sliding, sliding, mlp, mlp, mlp, mlp, mlp, mlp]")
    spec.write_text(spec.read_text().replace("layer_types:", "layer_types:\n  mlp: [residual: [{op: mlp, width: 8}]]"))
    assert first_blocks(compiler.lower(spec, **XLA)) == ["input", "layers.1"]


@pytest.mark.usefixtures("segmented")
def test_segments_agree_with_the_reference_and_count_every_expert(windowed, unpaged, monkeypatch):
    model = compiler.compile(*windowed, **SMALL)
    monkeypatch.undo()
    whole = compiler.compile(*windowed, **SMALL)
    log = model._engine.runner.programs.log = []
    prompt = random_tokens(0, 13)
    assert_exact(unpaged, prompt, model.generate([prompt], greedy(3))[0])
    assert [key.segment for key in log if isinstance(key, SegmentStep)] == [0, 1, 0, 1]
    whole.generate([prompt], greedy(3))
    assert model.stats()["experts_per_layer"] == whole.stats()["experts_per_layer"] > 2


@pytest.mark.usefixtures("segmented")
def test_a_segment_is_traced_while_the_one_before_it_compiles(windowed, unpaged, monkeypatch):
    model = compiler.compile(*windowed, **SMALL)
    programs = model._engine.runner.programs
    begin = programs._begin
    second_is_traced = threading.Event()

    def begin_in_turn(key, entry):
        finish = begin(key, entry)
        if not isinstance(key, SegmentStep):
            return finish
        if key.segment == 1:
            second_is_traced.set()

        def finish_after_that():
            assert second_is_traced.wait(120)
            finish()

        return finish_after_that

    monkeypatch.setattr(programs, "_begin", begin_in_turn)
    assert_exact(unpaged, [1, 2, 3], model.generate([[1, 2, 3]], greedy(1))[0])
    assert second_is_traced.is_set()


@pytest.mark.slow
@pytest.mark.usefixtures("segmented")
@pytest.mark.filterwarnings("ignore:a reply ended")
def test_random_traffic_through_every_kind_of_state(tmp_path):
    spec = write_spec(tmp_path, "[delta, sliding, latent, mamba, keep_all, sliding, delta, read_all]")
    scorer = compiler.compile(spec, "random", prefix_cache=False, max_sequences=1, step_tokens=128, **XLA)
    model = compiler.compile(spec, "random", page_size=4, kv_pages=30, max_sequences=5, step_tokens=22, **XLA)
    assert first_blocks(model.program) == ["input", "layers.1", "layers.3"]
    for prompt, _, done in send_traffic(model, random.Random(0), 120):
        assert logprob_error(scorer, prompt, done) < 2e-4
    assert model.stats()["preemptions"] and model.stats()["state_restores"]
    assert_idle(model)


@pytest.mark.slow
@pytest.mark.usefixtures("segmented")
def test_a_failure_between_segments_leaves_the_model_usable(windowed, unpaged, monkeypatch):
    model = compiler.compile(*windowed, **SMALL)
    programs = model._engine.runner.programs
    launch = programs.launch

    def fail_in_the_second(key, *arguments):
        if isinstance(key, SegmentStep) and key.segment == 1:
            raise MemoryError("no room")
        return launch(key, *arguments)

    monkeypatch.setattr(programs, "launch", fail_in_the_second)
    with pytest.raises(MemoryError, match="no room"):
        model.generate([[1, 2, 3]], greedy(2))
    monkeypatch.setattr(programs, "launch", launch)
    assert_exact(unpaged, [1, 2, 3], model.generate([[1, 2, 3]], greedy(2))[0])


@pytest.mark.slow
@pytest.mark.usefixtures("segmented")
def test_other_processes_trace_segments_whose_weights_keep_their_names(windowed, unpaged, monkeypatch):
    monkeypatch.setitem(tracing_pool.POOLED_BACKENDS, Backend.XLA, jax.export.default_export_platform())
    monkeypatch.setattr(tracing_pool, "_spare_cores", lambda: 2)
    model = compiler.compile(*windowed, **SMALL)
    monkeypatch.delattr(compiler.Program, "_run")
    with warnings.catch_warnings(action="error"):
        model.warm_up()
    assert_exact(unpaged, [1, 2, 3], model.generate([[1, 2, 3]], greedy(3))[0])
    text = model._engine.runner.programs[SegmentStep(Bucket(1, 8, decode=False), 1)].as_text()
    assert "weights[\\'layers.1." in text
    assert "weights[\\'layers.0." not in text


@pytest.mark.slow
@pytest.mark.usefixtures("segmented")
def test_a_profile_has_the_layers_of_every_segment_in_one_step(windowed, tmp_path):
    model = compiler.compile(*windowed, **SMALL)
    with model.profile(tmp_path) as profile:
        model.generate([[1, 2, 3]], greedy(1))
    prefill = profile.report["phases"]["prefill"]
    assert prefill["steps"] == 1
    assert {f"layers.{layer}.attention" for layer in range(3)} <= {row["name"] for row in prefill["nodes"]}
    assert not profile.report["other_programs"]
    programs = model._engine.runner.programs
    keys = [SegmentStep(Bucket(1, 8, decode=False), segment) for segment in range(2)]
    temporaries = max(programs[key].memory_analysis().temp_size_in_bytes for key in keys)
    stream = 8 * 4 * (64 + 2 * 64 + 2)  # For 8 tokens in float32: the residual, two experts' outputs and their weights.
    assert profile.report["memory"]["kinds"]["scratch"] == temporaries + stream


@needs_cuda_compiler
@pytest.mark.slow
@pytest.mark.optimised
def test_the_segments_of_gpt_oss_have_the_kernels_of_the_whole_step_and_copy_no_cache():
    program = compiler.lower("gpt-oss-20b", kernels="pallas", kv_pages=4001, max_sequences=8)
    bucket = Bucket(8, 64, decode=False)

    def compiled(key):
        with lower_once(True):
            function, arguments, donated = Signatures(program)[key]
            return compile_for_h100(function, *arguments, donate=donated, **GPU_COMPILER_OPTIONS).as_text()

    parts = "\n".join(compiled(SegmentStep(bucket, segment)) for segment in range(3))
    assert kernel_hashes(parts) == kernel_hashes(compiled(bucket)) != []
    assert cache_copies(parts, program) == []
