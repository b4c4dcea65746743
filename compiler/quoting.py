"""Puts a user's values into messages, so that they stay short, legible and harmless to a terminal."""

import reprlib
import sys
import unicodedata

_LONGEST_QUOTE = 100

# Python counts these as printable, but they draw nothing.
_BLANK_NAMES = ("FILLER", "VARIATION SELECTOR", "GRAPHEME JOINER", "PATTERN BLANK")


def is_invisible(character: str) -> bool:
    """Whether it is a control character, or one that looks like nothing or like an ordinary space."""
    if not character.isprintable():
        return True
    return not character.isascii() and any(part in unicodedata.name(character, "") for part in _BLANK_NAMES)


def visible(text: str, *, keep: str = "") -> str:
    """`text` with control characters escaped and invisible ones named, apart from those in `keep`."""
    return "".join(_spelled_out(each) if each not in keep and is_invisible(each) else each for each in text)


def quote(value: object) -> str:
    """Like `repr`, but at most a line, for a value of any size or depth."""
    return visible(_SHORT.repr(value))


def _spelled_out(character: str) -> str:
    if name := unicodedata.name(character, ""):
        return f"<U+{ord(character):04X} {name}>"
    return character.encode("unicode_escape").decode()


class _ShortRepr(reprlib.Repr):
    def repr(self, x: object) -> str:
        return _shortened(super().repr(x))

    def repr_str(self, x: str, level: int) -> str:
        return f"'{_shortened(x)}'"  # `repr` would hide an invisible character's name behind its number.

    def repr_int(self, x: int, level: int) -> str:
        if abs(x) > sys.float_info.max:  # Python refuses to print the longest integers.
            return f"<an integer of {x.bit_length():,} bits>"
        return super().repr_int(x, level)


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_QUOTE else f"{text[: _LONGEST_QUOTE - 3]}..."


_SHORT = _ShortRepr(maxlevel=3, maxother=_LONGEST_QUOTE)
