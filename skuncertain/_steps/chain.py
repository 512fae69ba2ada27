"""The path that every prediction takes.

X first passes the input steps, which check its columns and apply transformers. The
source then turns it into blocks of predictions. Finally each step, such as calibration
or review, changes the blocks.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from types import MappingProxyType
from typing import Any, NamedTuple

from tqdm import tqdm

from .._arrays.containers import is_dataset
from .._arrays.rows import count_rows, iter_chunks
from .._typing import Array, Data
from .block import Block, Reducer, collect, part_of
from .column_names import Names, check_names

# Transformers see this many rows at a time, which bounds the copies that they make.
_CHUNK_ROWS = 2**14

# A step must compute with `block.xp`, keep classes on the last axis, and change nothing
# in place, so that export can run the same function on torch tensors.
Step = Callable[[Block], Block]


class Source(ABC):
    """What turns rows into blocks: a net, its dropout passes, an ensemble's members.

    `estimator` is the fitted model that takes the same rows.
    """

    estimator: Any

    @abstractmethod
    def blocks(self, X: Data) -> Iterator[Block]:
        """Yield blocks that cover the rows of X in order."""

    def trace(self, tracer: Any) -> Callable[[], Block]:
        """For export, return a function that gives a block of tensors."""
        raise TypeError(
            f"Cannot export {type(self.estimator).__name__}, whose source of "
            "predictions has no form in torch. Its Source needs a `trace` method."
        )


class InputStep(NamedTuple):
    """A stage before the source, where X's columns are checked and X may change."""

    receiver: Any  # the fitted object whose `feature_names_in_` X must have, if any
    transforms: bool = False  # whether the receiver is a transformer to apply
    names: Names = MappingProxyType({})  # the column names that fit saw here
    # If set, X passes unchanged, and the transformer's result is added to the blocks as
    # a score with this name.
    score: str | None = None


class Chain(NamedTuple):
    """All that a fitted model does to predict: input steps, a source and steps."""

    source: Source
    input_steps: tuple[InputStep, ...] = ()
    steps: tuple[Step, ...] = ()
    # Called with each chunk of rows, for a context that is open while the source runs.
    guard: Callable[[Data], AbstractContextManager[object]] = nullcontext
    shows_progress: bool = False
    # Added to the final log-probabilities to decide, for a threshold or class weights.
    offsets: Array | None = None
    nets: tuple[Any, ...] = ()  # those that the source runs
    checks: tuple[Callable[[], None], ...] = ()  # called once the source has run

    def after(self, *input_steps: InputStep) -> "Chain":
        return Chain(self.source, input_steps + self.input_steps, *self[2:])

    def then(self, *steps: Step) -> "Chain":
        return Chain(self.source, self.input_steps, self.steps + steps, *self[3:])

    def favouring(self, offsets: Array | None) -> "Chain":
        if offsets is None:
            return self
        return self._replace(
            offsets=offsets + (0 if self.offsets is None else self.offsets)
        )

    def collect(self, X: Data, *reducers: Reducer) -> list[Array]:
        """Return each reducer's result for all rows."""
        blocks, n_rows = self.blocks(X), count_rows(X)
        if self.shows_progress:
            blocks = _with_progress(blocks, n_rows)
        return collect(blocks, n_rows, *reducers)

    def blocks(self, X: Data) -> Iterator[Block]:
        for rows, scores in self.iter_inputs(X):
            start = 0
            with self.guard(rows):
                for block in self.source.blocks(rows):
                    if scores:
                        part = slice(start, start := start + len(block.log_proba))
                        block = block.with_scores(**part_of(scores, part))
                    yield self.fold(block)
        for check in self.checks:
            check()

    def fold(self, block: Block) -> Block:
        for step in self.steps:
            block = step(block)
        return block if self.offsets is None else block.favouring(self.offsets)

    def iter_inputs(self, X: Data) -> Iterator[tuple[Data, Mapping[str, Any]]]:
        """Yield chunks of X as the source takes them, and the input steps' scores."""
        for rows in [X] if is_dataset(X) else iter_chunks(X, _CHUNK_ROWS):
            scores = {}
            for position, (receiver, transforms, names, score) in enumerate(
                self.input_steps
            ):
                rows = check_names(
                    rows, receiver, names, partial(self._unchecked, position)
                )
                if score is not None:
                    scores[score] = cache(partial(receiver.transform, rows))
                elif transforms:
                    rows = receiver.transform(rows)
            yield rows, scores

    def _unchecked(self, position: int) -> tuple[list[Any], Source]:
        """Return the transformers from one input step on, and the source."""
        input_steps = self.input_steps[position:]
        return [
            s.receiver for s in input_steps if s.transforms and not s.score
        ], self.source


def _with_progress(blocks: Iterator[Block], n_rows: int) -> Iterator[Block]:
    with tqdm(total=n_rows, unit="row") as bar:
        for block in blocks:
            yield block
            bar.update(len(block.log_proba))
