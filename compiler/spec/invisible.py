"""Finds the invisible characters that come with text pasted from a web page, a chat or a document."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from compiler.quoting import invisible_offsets, visible
from compiler.spec.faults import Faults, Place

_MOST_LINES = 10
# It ends at the characters that YAML takes for line breaks, or refuses, unless only spaces follow them.
_COMMENT = re.compile(r"(?:^|(?<=[ \t]))#[^\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]*(?:[ \x85\u2028\u2029]+$)?")


def caution_invisibles(path: Path, lines: Sequence[str], faults: Faults) -> None:
    """Points at the first invisible character, outside comments, in each line of a YAML file."""
    found = 0
    for number, line in enumerate(lines, start=1):
        code = _COMMENT.sub(lambda comment: " " * len(comment[0]), line)
        offset = next(invisible_offsets(code, keep="\t"), None)
        if offset is None:
            continue
        faults.caution(Place(path, number, offset + 1, line), name_with_remedy(line[offset]))
        found += 1
        if found == _MOST_LINES:
            return


def name_with_remedy(character: str) -> str:
    remedy = "delete it"
    if unicodedata.category(character) == "Zs":
        remedy = f"replace the {unicodedata.name(character).lower()} with an ordinary one, or delete it"
    return f"{visible(character)} is an invisible character; {remedy}"
