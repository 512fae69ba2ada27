"""Loading rows for prediction: every row, once, in order."""

from collections.abc import Iterator
from typing import Any

import torch
from sklearn.utils import gen_batches
from torch.utils.data import DataLoader

from .._typing import Data, Estimator
from .inputs import (
    ARRAYS,
    as_arrays,
    as_tensor,
    cast,
    choose_dtypes,
    has_stock_loading,
)
from .mlp import MLPNet
from .private import list_tensors, map_tensors, private_copy
from .rows import count_rows, is_dataset, take_rows

_CHANGES_ROWS = ("shuffle", "sampler", "batch_sampler", "drop_last", "batch_size")
_WORKERS = (
    "num_workers",
    "persistent_workers",
    "prefetch_factor",
    "multiprocessing_context",
    "timeout",
)


class Batches:
    """The rows of X as batches for a net, cast to the dtypes that it needs.

    Plain arrays are sliced, which is many times faster than skorch's row-by-row
    loader. Anything else goes through the net's own dataset and loader.
    """

    def __init__(self, net: Estimator, X: Data) -> None:
        self._net = net
        is_table = isinstance(net, MLPNet) and not is_dataset(X)
        X = net.get_dataset(X).X if is_table else as_arrays(net, X)
        entries = X.values() if isinstance(X, dict) else [X]
        self.is_sliced = (is_table or has_stock_loading(net)) and all(
            isinstance(entry, ARRAYS) for entry in entries
        )
        self._rows = X if self.is_sliced else net.get_dataset(X)
        self.n_rows = count_rows(self._rows)

        size = net.get_params_for("iterator_valid").get("batch_size", net.batch_size)
        self.size = size if size and size > 0 else 128

        few = min(2, self.n_rows)
        inputs = next(self._load(take_rows(self._rows, slice(few)), few))[0]
        is_float = all(tensor.is_floating_point() for tensor in list_tensors(inputs))
        self._dtypes = choose_dtypes(
            net if is_float else private_copy(net), inputs, few
        )

    def iterate(self, size: int) -> Iterator[tuple[slice, Any]]:
        """Yield the positions of each batch's rows, and the batch."""
        batches = self._load(self._rows, size)
        for rows in gen_batches(self.n_rows, size):
            if (batch := next(batches, None)) is None:
                raise ValueError("The net's iterator_valid must yield every row.")
            yield rows, self._cast(batch)

    def one(self, row: int) -> Any:
        """Return a batch that holds one row."""
        return self._cast(
            next(self._load(take_rows(self._rows, slice(row, row + 1)), 1))
        )

    def _cast(self, batch: Any) -> Any:
        return cast(batch[0], self._dtypes), *batch[1:]

    def _load(self, rows: Data, size: int) -> Iterator[Any]:
        n_rows = count_rows(rows)
        if self.is_sliced:
            for part in gen_batches(n_rows, size):
                yield map_tensors(as_tensor, take_rows(rows, part), ARRAYS), None
            return
        loader = self._net.iterator_valid
        ignored = _CHANGES_ROWS + (_WORKERS if n_rows <= size else ())
        options = self._net.get_params_for("iterator_valid")
        options = {key: value for key, value in options.items() if key not in ignored}
        if loader is DataLoader:
            options["generator"] = (
                torch.Generator()
            )  # it would draw from the global one
        yield from loader(rows, batch_size=size, **options)
