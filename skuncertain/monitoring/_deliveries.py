"""What a monitor keeps of a period for its late labels, without keeping a row."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from .._arrays import columns
from .._arrays.containers import column_names
from .._arrays.copies import row_keys
from .._arrays.rows import count_rows, spread_rows, take_rows
from .._arrays.sketch import RowSketch
from .._arrays.validation import check_groups
from .._arrays.values import as_text
from .._typing import Array, Data
from ._bins import table_width

_MOST_ROWS = 2**12  # that are sketched


class GroupSizes(NamedTuple):
    """Looks up the size of a group. It gives one for any name, so it reveals none."""

    # A group's size is in the first table that is not 0 at its hash.
    tables: list[Array]

    @classmethod
    def of(cls, groups: Data, n_rows: int) -> "GroupSizes":
        keys, sizes = np.unique(_group_keys(groups, n_rows), return_counts=True)
        tables: list[Array] = []
        while len(keys):
            width = 2 * len(keys) + len(tables) if np.ptp(sizes) else 1
            table, at = np.resize(sizes, width), keys % width
            table[at] = sizes
            table[at[table[at] != sizes]] = 0
            tables.append(table.astype(np.min_scalar_type(sizes.max())))
            keys, sizes = keys[table[at] == 0], sizes[table[at] == 0]
        return cls(tables)

    def find(self, groups: Data, n_rows: int) -> Array:
        keys, sizes = _group_keys(groups, n_rows), np.zeros(n_rows)
        for table in self.tables:
            sizes = np.where(sizes > 0, sizes, table[keys % len(table)])
        return sizes


def _group_keys(groups: Data, n_rows: int) -> Array:
    names, of_row = np.unique(check_groups(groups, n_rows), return_inverse=True)
    return row_keys(list(map(as_text, names)))[of_row]


class Deliveries(NamedTuple):
    """Recognises labels that a period has had before."""

    n_rows: int
    names: tuple = ()  # of the columns, since later deliveries may have more
    repeats: float | None = None  # the share of the period's rows that equal another
    sketch: RowSketch | None = None  # of the labelled rows
    checksums: frozenset[int] = frozenset()  # one for each delivery

    @classmethod
    def of(cls, X: Data) -> "Deliveries":
        return cls(count_rows(X), tuple(column_names(X)))._knowing_repeats(X)

    def _knowing_repeats(self, X: Data) -> "Deliveries":
        few = spread_rows(count_rows(X), _MOST_ROWS)
        counts = np.unique(_keys(X, few), return_counts=True)[1]
        repeats = counts[counts > 1].sum() * self.n_rows / len(few) ** 2
        return self._replace(repeats=repeats)

    def receive(self, X: Data, true: Array, rows: Array) -> tuple["Deliveries", str]:
        """Add the labelled `rows`, and say whether they are "new", "all" or "known".

        "all" means that they include the earlier ones, and so take their place.
        """
        if self.names and set(self.names) <= set(column_names(X)):
            X = X[list(self.names)] if column_names(X) != list(self.names) else X
        if self.repeats is None:
            return self._knowing_repeats(X).receive(X, true, rows)
        keys = _keys(X, rows)
        labelled = row_keys(np.column_stack([keys, true[rows].astype(int)]))
        # In a table of very few values, only the order tells two deliveries apart.
        labelled = np.sort(labelled) if len(set(keys)) >= 10 else labelled
        checksum = int(row_keys(labelled[None])[0] % 2**32)
        if checksum in self.checksums and (self.repeats < 0.01 or len(rows) >= 20):
            return self, "known"
        if not (is_distinct := self.repeats < 0.8):  # only positions tell rows apart
            keys = row_keys(rows) if len(true) == self.n_rows else keys[:0]
        repeats = self.repeats * is_distinct
        sketch = RowSketch.of_keys(keys, self.n_rows, _MOST_ROWS, repeats)
        kind, checksums = "new", self.checksums | {checksum}
        if self.sketch is not None and sketch.covers(self.sketch):
            kind = "all"
        elif self.sketch is not None:
            if self.sketch.has_many(keys):
                raise ValueError(
                    "Many of these rows already have a label in this period. Pass only "
                    "the new labels, or else all that the period has so far."
                )
            sketch = sketch | self.sketch
        return self._replace(sketch=sketch, checksums=checksums), kind


def _keys(X: Data, rows: Array) -> Array:
    """Hash some rows. Those of a table get the same hashes in any container."""
    if sparse.issparse(X := take_rows(X, rows)) or not table_width(X):
        return row_keys(X)
    return row_keys(dict(enumerate(map(_as_plain, columns.split_columns(X)))))


def _as_plain(column: Array) -> Array:
    if columns.are_numbers(columns.types_in(column)):
        with np.errstate(over="ignore"):
            return columns.as_numbers(column).astype(np.float32)
    return columns.as_words(column)
