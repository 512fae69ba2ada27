"""Encoding a table's numbers and categories as one array of floats."""

from collections import Counter

import numpy as np
import torch
from scipy.special import bdtrc

from ..._arrays.validation import FEWEST_STORED
from ..._arrays.values import Vocabulary
from ..._messages import warn
from ..._typing import Array, Data
from ...exceptions import DataWarning
from .schema import ParsedTable, Schema, as_table

RARE = -1  # the code of a category that training saw seldom, or never
_MANY_CATEGORIES = 10  # a column with more is target-encoded too
_MAX_SHARES = 16  # the most columns that one target encoding may have
_PRIOR_ROWS = 10  # smoothing: each category gets this many extra, average rows


class CategoryEncoder:
    """Outputs the numeric columns, then the target encodings, then the category codes.

    A missing value is a category of its own. The most common category has code 0.

    Attributes
    ----------
    vocabularies : list of Vocabulary
        For each categorical column, the mapping from its values to codes.
    rare_rates : list of float
        The expected share of `RARE` in each such column. 1 turns its warning off.
    shares : dict
        For each column with many categories, a table of each code's target encoding,
        with `RARE` last. scikit-learn's `TargetEncoder` would ignore the weights.
    """

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.vocabularies: list[Vocabulary] = []
        self.rare_rates: list[float] = []
        self.shares: dict[int, Array] = {}

    @property
    def is_identity(self) -> bool:
        """Whether every column held plain numbers, which pass through as they are."""
        is_plain = (c and c <= {"numbers", "booleans"} for c in self.schema.contents)
        return not self.vocabularies and all(is_plain)

    def fit_transform(
        self, cells: ParsedTable, target: Array, weights: Array, folds: Array
    ) -> Array:
        """Learn the categories. No row's target encoding comes from its own label."""
        if not cells.words.size:
            return cells.numbers
        vectors, encodings, codes = _class_vectors(target), [], []
        for i, words in enumerate(cells.words.T):
            counts = Counter(words)
            self.vocabularies.append(Vocabulary(_common(counts), others=counts))
            codes.append(column := self.vocabularies[i].find(words))
            rate = (np.sum(column == RARE) + 1) / (len(column) + 1)
            self.rare_rates.append(float(rate) if len(counts) > 1 else 1.0)
            if column.max() >= _MANY_CATEGORIES:
                self.shares[i] = _mean_by_code(column, vectors, weights)
                encodings.append(_cross_fit(column, vectors, weights, folds))
        return np.column_stack([cells.numbers, *encodings, *codes])

    def transform(self, X: Data) -> Array:
        columns, codes = self.schema.split(as_table(X)), []
        positions = np.flatnonzero(self.schema.is_categorical).tolist()
        for j, i in enumerate(positions):
            codes.append(self.vocabularies[j].find(columns[i]))
            if (is_new := codes[j] == RARE).any():
                self.schema.check_new(i, columns[i][is_new], self.vocabularies[j].exact)
                _warn_if_mostly_new(
                    columns[i], is_new, self.rare_rates[j], self.schema.names[i]
                )
        encodings = [table[codes[j]] for j, table in self.shares.items()]
        return np.column_stack([self.schema.read_numbers(columns), *encodings, *codes])


def _warn_if_mostly_new(
    column: Array, is_new: Array, rate: float, name: object
) -> None:
    n_new, n_rows = int(is_new.sum()), len(column)
    # A few new values in one batch are normal, such as the rows of a new customer.
    is_most = n_new >= 10 and n_new / n_rows > max(0.5, 3 * rate)
    if is_most and bdtrc(n_new - 1, n_rows, rate) < 1e-6:
        warn(
            DataWarning,
            f"Most values of the column {name!r} are new, such as "
            f"{column[is_new][:1].tolist()[0]!r}, while few were rare in fit. The net "
            "cannot tell new categories apart. If the column has been recoded, restore "
            "its old values, or fit again.",
        )


def _common(counts: Counter[str]) -> list[str]:
    """Return the categories that have enough rows to be stored, most common first."""
    common = (word for word in counts if counts[word] >= FEWEST_STORED)
    return sorted(common, key=lambda word: (-counts[word], word))


def _class_vectors(target: Array) -> Array:
    """Return the labels one-hot, or randomly projected if there are many classes."""
    n_classes = target.max() + 1
    if n_classes > _MAX_SHARES:
        return torch.randn(n_classes, _MAX_SHARES, device="cpu").numpy()[target]
    return np.eye(n_classes)[target, int(n_classes == 2) :]


def _mean_by_code(codes: Array, vectors: Array, weights: Array) -> Array:
    """Return each code's weighted mean vector, shrunk toward the mean of all."""
    weighted = weights[:, None] * np.c_[vectors, np.ones(len(codes))]
    totals = np.zeros((codes.max() + 2, weighted.shape[1]))
    np.add.at(totals, codes, weighted)
    totals += _PRIOR_ROWS * weighted.mean(axis=0)
    return totals[:, :-1] / totals[:, -1:]


def _cross_fit(codes: Array, vectors: Array, weights: Array, folds: Array) -> Array:
    """Target-encode each fold's rows with the labels of the other folds only."""
    encoded = np.empty(vectors.shape)
    for fold in np.unique(folds):
        inside = folds == fold
        means = _mean_by_code(codes, vectors, weights * ~inside)
        encoded[inside] = means[codes[inside]]
    return encoded
