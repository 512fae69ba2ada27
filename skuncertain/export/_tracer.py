"""Turning a model's chain into a function of tensors, which torch can trace.

This imports torch, so import it inside a function.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from .._arrays.answers import Task
from .._model.predictor import Predictor
from .._steps.block import Block
from .._steps.chain import Chain
from .._steps.subgroups import SubgroupEncoder
from .._torch.dropout.masks import Uniforms
from .._torch.export.masking import trace_passes
from .._torch.export.networks import Network, Run, as_tensors, take_examples
from .._torch.export.programs import look_up, traced_logits
from .._torch.tabular.encoder import CategoryEncoder
from .._torch.tabular.net import TabularNet
from .._typing import Data, Net
from ._columns import numbers_in

Lazy = Callable[[], Any]  # it gives tensors for the rows that are being traced


@dataclass(eq=False)
class Feed:
    """The data at one point in a model: X itself, or a transformer's output."""

    X: Data
    parent: "Feed | None" = None
    transformer: Any = None
    _children: dict[int, "Feed"] = field(default_factory=dict)

    @cached_property
    def rows(self) -> Data:
        return self.transformer.transform(self.parent.rows) if self.parent else self.X

    def through(self, transformer: Any) -> "Feed":
        child = Feed(self.X, self, transformer)
        return self._children.setdefault(id(transformer), child)


class Tracer(NamedTuple):
    """Builds the traceable parts that `Source.trace` asks for, on one feed's rows.

    Each part is prepared on its first call, so that a model that cannot be exported is
    refused before any slow work.
    """

    feed: Feed
    given: dict[Feed, Any]  # the graph's inputs: the tensors of each feed that is used

    def chain(self, chain: Chain) -> Callable[[], Block]:
        scores = {}
        for receiver, transforms, _, score in chain.input_steps:
            if score is not None:
                scores[score] = self._subgroups(receiver)
            elif transforms:
                self = self.through([receiver])
        source = chain.source.trace(self)
        return lambda: chain.fold(source().with_scores(**scores))

    def through(self, transformers: Iterable[Any]) -> "Tracer":
        for transformer in transformers:
            self = self._replace(feed=self.feed.through(transformer))
        return self

    def logits(self, net: Net, output: str, task: Task | None) -> Lazy:
        return self._run(net, Network.evaluate, output, task)

    def features(self, net: Net, layer: Any) -> Lazy:
        raw = self._run(net, lambda network: network.evaluate(layer))
        return lambda: raw().double()

    def members(self, net: Net, method: str) -> Lazy:
        """Give a `TabularNet`'s logits. No other estimator's methods can be traced."""
        if type(net) is not TabularNet:
            _refuse(net, method)
        raw = self._run(net, Network.evaluate_members)
        return lambda: raw().double()

    def passes(
        self, predictor: Predictor, passes: Any, seed: int, n_passes: int
    ) -> Lazy:
        net, output = predictor.description.final, str(predictor.output)
        if predictor.method != "module":
            _refuse(net, predictor.method)

        def prepare(network: Network) -> Run:
            plan = passes.plan_for(self.feed.rows)
            return trace_passes(network, plan, Uniforms(seed, n_passes), output)

        return self._run(net, prepare, output, predictor.task)

    def _subgroups(self, encoder: SubgroupEncoder) -> Lazy:
        if callable(encoder.by):
            raise TypeError(
                "Cannot export a `by` that is a function. Add its result to X as a "
                "column, and set `by` to that column's name."
            )
        try:
            as_tensors(take_examples(self.feed.rows))
        except TypeError:  # X has strings, which only ONNX can look up
            return self.through([encoder])._rows()
        rows, key = self._rows(), encoder.position_in(self.feed.rows)
        numbers = numbers_in(encoder.vocabulary, np.dtype(float), encoder.by)

        def column() -> Any:
            return rows()[key] if isinstance(rows(), Mapping) else rows()[:, key]

        return lambda: look_up(column(), *numbers)

    def _rows(self) -> Lazy:
        self.given.setdefault(self.feed)
        return partial(self.given.__getitem__, self.feed)

    def _run(
        self,
        net: Net,
        prepare: Callable[[Network], Run],
        output: str = "",
        task: Task | None = None,
    ) -> Lazy:
        """Run the net lazily, for a raw tensor or, if `output` is set, a block."""
        encoder = getattr(net, "encoder_", None)
        encodes = isinstance(encoder, CategoryEncoder) and not encoder.is_identity
        fed = self.through([encoder] if encodes else [])
        network = cache(lambda: Network(net, self.feed.rows, fed.feed.rows))
        run, rows = cache(lambda: prepare(network())), fed._rows()

        def block() -> Any:
            table = network().call(run(), rows())
            if not output:
                return table
            raw, mask = network().answers(table, rows(), task)
            scores = {} if mask is None else {"mask": lambda: mask}
            return Block(traced_logits(raw, output), None, scores)

        return block


def _refuse(estimator: object, method: str) -> None:
    raise TypeError(
        f"Cannot export {type(estimator).__name__}, whose probabilities come from its "
        f"own {method}. Only a skorch net's module can be exported, with the wrappers "
        "around it."
    )
