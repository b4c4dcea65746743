"""Options that no bundled family uses, through families that only a user's own file describes."""

import pytest

import compiler
from tests.reference import families
from tests.reference.agreement import SMALL, assert_agrees


@pytest.mark.parametrize("name", [name for name in families.UNBUNDLED if name != "phi"])
def test_a_family_file_is_all_that_a_new_model_needs(name, tmp_path):
    checkpoint = families.write_checkpoint(name, tmp_path)
    with pytest.raises(compiler.SpecError, match="no bundled family matches"):
        compiler.compile(checkpoint)
    assert_agrees(compiler.compile(families.user_family(name), checkpoint, **SMALL), name)
