"""One way to read any fitted classifier: ours, a net, or another library's."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.utils.validation import validate_data

from .._arrays.blocks import Block, Reducer, collect
from .._arrays.containers import is_dataset, to_host
from .._arrays.labels import find_columns
from .._arrays.logits import are_probabilities, normalise
from .._arrays.rows import count_rows, has_fitted_columns, iter_runs, take_few
from .._typing import Array, Data
from .description import Description

# Transformers see this many rows at a time, which bounds the copies that they make.
_RUN_ROWS = 2**14


class Reader(NamedTuple):
    """A fitted model, and how to interpret what it returns.

    A saved ensemble holds the fields after the first by position, so keep their order.
    """

    description: Description
    # Of its columns, in their order; a net may have spare ones. None means 0, 1, ...
    labels: Array | None
    output: str | None  # what the module returns, if the final step is a net
    # Where probabilities come from: a wrapper's "blocks", a net's "module", or the
    # name of one of the final step's methods.
    source: str

    def collect(self, X: Data, classes: Array | None, *by: Reducer) -> list[Array]:
        """Return each reducer's result for all rows."""
        return collect(self.blocks(X, classes), count_rows(X), *by)

    def blocks(self, X: Data, classes: Array | None) -> Iterator[Block]:
        """Yield the model's predictions, with one column for each of `classes`."""
        for rows in self.iter_transformed(X):
            for scores, samples, named in self._read(rows):
                if samples is not None:
                    samples = self.arrange(samples, classes, 0.0)
                scores = self.arrange(scores, classes, -np.inf)
                yield Block(normalise(scores), samples, named)

    def iter_transformed(self, X: Data) -> Iterator[Data]:
        """Yield runs of rows as the model's final step receives them."""
        for first in self.description.transformers[:1]:
            self.check_names(X, first)
        for rows in [X] if is_dataset(X) else iter_runs(X, _RUN_ROWS):
            yield self.description.transform(rows)

    def _read(self, X: Data) -> Iterable[Block]:
        """Return the final step's blocks, whose logarithms need not be normalised."""
        model = self.description
        if self.source == "blocks":
            return model.final._blocks(X)
        if self.source == "module":
            from .._torch.reading import iter_logits

            return map(Block, iter_logits(model.final, X, str(self.output)))
        samples = self._call("sample_proba", X) if model.has_samples else None
        with np.errstate(divide="ignore", invalid="ignore"):
            if samples is not None and self.source == "sample_proba":
                log_proba = np.log(samples.mean(axis=0))
            elif self.source == "predict_proba":
                log_proba = np.log(self._call(self.source, X))
            else:
                log_proba = self._call(self.source, X)
        if not np.isfinite(log_proba.max(axis=1)).all():
            raise ValueError(
                f"{type(model.final).__name__} returned NaN probabilities."
            )
        names = [*model.measures, *model.columns]
        if model.is_selective:
            names.append("decision")
        scores = {name: partial(model.final._predict_score, X, name) for name in names}
        return [Block(log_proba, samples, scores)]

    def _call(self, method: str, X: Data) -> Array:
        final = self.description.final
        if self.description.is_net:
            from .._torch.reading import call_privately

            result = call_privately(final, method, X)
        else:
            result = getattr(final, method)(X)
        values = np.asarray(to_host(result), dtype=float)
        if method == "sample_proba":
            _check_samples(values, count_rows(X), type(final).__name__)
        return values

    def arrange(self, values: Array, classes: Array | None, missing: float) -> Array:
        """Order the last axis by `classes`, filling in those that have no column."""
        if classes is None or self.labels is None:
            return values
        if values.shape[-1] == len(classes) and np.array_equal(classes, self.labels):
            return values
        columns = find_columns(classes, self.labels)
        return np.where(columns >= 0, values[..., columns], missing)

    def check_names(self, X: Data, fitted: object) -> None:
        """Refuse other columns than `fitted` saw, unless the model picks by name."""
        has_names = hasattr(X, "columns") and hasattr(fitted, "feature_names_in_")
        if not has_names or has_fitted_columns(X, fitted):
            return
        first = next(iter(self.description.transformers), None)
        if not (
            isinstance(first, ColumnTransformer)
            or self._ignores_order(take_few(X, 16), list(X.columns))
        ):
            validate_data(fitted, X, reset=False, skip_check_array=True)

    def _ignores_order(self, X: Data, columns: list[str]) -> bool:
        def read(rows: Data) -> Array:
            blocks = self._read(self.description.transform(rows))
            return np.concatenate([block.log_proba for block in blocks])

        with suppress(Exception):  # the names are then the better explanation
            return np.allclose(read(X), read(X[columns[1:] + columns[:1]]), atol=1e-7)
        return False


def _check_samples(samples: Array, n_rows: int, owner: str) -> None:
    if samples.ndim != 3 or samples.shape[1] != n_rows or samples.shape[2] < 2:
        raise ValueError(
            f"{owner}.sample_proba returned shape {samples.shape} for {n_rows} rows. "
            "It must return (n_passes, n_rows, n_classes)."
        )
    if not are_probabilities(samples, tolerance=1e-2):
        raise ValueError(
            f"{owner}.sample_proba must return probabilities that sum to 1 over the "
            "last axis, with no NaN. Apply softmax to logits."
        )
