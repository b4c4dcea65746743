"""What transformers finds in a saved folder: the names and shapes that it writes itself, even with none to follow."""

import re

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

import compiler
from compiler.spec import literal_spec, load_spec
from compiler.spec.parameters import parameter_shapes
from compiler.weights.saving.provenance import Provenance
from compiler.weights.saving.save import save
from compiler.weights.sources import resolve
from compiler.weights.tying import untied
from tests.reference import families, tiny
from tests.tiers import quick_only
from tests.weights.saved import parameters_of, quietly

QUICK = ["deepseek_v2", "falcon_grouped", "gemma3", "mamba2"]
NOT_TEXT = re.compile("vision|visual|projector")
# transformers writes these two under other names than their publisher's, and reads both.
AS_PUBLISHED = {"kimi_k25": (r"\.blocks\.", ".layers."), "kimi_linear": (r"block_sparse_moe(?=\.\w+_proj)", "mlp")}


def save_alone(folder, spec, files=None):
    """Saves parameters that all differ, as a model with random weights would, and returns them."""
    dice = np.random.default_rng(0)
    values = {path: dice.random(shape, np.float32) for path, shape in parameter_shapes(spec).items()}
    save(folder, spec, Provenance.of(spec, {}, files, None, {}), "float32", values.__getitem__, writes=True)
    return values


@pytest.mark.parametrize("name", quick_only(families.BUNDLED, QUICK))
def test_a_model_without_a_checkpoint_is_saved_as_transformers_would(name, tmp_path):
    config = families.config_of(name)
    if "text_config" in config:
        with pytest.warns(UserWarning, match="only the text model is saved"):
            values = save_alone(tmp_path, load_spec(config))
    else:
        values = quietly(save_alone, tmp_path, load_spec(config))
    expected = {key: shape for key, shape in families.shapes_of(name).items() if not NOT_TEXT.search(key)}
    if name in AS_PUBLISHED:
        expected = {re.sub(*AS_PUBLISHED[name], key): shape for key, shape in expected.items()}
    assert {key: list(tensor.shape) for key, tensor in load_file(tmp_path / "model.safetensors").items()} == expected
    np.testing.assert_equal(quietly(parameters_of, tmp_path), values)


def test_an_edit_that_transformers_would_miss_gives_a_warning(tmp_path):
    source = families.write_checkpoint("llama", tmp_path / "source")
    literal = yaml.safe_load(literal_spec(source))
    quietly(save_alone, tmp_path / "saved", *resolve(literal | {"context": 77, "name": "mine"}, source))
    with pytest.warns(UserWarning, match=r"differs from config\.json"):
        save_alone(tmp_path / "saved", *resolve(literal | {"vocab": 80}, source))


def test_neither_a_format_nor_a_stored_head_is_such_an_edit(tmp_path):
    quietly(save_alone, tmp_path / "wide", load_spec(tiny.gpt_oss(layers=2, width=64).config))
    quietly(save_alone, tmp_path / "again", *resolve(tmp_path / "wide", None))
    tied = load_spec(families.config_of("llama") | {"tie_word_embeddings": True})
    quietly(save_alone, tmp_path / "untied", untied(tied, "output.lm_head"))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"saved_shape": [-1]}, "goes with `reshape: true`"),
        ({"reshape": True, "saved_shape": [0]}, "must be positive, or -1"),
    ],
)
def test_a_bad_saved_shape_is_named(rule, message):
    scheme = {"extends": "llama", "tensors": {"output.final_norm": {"from": "model.norm", **rule}}}
    with pytest.raises(compiler.SpecError, match=message):
        load_spec(yaml.safe_load(literal_spec(families.config_of("llama"))) | {"checkpoint": scheme})
