import gzip
import json

import jax
import pytest

import compiler
from compiler.tools.profile import attribute
from compiler.tools.profile.schedule import read_schedule
from tests.h100 import compile_for_h100, needs_cuda_compiler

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
        matmuls = [each for each in phase["timeline"] if each["kernel"].startswith(("dot", "ynn"))]
        assert matmuls and not any(each["path"].startswith("(") for each in matmuls)
    mlp = nodes["layers.1.mlp"]
    assert mlp["flops_per_second"] * mlp["seconds"] == pytest.approx(2 * 3 * 64 * 64)


def test_the_trace_names_spec_paths_and_the_hosts_work(profiles):
    [trace] = profiles[0][0].glob("plugins/profile/*/perfetto_trace.json.gz")
    names = {event.get("name") for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]}
    assert {"schedule", "collect", "step", "layers.0.mlp"} <= names


def test_text_from_a_spec_stays_text(profiles):
    folder, profile = profiles[0]
    page = (folder / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and "http" not in page
    assert "<script>alert('[red]')</script>" in str(profile)


def test_two_profiles_compare_node_by_node(profiles, tmp_path):
    lines = compiler.compare(profiles[0][0], profiles[1][0]).splitlines()
    added = [line.split()[1:] for line in lines if line.split()[:1] == ["layers.1.mlp"]]
    assert [(before, change) for before, _, change in added] == [("0.0", f"+{after}") for _, after, _ in added] != []
    with pytest.raises(compiler.RequestError, match="not a profile's report"):
        compiler.compare(profiles[0][0], tmp_path)


def test_a_trace_without_device_work_is_reported(profiles, tmp_path, monkeypatch):
    model = compiler.compile(profiles[0][0].parent / "spec.yaml", "random", kernels="xla", kv_pages=4)
    monkeypatch.setattr(attribute, "read_events", lambda *_: [])
    with pytest.warns(UserWarning, match="none of the device's work"), model.profile(tmp_path):
        model.logits([1])


@pytest.mark.slow
@needs_cuda_compiler
def test_kernels_without_scopes_are_attributed_by_their_order(tiny_gpt_oss):
    """As in a CUDA graph: fusions share names, one launch is lost, and there are copies and strangers in between."""
    program = compiler.lower(tiny_gpt_oss, kernels="pallas", kv_pages=8, max_sequences=1)
    arguments = program.abstract_weights, program.abstract_kv, program.batch([[1]])
    schedule = read_schedule(compile_for_h100(program.step, *arguments, donate=1).as_text())
    attention = [each.scope.split("/")[1] for each in schedule.launches if each.family == "decode_attention"]
    assert attention == [f"layers.{index}" for index in range(4)]

    truth = []
    for launch in range(3):
        truth.append(("MemcpyH2D", None))
        for each in schedule.launches[launch == 1 :]:
            kernel = f"{each.family}_mosaic_gpu_kernel" if "mpmd" in each.name else f"{each.family}_7"
            truth.append((kernel, (launch, each.scope)))
        truth.append(("someone_elses_kernel", None))
    events = [attribute.Event(index, 1, kernel) for index, (kernel, _) in enumerate(truth)]
    found = attribute.by_order(events, ["step"] * 3, {"step": schedule})
    pairs = zip(truth, found, strict=True)
    mosaic = [(expected, each[1:]) for (kernel, expected), each in pairs if "mosaic" in kernel]
    assert len(mosaic) > 90
    assert all(expected == actual for expected, actual in mosaic)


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
