"""One way to read any fitted classifier: ours, a net, or another library's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from ._compose import final_step, is_search, transform
from ._labels import find_columns
from ._measures import Chunk
from ._torch.nets import is_net, iter_logits
from ._torch.rows import is_dataset, iter_blocks
from ._typing import Array, Data, Estimator

# Transformers see this many rows at a time, which bounds the copies that they make.
_BLOCK_ROWS = 2**14


class Streaming(ABC):
    """A classifier that can hand over its predictions a chunk at a time."""

    classes_: Array

    @abstractmethod
    def _stream(self, X: Data) -> Iterator[Chunk]:
        """Yield chunks that cover the rows of X in order."""

    @abstractmethod
    def _template(self) -> Estimator:
        """Return the estimator that `fit` clones."""


def has_samples(model: Estimator) -> bool:
    final = final_step(model)
    if is_search(final):  # one that is not fitted yet
        return has_samples(final.estimator)
    return hasattr(final, "sample_proba")


def is_selective(final: Estimator) -> bool:
    return isinstance(final, Streaming) and hasattr(final, "accept")


def iter_transformed(model: Estimator, X: Data) -> Iterator[Data]:
    """Yield runs of rows as the model's final step receives them."""
    for block in [X] if is_dataset(X) else iter_blocks(X, _BLOCK_ROWS):
        yield transform(model, block)


class Reader(NamedTuple):
    """A fitted model, and how to interpret what it returns."""

    model: Estimator
    labels: Array  # of its columns, in their order; a net may have spare ones
    output: str | None  # what the module returns, if the final step is a net

    def stream(self, X: Data, classes: Array) -> Iterator[Chunk]:
        """Yield the model's predictions, with one column for each of `classes`."""
        final = final_step(self.model)
        for block in iter_transformed(self.model, X):
            for scores, samples in self._read(final, block):
                if samples is not None:
                    samples = self.arrange(samples, classes, 0.0)
                scores = self.arrange(scores, classes, -np.inf)
                yield Chunk(log_softmax(scores, axis=1), samples)

    def _read(self, final: Estimator, X: Data) -> Iterable[Chunk]:
        if isinstance(final, Streaming):
            return final._stream(X)
        if is_net(final) and self.output is not None:
            return map(Chunk, iter_logits(final, X, self.output))
        with np.errstate(divide="ignore"):
            if hasattr(final, "predict_log_proba"):
                log_proba = np.asarray(final.predict_log_proba(X), dtype=float)
            else:
                log_proba = np.log(np.asarray(final.predict_proba(X), dtype=float))
        if not np.isfinite(log_proba.max(axis=1)).all():
            raise ValueError(f"{type(final).__name__} returned NaN probabilities.")
        return [Chunk(log_proba, final.sample_proba(X) if has_samples(final) else None)]

    def arrange(self, values: Array, classes: Array, missing: float) -> Array:
        """Order the last axis by `classes`, filling in those that have no column."""
        if values.shape[-1] == len(classes) and np.array_equal(classes, self.labels):
            return values
        columns = find_columns(classes, self.labels)
        return np.where(columns >= 0, values[..., columns], missing)


def collect(
    chunks: Iterable[Chunk], n_rows: int, *reducers: Callable[[Chunk], Array]
) -> list[Array]:
    """Fill one array for each reducer, which gives one item for each row of a chunk."""
    results: list[Array] = []
    start = 0
    for chunk in chunks:
        parts = [reducer(chunk) for reducer in reducers]
        results = results or [np.empty((n_rows, *p.shape[1:]), p.dtype) for p in parts]
        stop = start + len(chunk.log_proba)
        for result, part in zip(results, parts, strict=True):
            result[start:stop] = part[: n_rows - start]
        start = stop
    if start != n_rows:
        raise ValueError(
            f"X has {n_rows} rows, but the model predicted {start}. No step may add or "
            "drop rows when predicting."
        )
    return results
