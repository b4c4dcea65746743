"""Puts a user's values into messages, so that they stay short, legible and harmless to a terminal."""

import reprlib
import sys
import unicodedata
from collections.abc import Iterator

_LONGEST_QUOTE = 100

# Python counts these as printable, but they draw nothing.
_BLANK_NAMES = ("FILLER", "VARIATION SELECTOR", "GRAPHEME JOINER", "PATTERN BLANK")
# After a letter or a symbol outside ASCII, these are how Persian, the Indic scripts and emoji are spelled.
_SHAPERS = "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}\N{VARIATION SELECTOR-15}\N{VARIATION SELECTOR-16}"


def is_invisible(character: str) -> bool:
    """Whether it is a control character, or one that looks like nothing or like an ordinary space."""
    if not character.isprintable():
        return True
    return not character.isascii() and any(part in unicodedata.name(character, "") for part in _BLANK_NAMES)


def invisible_offsets(text: str, *, keep: str = "") -> Iterator[int]:
    """Where `text` has invisible characters, apart from those in `keep` and those that shape the one before."""
    if _is_plain(text):
        return
    can_be_shaped = False
    for offset, character in enumerate(text):
        if not is_invisible(character):
            can_be_shaped = not character.isascii()
        elif not (can_be_shaped and character in _SHAPERS):
            can_be_shaped = False
            if character not in keep:
                yield offset


def visible(text: str, *, keep: str = "") -> str:
    """`text` with control characters escaped and invisible ones named, apart from those in `keep`."""
    characters = list(text)
    for offset in invisible_offsets(text, keep=keep):
        characters[offset] = _spelled_out(text[offset])
    return "".join(characters)


def as_seen(text: str) -> str:
    """What a reader takes `text` for: it has no invisible characters, and no spaces around it."""
    if _is_plain(text):
        return text.strip()
    return "".join(character for character in text if not is_invisible(character)).strip()


def quote(value: object) -> str:
    """Like `repr`, but at most a line, for a value of any size or depth."""
    return shortened(visible(_SHORT.repr(value)), 2 * _LONGEST_QUOTE)  # The second half is for characters' names.


def shortened(text: str, most: int = _LONGEST_QUOTE) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def _is_plain(text: str) -> bool:
    """Nearly all text is, and this is far quicker than asking of each character."""
    return text.isascii() and text.isprintable()


def _spelled_out(character: str) -> str:
    if name := unicodedata.name(character, ""):
        return f"<U+{ord(character):04X} {name}>"
    return character.encode("unicode_escape").decode()


class _ShortRepr(reprlib.Repr):
    def repr(self, x: object) -> str:
        return shortened(super().repr(x))

    def repr_str(self, x: str, level: int) -> str:
        return f"'{shortened(x)}'"  # `repr` would hide an invisible character's name behind its number.

    def repr_int(self, x: int, level: int) -> str:
        if abs(x) > sys.float_info.max:  # Python refuses to print the longest integers.
            return f"<an integer of {x.bit_length():,} bits>"
        return super().repr_int(x, level)


_SHORT = _ShortRepr(maxlevel=3, maxother=_LONGEST_QUOTE)
