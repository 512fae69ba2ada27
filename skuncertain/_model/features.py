"""The space that rows are compared in: a net's features, or a classifier's table."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import gen_batches

from .._arrays.rows import count_rows, take_rows
from .._messages import warn
from .._steps.block import Block
from .._steps.chain import Source
from .._typing import Array, Data
from ..exceptions import NetWarning
from .description import Description, describe
from .sources import NetSource
from .tables import TableEncoder

CHUNK_ROWS = 2**10  # the most rows whose features are in memory at once


@dataclass(frozen=True)
class FeatureMap:
    """How to get the features of each model that `leaf_inputs` yields.

    The features of an ensemble's nets are concatenated. Members that are not nets are
    taken to receive the same table, so only the first of them adds it.
    """

    leaves: tuple[Any, ...]  # a net's layer or list of them, a table's encoder, or None

    @classmethod
    def fit(cls, model: Description, X: Data, layer: str | None) -> "FeatureMap":
        leaves: list[Any] = []
        for leaf, rows in model.leaf_inputs(X):
            if leaf.is_net:
                from .._torch.inference.features import find_feature_layer

                leaves.append(find_feature_layer(leaf.final, rows, layer))
                if leaves[-1][0] is None:
                    warn(
                        NetWarning,
                        "The module has no linear layer that a forward hook can reach, "
                        "so novelty is measured on its output, which is less reliable. "
                        "Name a `layer`, or use the module as it was before "
                        "torch.jit.script.",
                    )
            elif any(isinstance(other, TableEncoder) for other in leaves):
                leaves.append(None)
            else:
                leaves.append(TableEncoder().fit(rows))
        return cls(tuple(leaves))

    @classmethod
    def of_first(
        cls, model: Description, X: Data, names: list[str] | None
    ) -> tuple["FeatureMap", dict[str | None, int]]:
        """Read several layers of the first model alone. Return their widths too."""
        (leaf, rows), others = next(model.leaf_inputs(X)), model.leaves[1:]
        if leaf.is_net:
            from .._torch.inference.layer_choice import choose_layers

            widths = choose_layers(leaf.final, rows, names)
            how: Any = list(widths)
        else:
            how = TableEncoder().fit(rows)
            widths = {(None, 0): how.transform(take_rows(rows, slice(1))).shape[1]}
        return cls((how, *[None] * len(others))), {k[0]: n for k, n in widths.items()}

    def forget_outliers(self) -> None:
        """Drop the extreme values that fit had to hide, but that few rows have."""
        for how in (how for how in self.leaves if isinstance(how, TableEncoder)):
            how.sentinels = vars(how).pop("common_sentinels")

    @property
    def layer(self) -> str | None:
        return next((how[0] for how in self.leaves if isinstance(how, tuple)), None)

    def transform(self, model: Description, X: Data) -> Any:
        """Return a table of floats, which is sparse if the classifier's was."""
        parts = []
        for (leaf, rows), how in zip(model.leaf_inputs(X), self.leaves, strict=True):
            if isinstance(how, TableEncoder):
                parts.append(how.transform(rows))
            elif how is not None:
                from .._torch.inference.features import iter_features

                batches = iter_features(leaf.final, rows, how)
                parts.append(np.vstack([features for _, features in batches]))
        is_sparse = any(map(sparse.issparse, parts))
        return sparse.hstack(parts, format="csr") if is_sparse else np.hstack(parts)


class FeatureSource(Source):
    """Wraps a source, and attaches each row's features to the blocks that it yields."""

    def __init__(self, inner: Source, features: FeatureMap, name: str) -> None:
        self.estimator, self._model = inner.estimator, describe(inner.estimator)
        self._inner, self._features, self._name = inner, features, name

    def blocks(self, X: Data) -> Iterator[Block]:
        if isinstance(self._inner, NetSource) and self._inner.task is None:
            yield from self._in_one_pass(self._inner, X)
            return
        start = 0
        for whole in self._inner.blocks(X):
            for part in gen_batches(len(whole.log_proba), CHUNK_ROWS):
                rows = slice(start, start := start + part.stop - part.start)
                features = partial(self._of_rows, X, rows)
                yield whole.take(part).with_scores(**{self._name: features})

    def _of_rows(self, X: Data, rows: slice) -> Array:
        is_all = rows == slice(0, count_rows(X))
        return self._features.transform(
            self._model, X if is_all else take_rows(X, rows)
        )

    def _in_one_pass(self, net: NetSource, X: Data) -> Iterator[Block]:
        from .._torch.inference.features import iter_features
        from .._torch.inference.outputs import to_logits

        for raw, features in iter_features(net.estimator, X, self._features.leaves[0]):
            scores = {self._name: partial(np.asarray, features)}
            yield net.arrange(Block(to_logits(raw, net.output), None, scores))

    def trace(self, tracer: Any) -> Callable[[], Block]:
        predict = self._inner.trace(tracer)
        leaves = self._model.leaf_inputs(tracer, lambda m, t: t.through(m.transformers))
        pairs = zip(leaves, self._features.leaves, strict=True)
        parts = [at.features(leaf.final, layer) for (leaf, at), layer in pairs if layer]

        def block() -> Block:  # in the exported graph, both share one run of the net
            result, tables = predict(), [part() for part in parts]
            features = partial(result.xp.concat, tables, axis=1)
            return result.with_scores(**{self._name: features})

        return block
