"""Recognising a category, subgroup or label that comes back in another form.

After fit, 1 may arrive as "1.0" from a CSV file, or "red" as " RED" from another
system. All such matching goes through `Vocabulary`. An ONNX export copies its lookup
tables and reimplements `fold`, so the two must be changed together.
"""

import re
import string
import unicodedata
from collections.abc import Hashable, Iterable, Iterator
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from typing import Any, Self

import numpy as np

from .._typing import Array
from .containers import is_missing

# What `str` makes of a missing value. The first is how we write one ourselves.
MISSING_WORDS = ("", "nan", "None", "<NA>", "NaN", "NaT")
BLANKS = " \t\n\r\xa0"
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_BOOLEANS = {"true": "1", "false": "0", "1": "true", "0": "false"}
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?")  # "01" is a code, not a number
_TIME = re.compile(r"(\d{4}-\d\d-\d\d)(?:[ T](\d\d:\d\d.*))?")


def as_text(value: Any) -> str:
    """Write a value the same way, whichever type holds it. A missing one is ""."""
    if type(value) is str:
        return value
    if is_missing(value):
        return ""
    if isinstance(value, Enum):
        return as_text(value.value)
    if isinstance(value, float | np.floating | Decimal):
        return str(int(value) if float(value).is_integer() else float(value))
    if isinstance(value, np.datetime64):
        return str(value.astype("datetime64[us]").item())
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def fold(text: str) -> str:
    """Trim a line of text, and lowercase only ASCII letters, which ONNX can do too."""
    trimmed = text.strip(BLANKS)
    is_one_line = not any(blank in trimmed for blank in BLANKS[1:])
    return (trimmed if is_one_line else text).translate(_LOWER)


class Vocabulary:
    """The values seen in fit, for looking up the position of later values.

    An exact match comes first. Otherwise a value matches a known one that differs only
    in case, surrounding blanks or number format, if there is just one. So if fit saw
    both "red" and "Red", they stay different, and "RED" is unknown.

    Parameters
    ----------
    known : iterable
        Distinct values. `find` returns positions in this sequence.
    others : iterable
        Other values seen in fit. They count as unknown, even if they look like another
        spelling of a known value.

    Attributes
    ----------
    exact, folded : dict
        Positions by value or text, and by what `fold` makes of a text.
    """

    def __init__(self, known: Iterable[Any], others: Iterable[Any] = ()) -> None:
        positions = {value: position for position, value in enumerate(known)}
        seen = dict.fromkeys(others, -1) | positions
        folded: dict[str, int] = {}
        for value, position in seen.items():
            for spelling in set(map(fold, _spellings(value))):
                is_ambiguous = folded.get(spelling, position) != position
                folded[spelling] = -1 if is_ambiguous else position
        self.folded = {text: at for text, at in folded.items() if at >= 0}

        texts = {as_text(value): position for value, position in seen.items()}
        found = (texts[word] for word in MISSING_WORDS if word in texts)
        missing = next(found, folded.get("", -1))
        exact = dict.fromkeys(MISSING_WORDS, missing)
        self.exact: dict[Any, int] = exact | texts | seen
        for value in set(seen).difference(positions, MISSING_WORDS):
            if fold(as_text(value)) not in self.folded:  # no lookup can match it anyway
                del self.exact[value]

    @classmethod
    def exactly(cls, known: Iterable[Any]) -> Self:
        """Return a vocabulary that matches exact values only."""
        vocabulary = cls(())
        vocabulary.exact = {value: position for position, value in enumerate(known)}
        return vocabulary

    def find(self, values: Iterable[Any]) -> Array:
        """Return each value's position, or -1 if it is none of the known ones."""
        if isinstance(values, np.ndarray) and values.dtype.kind in "biufU":
            distinct, inverse = np.unique(values, return_inverse=True)
            return self.find(distinct.tolist())[inverse]
        exact, find = self.exact, self._find
        found = [exact[v] if type(v) is str and v in exact else find(v) for v in values]
        return np.array(found, int)

    def _find(self, value: Any) -> int:
        text = as_text(value)
        same = (value if isinstance(value, Hashable) else text) if text else None
        for key in (same, text, str(value)):
            if key in self.exact:
                return self.exact[key]
        return self.folded.get(fold(text), -1)


@lru_cache(maxsize=64, typed=True)
def vocabulary_of(*known: Any) -> Vocabulary:
    """Return a cached vocabulary, so that single-row calls need not rebuild it."""
    return Vocabulary(known)


def _spellings(value: Any) -> Iterator[str]:
    """Yield a value's text, and the other spellings that `fold` does not cover."""
    yield (text := as_text(value))
    text = text.strip(BLANKS)
    if not text.isascii():
        for cased in (
            text,
            text.lower(),
            text.upper(),
            text.title(),
            text.capitalize(),
        ):
            yield unicodedata.normalize("NFC", cased)
            yield unicodedata.normalize("NFD", cased)
    number = _BOOLEANS[text.lower()] if text.lower() in ("true", "false") else text
    if _NUMBER.fullmatch(number):
        short = number.rstrip("0").removesuffix(".") if "." in number else number
        yield from (short, _BOOLEANS.get(short, short))
        if "." not in short:  # one missing value turns 1 into 1.0
            yield f"{short}.0"
        elif len(short) < 30:
            narrow = np.float32(short)
            if short in (forms := (str(narrow), str(float(narrow)))):
                yield from forms
    elif time := _TIME.fullmatch(text):
        day, hour = time[1], time[2] or "00:00:00"
        yield from (
            f"{day} {hour}",
            f"{day}T{hour}",
            day if hour == "00:00:00" else text,
        )


def reads_as_number(value: Any) -> bool:
    """Tell whether a value is missing or is written as a plain number, unlike "01"."""
    text = as_text(value).strip(BLANKS)
    return (
        text in MISSING_WORDS
        or text.lower() in _BOOLEANS
        or bool(_NUMBER.fullmatch(text))
    )
