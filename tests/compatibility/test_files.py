"""Users' files of `version: 1` keep their meaning. Those beside this test date from the first release: never edit them.

`user_families/`  Families for models that were not bundled then. `phi.yaml` is the one that the tutorial wrote.
`imported/`       What `specjit import` printed for the tiny models.
`families/`       Copies of bundled families. In `llama.yaml`, the parent and the scheme are the copies too.
`schemes/`        Copies of bundled schemes.
`profile/`        A profile's report, with its lists cut short.
"""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import compiler
from compiler.spec import load_spec
from tests.reference import families
from tests.reference.agreement import SMALL, assert_agrees
from tests.weights.saved import parameters_of, quietly

HERE = Path(__file__).parent


def files_in(folder):
    paths = [path for path in sorted((HERE / folder).glob("*.yaml")) if path.stem != "decoder"]
    return [pytest.param(path, id=f"{folder}/{path.stem}") for path in paths]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cohere", "nemotron", "olmoe", "phi"])
def test_a_users_family_agrees_with_transformers(name, tmp_path):
    """`test_vocabulary.py` runs the fifth, Nemotron-H."""
    checkpoint = families.write_checkpoint(name, tmp_path)
    assert_agrees(compiler.compile(families.user_family(name), checkpoint, **SMALL), name)


@pytest.mark.parametrize("file", files_in("imported") + files_in("families"))
def test_an_imported_spec_or_a_copied_family_is_still_the_bundled_one(file, tmp_path):
    checkpoint = families.write_checkpoint(file.stem, tmp_path)
    spec, bundled = quietly(load_spec, file, checkpoint / "config.json"), load_spec(checkpoint)
    assert replace(spec, name=bundled.name) == bundled
    np.testing.assert_equal(parameters_of(file, checkpoint), parameters_of(checkpoint))


@pytest.mark.parametrize("scheme", files_in("schemes"))
def test_a_copied_scheme_binds_the_same_parameters(scheme, tmp_path):
    name = scheme.stem.replace("-", "_")
    checkpoint = families.write_checkpoint(name, tmp_path)
    (family := tmp_path / "family.yaml").write_text(f"extends: {name}\ncheckpoint: {json.dumps(str(scheme))}")
    np.testing.assert_equal(parameters_of(family, checkpoint), parameters_of(checkpoint))


@pytest.mark.slow
def test_an_old_profile_compares_with_a_new_one(tmp_path):
    model = compiler.compile(families.write_checkpoint("llama", tmp_path), **SMALL)
    with model.profile(tmp_path / "profile"):
        model.generate([[1, 2, 3]], compiler.Sampling(max_tokens=2))
    text = compiler.compare(HERE / "profile", tmp_path / "profile")
    assert re.search(r"layers\.0\.mlp +5,232\.3 +(?!0\.0)", text)
    assert "Warning: the first report does not record its work" in text
