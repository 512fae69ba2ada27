"""One way to read any fitted classifier: ours, a net, or another library's."""

from contextlib import suppress
from typing import Any, NamedTuple

from .._arrays.answers import Task, check_label_names
from .._arrays.containers import column_names
from .._arrays.labels import preview
from .._arrays.rows import frames_in, sample_rows
from .._steps.block import Reducer
from .._steps.chain import Chain, InputStep, Source
from .._steps.column_names import Names
from .._steps.probabilities import Arrange
from .._typing import Array, Data
from .description import Description
from .rules import threshold_offsets
from .sources import MethodSource, NetSource


class Predictor(NamedTuple):
    """A fitted model, and how to interpret what it returns.

    A saved ensemble holds the fields after the first by position, so keep their order.
    """

    description: Description
    # The label of each output column; a net may have extra columns. None is 0, 1, ...
    labels: Array | None
    output: str | None  # what the module returns, if the final step is a net
    # Where probabilities come from: a wrapper's "blocks", a net's "module", or the
    # name of one of the final step's methods.
    method: str
    names: tuple[Names, ...] = ()  # column names in X, and after each transformer
    task: Task | None = None  # if there are many answers a row
    offsets: Array | None = None  # for each column, if the model has a threshold

    def collect(self, X: Data, classes: Array | None, *by: Reducer) -> list[Array]:
        """Return each reducer's result for all rows."""
        return self.chain(classes).collect(X, *by)

    def chain(self, classes: Array | None) -> Chain:
        """Return the model as a chain, whose blocks have a column for each class."""
        model, arrange = self.description, Arrange(self.labels, classes)
        if self.method == "blocks":
            chain = model.final._chain()
            if arrange.is_needed(len(model.final._answer_classes)):
                chain = chain.then(arrange)
                if chain.offsets is not None:
                    chain = chain._replace(offsets=arrange.columns(chain.offsets, 0))
        else:
            source: Source = (
                NetSource(model.final, str(self.output), arrange, self.task)
                if self.method == "module"
                else MethodSource(model.final, self.method, arrange)
            )
            chain = Chain(source, nets=(model.final,) if model.is_net else ())
        if self.offsets is not None:  # it replaces any rule inside
            chain = chain._replace(offsets=arrange.columns(self.offsets, 0))
        transformers = model.transformers
        names = self.names or ({},) * (len(transformers) + 1)
        steps = [
            InputStep(t, True, n) for t, n in zip(transformers, names, strict=False)
        ]
        if names[-1]:
            steps.append(InputStep(None, names=names[-1]))
        return chain.after(*steps) if steps else chain

    def with_threshold(self) -> "Predictor":
        return self._replace(offsets=threshold_offsets(self.description, self.labels))

    def with_labels(self, names: Array | None) -> "Predictor":
        """Name many answers' labels or classes as y does, unless the net names them."""
        if names is None or self.task is None:
            return self
        if self.task.labels is not None:
            check_label_names(names)
        elif names.dtype == object:  # the columns of a frame are only positions
            return self
        own = self.labels if self.task.labels is None else self.task.labels
        assert own is not None
        if len(own) != len(names):
            raise ValueError(
                f"The net has {len(own)} outputs, and y names {preview(names)}. Name "
                "all its outputs, in order, with the net's `classes`."
            )
        if own.dtype.kind not in "iu":
            return self
        if self.task.labels is None:
            return self._replace(labels=names)
        return self._replace(task=self.task._replace(labels=names))

    def with_names(self, X: Data) -> "Predictor":
        """Record the column names of X, and of each transformer's output."""
        transformers = self.description.transformers
        stages: list[Any] = [sample_rows(X, 16)] + [None] * len(transformers)
        with suppress(Exception):  # a transformer may need more rows than these
            for i, transformer in enumerate(transformers):
                stages[i + 1] = transformer.transform(stages[i])
        frames = map(frames_in, stages)
        names = ({keys: column_names(f) for keys, f in each.items()} for each in frames)
        return self._replace(names=tuple(names))
