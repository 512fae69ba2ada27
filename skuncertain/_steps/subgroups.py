"""Which subgroup each row belongs to."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from scipy import sparse

from .._arrays.columns import are_numbers
from .._arrays.containers import column_names, is_missing, to_host
from .._arrays.rows import count_rows, spread_rows, take_rows
from .._arrays.values import Vocabulary, vocabulary_of
from .._typing import Array, Data
from .chain import InputStep

By = str | int | Callable[[Data], Any]
MAX_SUBGROUPS = 1000


@dataclass(frozen=True)
class SubgroupEncoder:
    """Transforms X to one column: each row's index in `known`, or -1 if it is new."""

    by: By
    known: tuple[Any, ...]

    @property
    def vocabulary(self) -> Vocabulary:
        return vocabulary_of(*self.known)

    def transform(self, X: Data) -> Array:
        positions = self.vocabulary.find(names := subgroups_of(self.by, X))
        new = [names[row] for row in np.flatnonzero(positions < 0)[:100]]
        if new and (kinds := _kinds(self.known)) and (others := _kinds(new) - kinds):
            raise ValueError(
                f"by gave {' and '.join(sorted(kinds))} in fit, but now gives "
                f"{' and '.join(sorted(others))} that match no subgroup, such as "
                f"{new[0]!r}. Give the column the type that it had.",
            )
        return positions[:, None]

    def position_in(self, X: Data) -> Any:
        """Return the number of the column that `by` names, or a dict's key."""
        names = column_names(X)
        return names.index(self.by) if names else self.by


def _kinds(names: Iterable[Any]) -> set[str]:
    return {
        "strings"
        if issubclass(t, str)
        else "numbers"
        if are_numbers({t})
        else "objects"
        for t in set(map(type, names)) - {type(None)}
    }


def subgroup_input(score: str, by: Any, known: Iterable[Any]) -> InputStep:
    """Return an input step that adds each row's subgroup to the blocks as `score`."""
    encoder = SubgroupEncoder(by, tuple(known))
    return InputStep(encoder, transforms=True, score=score)


def subgroups_of(by: By, X: Data) -> list[Any]:
    """Return each row's subgroup, with `None` for a missing value."""
    n_rows = count_rows(X)
    given = to_host(by(X) if callable(by) else _column(X, by))
    given = given.toarray() if sparse.issparse(given) else given
    # A missing value would make polars' integers floats, in which long ids merge.
    values = np.asarray(given.to_list() if hasattr(given, "to_list") else given, object)
    if values.shape not in [(n_rows,), (n_rows, 1)]:
        raise ValueError(
            f"by must give one subgroup a row, but for {n_rows} rows it gave shape "
            f"{values.shape}. To cross two columns, join them into one string."
        )
    names = values.ravel().tolist()
    if any(map(is_missing, set(names))):
        return [None if is_missing(name) else name for name in names]
    return names


def find_subgroups(by: By | None, X: Data) -> tuple[list[Any], Array]:
    """Return the distinct subgroups in X, and each row's index among them."""
    if by is None:
        return [None], np.zeros(count_rows(X), int)
    names = subgroups_of(by, X)
    known = sorted(set(names), key=str)
    if len(known) > MAX_SUBGROUPS:
        raise ValueError(
            f"by gives {len(known)} subgroups, and the most is {MAX_SUBGROUPS}. For a "
            "numeric column, pass a function that puts it in bands."
        )
    positions = {name: position for position, name in enumerate(known)}
    of_row = np.array([positions[name] for name in names])
    for position in spread_rows(len(known), 20) if callable(by) else ():
        # Catch a `by` that uses a statistic of all rows, such as a quantile: it gives
        # other results on a subset.
        rows = np.flatnonzero(of_row == position)
        for part in (rows, rows[:1], rows[-1:]):
            if set(subgroups_of(by, take_rows(X, part))) != {known[position]}:
                raise ValueError(
                    "by gives a row another subgroup when it is alone, or in another "
                    "batch, so the function depends on the other rows. Use fixed "
                    "bands, not quantiles or other statistics."
                )
    return known, of_row


def _column(X: Any, by: object) -> Any:
    names = list(X) if isinstance(X, Mapping) else column_names(X)
    if by in names:
        return X[by]
    is_list = isinstance(X, list | tuple)
    shape: Any = np.shape(X) if is_list else getattr(X, "shape", ())
    n_unnamed = shape[1] if len(shape) == 2 and not names else 0
    if isinstance(by, Integral) and by in range(n_unnamed):
        return [row[by] for row in X] if is_list else X[:, [by]]
    have = f"has the columns {names[:30]}" if names else "has no named columns"
    raise ValueError(
        f"by={by!r} is not a column of X, which {have}. In a pipeline, a wrapper sees "
        "X after the earlier steps have changed it, so put those steps inside the "
        "wrapper."
    )
