"""`model.save`. `test_families.py` saves every family, and compares its tensors with those that transformers wrote."""

import json
import shutil

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

import compiler
from compiler.spec import literal_spec
from compiler.weights.saving import save as saving
from tests.reference import families, quantised, tiny
from tests.reference.agreement import SMALL
from tests.weights.saved import assert_same_model, quietly, save, save_tokenizer, tensors_of

NAME = "llama"


@pytest.fixture
def source(tmp_path):
    folder = save(tmp_path / "source", NAME, dtype="bfloat16")
    save_tokenizer(folder / "tokenizer.json", ["a", "b"])
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (folder / "generation_config.json").write_text('{"eos_token_id": 1}')
    return folder


@pytest.fixture
def model(source):
    return compiler.compile(source, **SMALL)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def trained(model):
    """With parameters that all differ from each other, as after training."""
    dice = np.random.default_rng(0)
    model.update_weights({path: dice.normal(0, 0.1, array.shape) for path, array in model.parameters().items()})
    return model


def reloaded(model, folder):
    model.save(folder)
    return quietly(lambda: compiler.compile(folder, **SMALL))


def test_the_folder_is_whole_although_the_source_is_gone(model, source, tmp_path):
    before = contents(source)
    shutil.rmtree(source)
    again = reloaded(trained(model), tmp_path / "new" / "saved")
    np.testing.assert_array_equal(again.logits([1, 2, 3]), model.logits([1, 2, 3]))
    after = contents(tmp_path / "new" / "saved")
    assert after.keys() == before.keys() | {"specjit.yaml"}
    assert json.loads(after["config.json"]) == json.loads(before["config.json"]) | {"dtype": "float32"}
    for name in "tokenizer.json", "chat_template.jinja", "generation_config.json":
        assert after[name] == before[name]
    assert len({path.stat().st_mode for path in (tmp_path / "new" / "saved").iterdir()}) == 1


def spec_with(source, **changes):
    return yaml.safe_load(literal_spec(source)) | changes


SCHEMES = {
    "none": None,
    "a repeated layer": {"extends": "llama", "layers": [1, 1]},
    "a constant": {"extends": "llama", "tensors": {"layers.1.mlp_norm": {"value": 1}}, "ignore": ["*.1.post_att*"]},
    "a shared tensor": {
        "extends": "llama",
        "tensors": {"layers.{layer}.mlp_norm": "model.norm"},
        "ignore": ["*.post_attention*"],
    },
}


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
def test_what_a_scheme_cannot_hold_gets_a_tensor_of_its_own(source, tmp_path, scheme):
    model = trained(compiler.compile(spec_with(source, checkpoint=scheme), source if scheme else "random", **SMALL))
    assert_same_model(reloaded(model, tmp_path / "saved"), model)


def test_a_users_scheme_with_slices_is_run_backwards_and_travels_with_the_folder(source, tmp_path):
    tensors = tensors_of(NAME)
    table, head = tensors.pop("model.embed_tokens.weight"), tensors.pop("lm_head.weight")
    tensors["both.weight"] = np.concatenate([table.T, head.T], axis=1).copy()
    rules = {
        "input.embedding": {"from": "both", "transpose": True, "slice": {"stop": len(table), "axis": 1}},
        "output.lm_head": {"from": "both", "transpose": True, "slice": {"start": len(table), "axis": 1}},
    }
    (scheme := tmp_path / "scheme.yaml").write_text(yaml.safe_dump({"extends": "llama", "tensors": rules}))
    model = compiler.compile(spec_with(source, checkpoint=scheme), tensors, **SMALL)
    scheme.unlink()
    assert_same_model(reloaded(model, tmp_path / "saved"), model)
    np.testing.assert_equal(load_file(tmp_path / "saved" / "model.safetensors"), tensors)


def test_an_edited_spec_wins_over_the_config_and_an_edited_config_is_noticed(source, tmp_path):
    saved = tmp_path / "saved"
    assert reloaded(compiler.compile(spec_with(source, context=77), source, **SMALL), saved).program.spec.context == 77
    (saved / "config.json").write_text(json.dumps(families.config_of(NAME) | {"rms_norm_eps": 0.5}))
    with pytest.warns(UserWarning, match=r"config\.json has changed since it was saved"):
        compiler.lower(saved)


def test_a_head_that_the_checkpoint_untied_is_kept(tmp_path):
    with pytest.warns(UserWarning, match="differs"):
        model = compiler.compile(save(tmp_path / "source", NAME, tie_word_embeddings=True), **SMALL)
    model.save(tmp_path / "saved")
    np.testing.assert_equal(load_file(tmp_path / "saved" / "model.safetensors"), tensors_of(NAME))


def test_a_second_save_replaces_the_first_and_nothing_else(model, tmp_path, monkeypatch):
    saved = tmp_path / "saved"
    with monkeypatch.context() as patch:
        patch.setattr(saving, "SHARD_BYTES", 50_000)
        assert_same_model(reloaded(model, saved), model)
    weight_map = json.loads((saved / "model.safetensors.index.json").read_text())["weight_map"]
    assert weight_map == {name: path.name for path in saved.glob("model-*") for name in load_file(path)}
    assert len(set(weight_map.values())) > 2
    (saved / "optimiser.npz").write_text("mine")
    assert_same_model(reloaded(trained(model), saved), model)
    assert [path.name for path in saved.glob("model*")] == ["model.safetensors"]
    assert (saved / "optimiser.npz").read_text() == "mine"


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")], ids=type)
def test_an_interrupted_save_changes_nothing(model, tmp_path, monkeypatch, error):
    model.save(tmp_path / "earlier")
    before = contents(tmp_path / "earlier")
    save_file = saving.save_file

    def fail_after_writing(*arguments, **options):
        save_file(*arguments, **options)
        with pytest.raises(compiler.Error):  # What a kill would leave.
            compiler.compile(tmp_path / "new", **SMALL)
        raise error

    monkeypatch.setattr(saving, "save_file", fail_after_writing)
    for name in "new", "earlier":
        with pytest.raises((KeyboardInterrupt, compiler.CheckpointError), match=getattr(error, "strerror", None)):
            trained(model).save(tmp_path / name)
    assert not (tmp_path / "new").exists()
    assert contents(tmp_path / "earlier") == before


def test_another_model_or_a_file_is_not_overwritten(model, source):
    before = contents(source)
    with pytest.raises(compiler.CheckpointError, match="that specjit did not save"):
        model.save(source)
    with pytest.raises(compiler.CheckpointError, match=r"cannot save to .*config\.json"):
        model.save(source / "config.json")
    with pytest.raises(compiler.CheckpointError, match="empty"):
        model.save("")
    assert contents(source) == before


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gptq_desc_act-qwen3_moe", "modelopt_nvfp4-llama", "mxfp4"])
def test_quantised_matrices_are_saved_wide(case, tmp_path):
    folder = tmp_path / "source"
    folder.mkdir()
    source = (
        tiny.gpt_oss(layers=2, width=64).write(folder) if case == "mxfp4" else quantised.write_checkpoint(case, folder)
    )
    model = compiler.compile(source, **SMALL)
    with pytest.warns(UserWarning, match="saved as float32"):
        again = reloaded(model, tmp_path / "saved")
    assert "quantization_config" not in (tmp_path / "saved" / "config.json").read_text()
    np.testing.assert_allclose(again.logits([1, 2, 3]), model.logits([1, 2, 3]), rtol=0, atol=2e-5)


@pytest.mark.slow
def test_random_weights_follow_the_checkpoint_that_gave_the_spec(tmp_path):
    source = save(tmp_path / "source", "mamba2")
    quietly(compiler.compile(source, "random", **SMALL).save, tmp_path / "saved")
    shapes = {name: list(tensor.shape) for name, tensor in load_file(tmp_path / "saved" / "model.safetensors").items()}
    assert shapes == families.shapes_of("mamba2")
