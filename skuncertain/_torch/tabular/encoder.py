"""From a table's numbers and words to one array of floats."""

from collections import Counter

import numpy as np
import torch
from sklearn.preprocessing import OrdinalEncoder

from ..._typing import Array, Data
from .schema import Cells, Schema, as_table

RARE = -1  # the code of a category that training saw once, or never
_MANY_CATEGORIES = 10  # a column with more is target-encoded too
_MAX_SHARES = 16  # the width of a target encoding
_PRIOR_ROWS = 10  # a target encoding starts from this many average rows


class CategoryEncoder:
    """Gives a table's numbers as they are, then target encodings, then category codes.

    A gap is a category of its own. Codes count from a column's commonest category.

    Attributes
    ----------
    ordinal : OrdinalEncoder or None
        From words to codes.
    shares : dict
        For some columns of codes, a table with each code's target encoding. Its last
        row is that of `RARE`. scikit-learn's `TargetEncoder` would ignore the weights.
    """

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.ordinal: OrdinalEncoder | None = None
        self.shares: dict[int, Array] = {}

    def fit_transform(
        self, cells: Cells, target: Array, weights: Array, folds: Array
    ) -> Array:
        """Learn the categories. No row's target encoding comes from its own label."""
        if not cells.words.size:
            return cells.numbers
        self.ordinal = OrdinalEncoder(
            categories=list(map(_repeated, cells.words.T)),
            handle_unknown="use_encoded_value",
            unknown_value=RARE,
        ).set_output(transform="default")
        codes = self.ordinal.fit_transform(cells.words).astype(int)
        vectors, encodings = _class_vectors(target), []
        for i, column in enumerate(codes.T):
            if column.max() >= _MANY_CATEGORIES:
                self.shares[i] = _mean_by_code(column, vectors, weights)
                encodings.append(_cross_fit(column, vectors, weights, folds))
        return np.hstack([cells.numbers, *encodings, codes])

    def transform(self, X: Data) -> Array:
        columns = self.schema.split(as_table(X))
        numbers, words = self.schema.read(columns)
        if self.ordinal is None:
            return numbers
        codes = self.ordinal.transform(words).astype(int)
        positions = np.flatnonzero(self.schema.is_categorical).tolist()
        for i, is_new in zip(positions, codes.T == RARE, strict=True):
            self.schema.check_new(i, columns[i][is_new])
        encodings = [table[codes[:, i]] for i, table in self.shares.items()]
        return np.hstack([numbers, *encodings, codes])


def _repeated(words: Array) -> list[str]:
    """Return the categories that have several rows, or else one, commonest first."""
    counts = sorted(Counter(words).items(), key=lambda item: (-item[1], item[0]))
    return [word for word, count in counts if count > 1] or [counts[0][0]]


def _class_vectors(target: Array) -> Array:
    """Return each row's label one-hot, or a random projection of that if it is wide."""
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
    """Encode each fold's rows by the other folds."""
    encoded = np.empty(vectors.shape)
    for fold in np.unique(folds):
        inside = folds == fold
        means = _mean_by_code(codes, vectors, weights * ~inside)
        encoded[inside] = means[codes[inside]]
    return encoded
