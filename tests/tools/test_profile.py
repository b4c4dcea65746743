import gzip
import json
import re

import jax
import jax.numpy as jnp
import pytest

import compiler
from compiler.tools.profile import capture
from compiler.tools.profile.trace import Trace

SPEC = """
version: 1
name: "<script>alert('[red]')</script>"
hidden: 64
vocab: 50
context: 64
ops:
  attention: {op: attention, heads: 2, head_dim: 32, window: 8}
  mlp: {op: mlp, width: 64}
layer_types:
  plain: [residual: [attention], residual: [mlp]]
input: [{op: embedding}]
layers: {pattern: [plain], count: LAYERS}
output: [{op: lm_head}]
"""


@pytest.fixture(scope="module")
def profiles(tmp_path_factory):
    """The folders and profiles of a model with one layer, and of one with two."""
    taken = []
    for layers in (1, 2):
        folder = tmp_path_factory.mktemp("profile")
        (folder / "spec.yaml").write_text(SPEC.replace("LAYERS", str(layers)))
        model = compiler.compile(folder / "spec.yaml", "random", kernels="xla", prefix_cache=False)
        with model.profile(folder / "out") as profile:
            model.generate([[1] * 20], compiler.Sampling(max_tokens=5))
        taken.append((folder / "out", profile))
    return taken


@pytest.mark.slow
def test_time_goes_to_spec_paths_in_each_phase(profiles):
    folder, profile = profiles[1]
    assert json.loads((folder / "report.json").read_text()) == profile.report
    assert {name: phase["steps"] for name, phase in profile.report["phases"].items()} == {"prefill": 1, "decode": 4}
    for phase in profile.report["phases"].values():
        nodes = {row["name"]: row for row in phase["nodes"]}
        assert {"layers.0.attention", "layers.1.attention", "layers.1.mlp", "output.lm_head", "(sampling)"} <= set(
            nodes
        )
        assert sum(row["seconds"] for row in phase["kinds"]) == pytest.approx(phase["seconds_per_step"])
        matmuls = [each for each in phase["timeline"] if each["kernel"].startswith(("dot", "wrapped_dot", "ynn"))]
        assert matmuls and not any(each["path"].startswith("(") for each in matmuls)
    mlp = nodes["layers.1.mlp"]
    assert mlp["flops_per_second"] * mlp["seconds"] == pytest.approx(2 * 3 * 64 * 64)


def test_rows_have_the_specs_names_and_list_their_kernels(profiles):
    decode = profiles[1][1].report["phases"]["decode"]
    kinds = {row["name"]: row for row in decode["kinds"]}
    assert {"attention.qkv", "attention.attend", "attention.out", "mlp.down", "lm_head"} <= set(kinds)
    assert kinds["mlp.down"]["bytes"] == 2 * 64 * 64 * 4
    assert "layers.1.attention.qkv" in [row["name"] for row in decode["equations"]]
    for row in decode["kinds"]:
        assert sum(kernel["seconds"] for kernel in row["kernels"]) == pytest.approx(row["seconds"])
    assert sum(kernel["count"] * bool(kernel["instructions"]) for kernel in kinds["mlp.down"]["kernels"]) >= 2
    to_gain = {name: max(row["seconds"] * (1 - row["share_of_limit"]), 0) for name, row in kinds.items()}
    assert decode["gains"] == sorted(to_gain, key=to_gain.get, reverse=True)[:5]


def test_a_report_records_the_run_and_its_memory(profiles):
    report = profiles[0][1].report
    assert report["work"] == {"requests": 1, "tokens_in": 24, "tokens_out": 5, "most_rows": 1, "sampling": "plain"}
    assert (report["options"]["kernels"], report["options"]["prefix_cache"]) == ("xla", False)
    assert report["versions"]["jax"] == jax.__version__
    parameters = 2 * 50 * 64 + 7 * 64 * 64
    assert report["model"]["parameters"] == parameters
    memory = report["memory"]["kinds"]
    assert (memory["weights"], memory["recurrent state"]) == (4 * parameters, 0)
    assert min(memory["KV cache"], memory["sampler"], memory["scratch"]) > 0


def test_the_first_step_waits_for_the_compiler(profiles):
    prefill = profiles[0][1].report["phases"]["prefill"]
    assert next(iter(prefill["idle"])) == "host compiles"
    assert {"step", "compile"} <= {each["activity"] for each in prefill["host_timeline"]}
    assert sum(gap["seconds"] for gap in prefill["idle_timeline"]) == pytest.approx(prefill["idle_seconds_per_step"])


def test_a_node_keeps_its_colour_between_reports(profiles):
    swatch = re.compile(r'<i style="background: ([^"]+)"></i>mlp\.down<')
    colours = [swatch.findall((folder / "report.html").read_text()) for folder, _ in profiles]
    assert all(colours) and len({*colours[0], *colours[1]}) == 1


def test_a_comparison_gives_percentages_and_says_what_else_differs(profiles, tmp_path):
    report = json.loads((profiles[0][0] / "report.json").read_text())
    for row in report["phases"]["decode"]["nodes"]:
        row["seconds"] *= 1.25
    report["device"] = "another"
    report["work"]["requests"] = 8
    (tmp_path / "report.json").write_text(json.dumps(report))
    text = compiler.compare(profiles[0][0], tmp_path)
    assert re.search(r"layers\.0\.mlp .* \+25\.0%", text)
    assert re.findall("Warning: (.*)", text) == ["the devices differ.", "work.requests was 1, and is 8."]


def test_the_trace_names_spec_paths_and_the_hosts_work(profiles):
    [trace] = profiles[0][0].glob("plugins/profile/*/perfetto_trace.json.gz")
    names = {event.get("name") for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]}
    assert {"schedule", "collect", "step", "layers.0.mlp.down"} <= names


def test_text_from_a_spec_stays_text(profiles):
    folder, profile = profiles[0]
    page = (folder / "report.html").read_text()
    assert page.count("<script") == 1 and "&lt;script&gt;" in page and "://" not in page
    assert "<script>alert('[red]')</script>" in str(profile)


def test_two_profiles_compare_node_by_node(profiles, tmp_path):
    lines = compiler.compare(profiles[0][0], profiles[1][0]).splitlines()
    added = [line.split()[1:] for line in lines if line.split()[:1] == ["layers.1.mlp"]]
    assert added == [["0.0", after, f"+{after}", "new"] for _, after, *_ in added] != []
    assert [line for line in lines if "model.layers" in line] == ["Warning: model.layers was 1, and is 2."]
    assert "Warning" not in compiler.compare(profiles[0][0], profiles[0][0])
    with pytest.raises(compiler.RequestError, match="not a profile's report"):
        compiler.compare(profiles[0][0], tmp_path)


def test_a_trace_without_device_work_is_reported(profiles, tmp_path, monkeypatch):
    model = compiler.compile(profiles[0][0].parent / "spec.yaml", "random", kernels="xla", kv_pages=4)
    monkeypatch.setattr(capture, "read_trace", lambda *_: Trace([], []))
    with pytest.warns(UserWarning, match="none of the device's work"), model.profile(tmp_path):
        model.logits([1])


@pytest.fixture(scope="module")
def model(profiles):
    spec = profiles[0][0].parent / "spec.yaml"
    return compiler.compile(spec, "random", kernels="xla", prefix_cache=False, step_tokens=16, max_sequences=1)


def reply(model):
    model.generate([[1] * 4], compiler.Sampling(max_tokens=3))


def steps_of(profile):
    return {name: phase["steps"] for name, phase in profile.report["phases"].items()}


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "steps"), [(1, 1), (50, 4)])
def test_each_launch_of_one_program_is_a_step_and_scoring_is_prefill(model, tmp_path, tokens, steps):
    with model.profile(tmp_path) as profile:
        model.logits([1] * tokens)
    assert steps_of(profile) == {"prefill": steps}
    [head] = [row for row in profile.report["phases"]["prefill"]["kinds"] if row["name"] == "lm_head"]
    assert head["flops_per_second"] * head["seconds"] * steps == pytest.approx(2 * tokens * 64 * 50)


@pytest.mark.slow
def test_a_users_own_work_is_no_part_of_a_step(model, tmp_path):
    @jax.jit
    def users_own(x):
        return x @ x @ x @ x

    square = jnp.ones((1536, 1536))
    users_own(square).block_until_ready()
    reply(model)
    with model.profile(tmp_path) as profile:
        for _ in range(2):
            with jax.profiler.StepTraceAnnotation("step"):
                users_own(square).block_until_ready()
            reply(model)
    assert steps_of(profile) == {"prefill": 2, "decode": 4}
    [(name, seconds)] = profile.report["other_programs"].items()
    prefill = profile.report["phases"]["prefill"]
    assert name == "users_own" and prefill["seconds_per_step"] < seconds / 4
    assert next(iter(prefill["idle"])) == "other programs run"
    assert "users_own" in str(profile) and "users_own" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_warming_up_is_no_part_of_a_step(model, tmp_path):
    def kernels_of_decode(work):
        with model.profile(tmp_path) as profile:
            work()
        assert steps_of(profile) == {"prefill": 1, "decode": 2}
        rows = profile.report["phases"]["decode"]["kinds"]
        return sum(kernel["count"] for row in rows for kernel in row["kernels"])

    def warm_up():
        model._loop.between_steps(model._engine.runner.warm_up)  # As `Model.warm_up` does on a GPU.

    alone = kernels_of_decode(lambda: reply(model))
    assert kernels_of_decode(lambda: (warm_up(), reply(model), warm_up())) == alone


@pytest.mark.slow
def test_a_second_model_gives_a_warning(model, profiles, tmp_path):
    other = compiler.compile(profiles[1][0].parent / "spec.yaml", "random", kernels="xla")
    with pytest.warns(UserWarning, match="another model ran"), model.profile(tmp_path):
        reply(other)
        reply(model)


@pytest.mark.slow
def test_a_profile_can_be_taken_again_but_not_inside_another(model, tmp_path):
    profile = model.profile(tmp_path)
    for _ in range(2):
        with profile:
            with pytest.raises(compiler.RequestError, match="cannot start a profile"), model.profile(tmp_path):
                pass
            reply(model)
        assert (profile.report["work"]["requests"], steps_of(profile)) == (1, {"prefill": 1, "decode": 2})


@pytest.mark.slow
def test_a_renamed_op_has_its_new_name_although_the_compile_cache_has_the_old(profiles, tmp_path):
    if not jax.config.jax_compilation_cache_dir:
        pytest.skip("needs JAX's compile cache")
    (spec := tmp_path / "spec.yaml").write_text(
        SPEC.replace("LAYERS", "1").replace("mlp:", "ffn:").replace("[mlp]", "[ffn]")
    )
    renamed = compiler.compile(spec, "random", kernels="xla", prefix_cache=False)
    with renamed.profile(tmp_path) as profile:
        renamed.generate([[1] * 20], compiler.Sampling(max_tokens=2))
    for phase in profile.report["phases"].values():
        assert "ffn.down" in [row["name"] for row in phase["kinds"]]


@pytest.mark.slow
def test_a_change_of_xla_flags_gives_a_warning(model, tmp_path, monkeypatch):
    for name, flags in ("graphs", ""), ("plain", "--xla_gpu_enable_command_buffer="):
        monkeypatch.setenv("XLA_FLAGS", flags)
        with model.profile(tmp_path / name):
            reply(model)
    assert "Warning: options.XLA_FLAGS was None" in compiler.compare(tmp_path / "graphs", tmp_path / "plain")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ('{"spec": "a", "dev', "not JSON: .*line 1"),
        ('{"spec": "a", "device": "b"}', "phases is missing"),
        ('{"spec": "a", "device": "b", "phases": {"p": {"nodes": [{"name": "n", "seconds": NaN}]}}}', "seconds is nan"),
    ],
)
def test_what_is_wrong_with_a_report_is_named(tmp_path, text, cause):
    if text:
        (tmp_path / "report.json").write_text(text)
    with pytest.raises(compiler.RequestError, match=cause):
        compiler.compare(tmp_path, tmp_path)


def test_a_bad_folder_is_named(model, tmp_path):
    (tmp_path / "file").touch()
    for folder, message in (None, "a path, not None"), (tmp_path / "file", "a file is in the way"):
        with pytest.raises(compiler.RequestError, match=message), model.profile(folder):
            pass


@pytest.mark.gpu
def test_gpt_oss_20b_is_attributed_and_its_memory_predicted(tmp_path):
    device, options = jax.devices()[0], {"kv_pages": 4000, "prefix_cache": False}
    before = device.memory_stats()["bytes_in_use"]
    model = compiler.compile("gpt-oss-20b", "random", **options)
    work = [list(range(1024))], compiler.Sampling(max_tokens=33)
    model.generate(*work)
    predicted = compiler.explain("gpt-oss-20b", **options).as_dict()["device_bytes"]
    assert device.memory_stats()["bytes_in_use"] - before == pytest.approx(predicted, rel=0.05)
    with model.profile(tmp_path) as profile:
        model.generate(*work)
    assert min(profile.report["phases"][name]["attributed"] for name in ("prefill", "decode")) >= 0.95
