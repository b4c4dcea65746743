"""The compiled model against transformers' recorded answers."""

import numpy as np
import pytest

import compiler
from compiler.weights.sources import literal
from tests.reference import PUBLISHED, answers, distance, tiny

GREEDY = compiler.Sampling(max_tokens=24, temperature=0, ignore_eos=True)


def assert_agrees(model, record, tolerance):
    logits = model.logits(record["tokens"])
    assert logits.dtype == np.float32
    kept = logits[:, record["vocab_ids"]]
    assert max(map(distance, kept, record["logits"])) < tolerance
    np.testing.assert_allclose(np.logaddexp.reduce(logits.astype(float), 1), record["logsumexp"], rtol=tolerance)
    [done] = model.generate([record.get("prompt", record["tokens"])], GREEDY)
    assert done.tokens == record["greedy"]
    assert done.text == record.get("text", "")


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_models(name):
    model = compiler.compile(weights=PUBLISHED[name], dtype="float32", kernels="xla", kv_pages=32, step_tokens=64)
    assert_agrees(model, answers(name), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"step_tokens": 7, "page_size": 4}], ids=["one chunk", "many chunks"])
def test_tiny_gpt_oss(tiny_gpt_oss, options):
    model = compiler.compile(weights=tiny_gpt_oss, dtype="float32", kernels="xla", kv_pages=64, **options)
    assert_agrees(model, answers("gpt_oss"), 2e-4)


@pytest.mark.slow
def test_dense_experts_give_the_same_answers(tmp_path):
    model = compiler.compile(
        weights=tiny.gpt_oss(dense=True).write(tmp_path), dtype="float32", kernels="xla", kv_pages=8
    )
    assert_agrees(model, answers("gpt_oss"), 2e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "name"),
    [("window: 12", "window: 5", "gpt_oss_window_5"), ("clamp: 7", "clamp: 3", "gpt_oss_clamp_3")],
)
def test_editing_the_spec_changes_the_result_as_in_transformers(tiny_gpt_oss, tmp_path, old, new, name):
    text = literal(tiny_gpt_oss, None)
    assert text.count(old) == 1
    (spec := tmp_path / "edited.yaml").write_text(text.replace(old, new))
    assert distance(answers(name)["logits"], answers("gpt_oss")["logits"]) > 0.05
    assert_agrees(compiler.compile(spec, tiny_gpt_oss, dtype="float32", kernels="xla", kv_pages=8), answers(name), 2e-4)


@pytest.mark.hub
@pytest.mark.parametrize("kernels", ["xla", pytest.param("pallas", marks=pytest.mark.gpu)])
def test_pythia_in_bfloat16(kernels):
    record = answers("pythia")
    model = compiler.compile(weights=PUBLISHED["pythia"], dtype="bfloat16", kernels=kernels, kv_pages=32)
    logits = model.logits(record["tokens"] + record["greedy"])[:, record["vocab_ids"]]
    exact = record["logits_float32"]
    assert distance(logits, exact) < 2 * distance(record["logits_bfloat16"], exact)
