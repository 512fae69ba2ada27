"""The bins of a table's columns, chosen on the reference rows."""

import re
import zlib
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import compress, pairwise
from numbers import Integral
from typing import Any

import numpy as np
from scipy import sparse

from .._arrays import columns
from .._arrays.containers import column_names, is_missing
from .._arrays.validation import FEWEST_STORED
from .._arrays.values import Vocabulary, as_text
from .._messages import warn
from .._typing import Array, Data
from ..exceptions import DataWarning

_MOST_SPARSE_COLUMNS, _MOST_CATEGORIES, _CATEGORY_BINS = 2000, 1000, 16
_HIDDEN = "\ufffd"
_YEAR, _TWO = r"(19|20)\d\d", r"\d\d?"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"{_YEAR}[-/.]{_TWO}[-/.]\d|{_YEAR}[-/][01]\d$|{_YEAR}-?[QW]\d"
    rf"|{_YEAR}(0\d|1[0-2])[0-3]\d$|(0?\d|1[0-2])[-/]{_YEAR}$"
    rf"|{_TWO}[-/.]{_TWO}[-/.]{_YEAR}|({_TWO}[-/]{_TWO}[-/]|\d\d\.\d\d\.)\d\d\b"
    rf"|([a-z]+,? )?({_TWO}[-/ ]?)?{_MONTH}[-/ ]?({_TWO}\w*,? )?({_YEAR}|\d\d\b)",
    re.IGNORECASE,
)
_UNITS = re.compile(r"[\s,$€£¥%]")  # what may stand in an amount, beside the number


class Numbers:
    """Bins for numbers: deciles, each common value, and one for all unseen ranges."""

    def __init__(self, values: Array) -> None:  # finite and sorted
        at = np.linspace(0, len(values) - 1, np.clip(len(values) // 20, 2, 10) + 1)
        points = np.unique(values[at.astype(int)] if len(values) else values)
        margin = 2e-7 * np.abs(points) + 1e-300  # allows for rounding to float32
        # But it must not merge two values, such as long codes.
        apart = np.diff(np.unique(values), prepend=-np.inf, append=np.inf) / 3
        rank = np.unique(values).searchsorted(points)
        margin = np.minimum(margin, np.minimum(apart[rank], apart[rank + 1]))
        counts = np.diff(
            values.searchsorted([points - margin, points + margin]), axis=0
        )
        is_common = counts[0] >= max(len(values) / 50, FEWEST_STORED)
        # Any other point is someone's own value, so it is rounded, outward at the ends.
        gaps = np.diff(points) if len(points) > 1 else np.abs(points) + (points == 0)
        steps = 10 ** np.floor(np.log10(np.append(gaps[:1], gaps)[: len(points)]))
        rounded = (np.floor(points / steps) + (points == points[-1:])) * steps
        points = np.where(is_common, points, rounded)
        low, high = points - margin, points + margin
        self.edges = np.unique(
            [*low[:-1], *low[is_common], *high[is_common], *high[-1:]]
        )
        self.is_used = np.diff(values.searchsorted(self.edges)) > 0
        nearest = (points[abs(points - edge).argmin()] for edge in self.edges)
        ends = [f"{point:.{6 if point % 1 else 16}g}" for point in nearest]
        names = (" to ".join(dict.fromkeys(pair)) for pair in pairwise(ends))
        other = "unlike any in the reference" if len(values) else "present"
        self.names = ("missing", other, *compress(names, self.is_used))

    def count(self, column: Array) -> Array:
        values = np.sort(_read_numbers(column))
        present = values.searchsorted(np.nan)
        counts = np.diff(values.searchsorted(self.edges))[self.is_used]
        return np.hstack([len(values) - present, present - counts.sum(), counts])


def _read_numbers(column: Array) -> Array:
    if column.dtype.kind in "mM":
        return (column - column.dtype.type(0, "s")) / np.timedelta64(1, "s")
    with suppress(TypeError, ValueError):
        return columns.as_numbers(column)
    return np.array(list(map(_read_number, column)))


def _read_number(value: Any) -> float:
    with suppress(TypeError, ValueError):
        value = _UNITS.sub("", value) if isinstance(value, str) else value
        return np.nan if is_missing(value) or value == "" else float(value)
    return np.inf  # it lies in no bin of the reference


class Categories:
    """A bin for each value or, if they are many, for groups of about equal size."""

    def __init__(self, words: Array) -> None:
        known = {}
        for word, count in Counter(words[words != ""]).most_common(_MOST_CATEGORIES):
            if count >= FEWEST_STORED:  # a value that few rows have may name a person
                known[word if count >= len(words) / 50 else _checksum(word)] = count
        bins, n = np.arange(len(known)), np.array([*known.values()])
        if len(known) > _CATEGORY_BINS:
            groups = (n.cumsum() - n) * _CATEGORY_BINS // n.sum()
            bins = np.unique(groups, return_inverse=True)[1]
        # Another spelling is a change, since most encoders take it for a new value.
        self.vocabulary = Vocabulary.exactly(["", *known])
        self.bins = np.hstack([0, bins + 2, 1])  # the last is for unseen values (-1)
        parts = (np.array([*known], object)[bins == i] for i in np.unique(bins))
        names = (
            f"in a set of {len(others) + 1} uncommon ones"
            if first[0] == _HIDDEN
            else f"{first!r:.40}" + (f" or {len(others)} more" if others else "")
            for first, *others in parts
        )
        self.names = ("missing", "new or rare", *names)

    def count(self, column: Array) -> Array:
        try:
            tally = Counter(column.tolist())
        except TypeError:  # cells that hold lists
            tally = Counter(columns.as_words(column))
        texts = list(map(as_text, tally))
        known = self.vocabulary.exact
        bins = self.bins[
            self.vocabulary.find(t if t in known else _checksum(t) for t in texts)
        ]
        return np.bincount(bins, list(tally.values()), len(self.names)).astype(int)


def _checksum(word: str) -> str:
    """Return a stand-in for a value, too short to tell it from all others."""
    return f"{_HIDDEN}{zlib.crc32(word.encode(errors='replace')) % 2**16}"


def _choose_bins(column: Array, is_category: bool) -> tuple[Any, Array]:
    """Return a column's bins, and the values to count as its reference."""
    types, presence = columns.types_in(column), Numbers(np.empty(0))
    if columns.are_times(types):
        return presence, column
    is_numeric = column.dtype.kind == "m" or (
        not is_category and (columns.are_numbers(types) or _are_amounts(column))
    )
    if is_numeric and not _are_long_codes(column, types):
        x = np.sort(_read_numbers(column))
        x = x[np.isfinite(x)]
        # Whole numbers this dense would repeat by chance. If none does, they are IDs,
        # and only whether they are missing is watched.
        is_dense = len(x) > 1 and len(x) ** 2 / 20 > x[-1] - x[0] and not (x % 1).any()
        return presence if is_dense and np.diff(x).all() else Numbers(x), column
    words = columns.as_words(column)
    distinct = set(words) - {""}
    if all(map(_DATE.match, distinct)):
        return presence, column
    if len(distinct) <= _CATEGORY_BINS:
        return Categories(words), words
    # Choose the bins on one half and count the other: on the rows that chose them, the
    # most common values would look more common than they are.
    choosing, counted = np.array_split(np.random.default_rng(0).permutation(words), 2)
    return Categories(choosing), counted


def _are_amounts(column: Array) -> bool:
    """Tell whether text holds numbers, as a CSV column does if one cell has a "?"."""
    words = set(columns.as_words(column)) - {""}
    if all(map(_DATE.match, words)) or (
        all(map(str.isdigit, words)) and len(set(map(len, words))) == 1
    ):
        return False  # dates, codes or identifiers
    is_number = np.isfinite(list(map(_read_number, words)))
    return len(words) > _CATEGORY_BINS and is_number.mean() > 0.9


def _are_long_codes(column: Array, types: set[type]) -> bool:
    """Tell whether a column holds integers that floats would merge."""
    are_whole = column.dtype.kind != "m" and all(issubclass(t, Integral) for t in types)
    return are_whole and bool((np.abs(_read_numbers(column)) > 2**53).any())


def table_width(X: Data) -> int:
    """Return the number of columns, or 0 if X is not a table."""
    shape: Any = getattr(X, "shape", ())
    if isinstance(X, list | tuple) and isinstance(X[0], list | tuple | np.ndarray):
        is_flat = all(np.isscalar(cell) or is_missing(cell) for cell in X[0])
        shape = (len(X), *set(map(len, X))) if is_flat else ()
    return shape[1] if len(shape) == 2 else 0


def _find_columns(chosen: Any, names: list[Any], width: int) -> list[int]:
    """Return the positions of the columns that a user gave by name or by position."""
    chosen = [chosen] if np.isscalar(chosen) else list(chosen)
    position = {i: i for i in range(width)} | {n: i for i, n in enumerate(names)}
    if unknown := [
        c for c in chosen if c not in position or isinstance(c, bool | np.bool_)
    ]:
        have = (
            f"the columns {names[:30]}" if names else f"{width} columns without names"
        )
        raise ValueError(f"columns names {unknown[:10]}, but X has {have}.")
    return sorted({position[column] for column in chosen})


class ColumnBins:
    """Counts the rows of a table in the bins of each column."""

    def __init__(self, X: Any, chosen: Any = None) -> None:
        self.width, names = table_width(X), column_names(X)
        self.positions = list(range(self.width))
        if chosen is not None:
            self.positions = _find_columns(chosen, names, self.width)
        elif sparse.issparse(X):
            fullest = np.argsort(-np.diff(X.tocsc().indptr), kind="stable")
            self.positions = sorted(fullest[:_MOST_SPARSE_COLUMNS].tolist())
        self.names = [names[i] for i in self.positions if names]
        declared = columns.declared_categorical(X, self.width)
        self.bins, self.reference, kept = [], [], []
        for position, column in zip(self.positions, self._columns(X), strict=True):
            if column.ndim == 1:  # and not polars' Array or Struct
                bins, counted = _choose_bins(column, declared[position])
                self.bins.append(bins)
                self.reference.append(bins.count(counted))
                kept.append(position)
        self.positions, self.names = kept, [names[i] for i in kept if names]

    def count(self, X: Data) -> list[Array]:
        if not self.bins:
            return []
        if self.width == table_width(X) or (self.names and column_names(X)):
            return [self.bins[i].count(c) for i, c in enumerate(self._columns(X))]
        warn(  # not an error, since the model may take sequences of any length
            DataWarning,
            f"X has {table_width(X)} columns and the reference had {self.width}, so "
            "columns are not compared in this batch. Pass the same ones as in fit.",
        )
        return [np.zeros_like(counts) for counts in self.reference]

    def _columns(self, X: Any) -> Iterable[Array]:
        if self.names and (given := Counter(column_names(X))):
            if wrong := [name for name in self.names if given[name] != 1]:
                raise ValueError(
                    f"X lacks or repeats the columns {wrong[:10]}. Pass each column of "
                    "the reference once, or leave those out of the monitor's `columns`."
                )
            return (columns.values_of(X[name]) for name in self.names)
        if sparse.issparse(X) and self.width:
            X = sparse.csr_matrix(X)[:, self.positions].T.tocsr()
            return (column.toarray().ravel() for column in X)
        found = columns.split_columns(X) if self.width else []
        return (found[position] for position in self.positions)
