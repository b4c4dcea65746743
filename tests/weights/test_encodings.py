import re

import numpy as np
import pytest
from safetensors.numpy import save_file

from compiler.errors import CheckpointError
from compiler.spec import load_spec
from compiler.weights.binding import bind
from compiler.weights.files import locate
from tests.reference import FOLDER

SPEC = """\
version: 1
hidden: 128
vocab: 3
context: 8
layer_types: {main: [{op: scale, by: 1}]}
input: [{op: embedding}]
layers: [main]
output: [{op: lm_head, tied: true}]
checkpoint: {packed: {scales: scales, offsets: biases}, tensors: {input.embedding: table}}
"""
MLX = dict(np.load(FOLDER / "recorded/mlx.npz"))


@pytest.fixture
def expanded(tmp_path):
    def read(mode, window=None, **changed):
        parts = {key: MLX.get(f"{mode}.{key}") for key in ("weight", "scales", "biases")} | changed
        tensors = {f"table.{key}": np.ascontiguousarray(part) for key, part in parts.items() if part is not None}
        save_file(tensors, tmp_path / "model.safetensors")
        (tmp_path / "spec.yaml").write_text(SPEC)
        return bind(load_spec(tmp_path / "spec.yaml"), locate(tmp_path)).read("input.embedding.weight", window)

    return read


@pytest.mark.parametrize("mode", ["affine2", "affine3", "affine4", "affine5", "affine6", "affine8", "mxfp4"])
def test_packed_words_expand_as_in_mlx(expanded, mode, monkeypatch):
    monkeypatch.setattr("compiler.weights.formats.mlx._CHUNK_VALUES", 256)
    np.testing.assert_allclose(expanded(mode), MLX[mode], rtol=0, atol=1e-6)
    for window in (np.s_[1:3, 70:101], np.s_[2:5, 96:192], np.s_[3:6, 128:256]):
        np.testing.assert_allclose(expanded(mode, window), MLX[mode][window], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("mode", "changed", "message"),
    [
        ("affine4", {"scales": None}, "their scales, table.scales, are missing"),
        ("affine4", {"biases": None}, "Missing tensors (1):\n  table.biases"),
        ("affine4", {"weight": MLX["affine4.weight"][:, :15]}, "rows of 15 words in 2 groups"),
        ("mxfp4", {"weight": MLX["affine8.weight"]}, "table.weight is [3, 32], but the spec needs [3, 16]"),
        ("mxfp4", {"scales": np.ones((3, 8), np.uint8)}, "table.scales is [3, 8], but the spec needs [3, 4]"),
        ("mxfp4", {"scales": np.full((3, 4), 255, np.uint8)}, "255, which means NaN"),
    ],
)
def test_other_packings_are_refused(expanded, mode, changed, message):
    with pytest.raises(CheckpointError, match=re.escape(message)):
        expanded(mode, **changed)
