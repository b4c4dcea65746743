"""Lists the models that the bundled families cover."""

from compiler.spec.bundled import bundled
from compiler.spec.document import read_document
from compiler.spec.faults import Faults


def model_types() -> list[str]:
    """Every `model_type` that loads without a family file of the user's, in alphabetical order."""
    faults = Faults()
    found: set[str] = set()
    for path in bundled("families").values():
        family = read_document(path, faults).entries(faults)
        if "match" not in family or "refusal" in family:
            continue
        conditions = family["match"].entries(faults)
        if "model_type" in conditions:
            found.update(str(alias.value) for alias in conditions["model_type"].items())
    faults.raise_any()
    return sorted(found)
