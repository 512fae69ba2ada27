"""What `to_module` and `to_onnx` share: tracing a model, and checking the result.

This imports torch, so import it inside a function.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from .._arrays.answers import as_public
from .._arrays.rows import check_rows, count_rows, spread_rows, take_rows
from .._arrays.validation import first_line
from .._model.copies import copy_model
from .._model.description import THRESHOLDS
from .._model.inspection import default_predictor, describe_fitted, inspect
from .._predict import has_own_rule, predict_all
from .._steps.block import Block, Reducer, score_named
from .._steps.measures import reducer_of
from .._torch.export.networks import as_tensors, take_examples
from .._torch.export.programs import Program, name_outputs
from .._torch.export.tracing import N_EXAMPLES
from .._torch.isolation.devices import on_cpu
from .._torch.tensors import list_tensors, map_tensors
from .._typing import Array, Data, Estimator, Measure
from .._version import __version__
from ._columns import as_inputs
from ._probes import Probes, row_results
from ._tracer import Feed, Tracer

TOLERANCE = 1e-4
_BATCH_ROWS = 64


class Exporter:
    """A model to export, and its predictions for X, which the export must reproduce.

    Attributes
    ----------
    feeds : list of Feed
        What the nets receive, in the order of the program's inputs.
    classes : ndarray of shape (n_classes,)
    expected : dict of arrays
        What the export must return for X.
    name : str
        What error messages call the model.
    """

    def __init__(self, model: Estimator, X: Data, measure: Measure) -> None:
        # An export runs on the CPU, and an accelerator may round quite differently.
        model = copy_model(describe_fitted(model).model, on_cpu)
        self._model = describe_fitted(model)
        self.X = map_tensors(lambda tensor: tensor.cpu(), X) if list_tensors(X) else X
        self.X = check_rows(self.X)
        self.measure = self._model.resolve(measure)
        bottom = self._model.nested[-1].final
        self.name = (
            f"the model around {type(getattr(bottom, 'module_', bottom)).__name__}"
        )
        if self._model.is_net:
            predictor = inspect(self._model, self.X, None, "auto", None)
        else:
            predictor = default_predictor(self._model, self.X)
        self._chain, self._tracer = (
            predictor.chain(predictor.labels),
            Tracer(Feed(self.X), {}),
        )
        self._task = predictor.task
        self._predict = self._tracer.chain(self._chain)
        self.feeds = list(self._tracer.given)
        if has_own_rule(self._model):
            step = next(
                (p for p in self._model.path if isinstance(p, THRESHOLDS)), None
            )
            raise TypeError(
                f"Cannot export {type(step or self._model.final).__name__}, which "
                "picks labels in its own way. Export the model inside it, and apply "
                "that rule to the probabilities."
            )
        self.expected = self._outputs(self.X)

    def _outputs(self, X: Data) -> dict[str, Array]:
        result = predict_all(self._model.model, X, self.measure, caller=None)
        self.classes = result.classes
        return {
            "probabilities": result.proba,
            "prediction": result.columns,
            "uncertainty": result.uncertainty,
            **result.scores,
        }

    @property
    def metadata(self) -> dict[str, str]:
        """What the export says about itself."""
        found = {
            "skuncertain_version": __version__,
            "classes": json.dumps(self.classes.tolist(), default=_plain),
            "measure": str(self.measure),
        }
        if self._model.is_selective:
            found["review"] = json.dumps(self._model.final._limits(), default=_plain)
        return found

    @property
    def _reducers(self) -> dict[str, Reducer]:
        scores = {name: score_named(name) for name in self._model.columns}
        return {"uncertainty": reducer_of(self.measure)} | scores

    def trace(self, takes_void: bool = False) -> Program:
        """Trace the model. With `takes_void`, a last input marks rows to set to NaN."""

        def predict(batches: list[Any]) -> dict[str, Any]:
            self._tracer.given.update(zip(self.feeds, batches, strict=False))
            proba = as_public((block := self._predict()).proba, self._task)
            if takes_void:
                is_void = batches[-1].reshape(-1, *[1] * (proba.ndim - 1))
                proba = block.xp.where(is_void, np.nan, proba)
            scores = {name: reducer(block) for name, reducer in self._reducers.items()}
            return name_outputs(proba, block.decision, **scores)

        examples = [as_tensors(take_examples(feed.rows)) for feed in self.feeds]
        examples += [as_tensors(np.zeros((N_EXAMPLES, 1), bool))] * takes_void
        predict(examples)  # the nets are prepared outside the trace
        try:
            return Program(predict, examples)
        except Exception as error:
            raise ValueError(
                f"Cannot export {self.name}: a step does not run on traced tensors. It "
                "must compute with `block.xp`, pass its own arrays through "
                "`xp.asarray`, and not branch on the rows' values. " + first_line(error)
            ) from error

    def check(self, run: Callable[[Array], dict[str, Array]]) -> None:
        """Refuse an export that differs from the model. `run` takes rows' positions."""
        for rows in _iter_batches(count_rows(self.X)):
            found = run(rows)
            for name, values in self.expected.items():
                is_wrong = _differ(found[name], values[rows])
                if is_wrong.any():
                    is_wrong &= ~self._is_close_call(name, rows)
                if is_wrong.any():
                    at = is_wrong.argmax()
                    raise ValueError(
                        f"Cannot export {self.name}: in a batch of {len(rows)}, "
                        f"the export gives row {rows[at]} of X the {name} "
                        f"{found[name][at]}, but the model gives {values[rows[at]]}. "
                        "Look for a step that is random, that depends on the other "
                        "rows, or that computes outside torch or in half precision."
                    )

    def check_unusual(
        self,
        run: Callable[[Any], dict[str, Array]],
        sentinels: Sequence = (),
        takes_inputs: bool = False,
    ) -> None:
        """Refuse an export that differs from the model on rows unlike those of X."""
        inputs = as_inputs(self.X)
        # Probe many columns of a table, since they differ. Pixels and tokens are all
        # alike, and slow to probe, so one for each input is enough.
        is_table = hasattr(self.X, "columns") or any(f.parent for f in self.feeds)
        probes = Probes(self.X, inputs, sentinels, 16 if is_table else len(inputs))
        # Compare only the float outputs, since the decisions follow from them.
        names = [n for n, values in self.expected.items() if values.dtype.kind == "f"]

        def python(rows: Data) -> Array:
            return _side_by_side(self._outputs(rows), names)

        def export(rows: Data) -> Any:
            table = _side_by_side(run(rows), names)
            return [None if np.isnan(row).all() else row for row in table]

        for kind in probes.kinds:
            rows = probes.rows(kind)
            found = row_results(
                export, probes.as_inputs(rows) if takes_inputs else rows
            )
            try:
                probes.compare(
                    kind,
                    python,
                    row_results(python, rows),
                    found,
                    lambda x: 1e-3 * (1 + x),
                )
            except ValueError as error:
                raise ValueError(f"Cannot export {self.name}: {error}") from None

    def _is_close_call(self, name: str, rows: Array) -> Array:
        """Tell in which rows rounding alone could change an output."""
        if name == "probabilities":
            return np.zeros(len(rows), bool)
        reducer = self._reducers.get(name, lambda block: block.decision)
        chain = self._chain._replace(steps=(_Jitter(), *self._chain.steps))
        X, expected = take_rows(self.X, rows), self.expected[name][rows]
        tries = np.array([chain.collect(X, reducer)[0] for _ in range(20)])
        if expected.dtype.kind == "f":  # only a jump to or from infinity counts
            tries, expected = np.isinf(tries), np.isinf(expected)
        return (tries != expected).any(axis=0).reshape(len(rows), -1).any(axis=1)


class _Jitter:
    """A step that moves a block's numbers a little more than rounding does."""

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)

    def __call__(self, block: Block) -> Block:
        log_proba = block.log_proba + self._rng.uniform(
            -1e-4, 1e-4, block.log_proba.shape
        )
        samples = None if block.samples is None else self._move(block.samples)
        scores = {
            k: partial(lambda f: self._move(f()), f) for k, f in block.scores.items()
        }
        return Block(log_proba, samples, scores).with_logits(log_proba)

    def _move(self, values: Array) -> Array:
        if values.dtype.kind != "f":
            return values
        return values * self._rng.uniform(1 - 1e-4, 1 + 1e-4, values.shape)


def _plain(value: object) -> object:
    """Convert a value that JSON cannot hold to a Python scalar or a string."""
    return value.item() if hasattr(value, "item") else str(value)


def _side_by_side(outputs: dict[str, Array], names: list[str]) -> Array:
    return np.hstack([outputs[name].reshape(len(outputs[name]), -1) for name in names])


def _iter_batches(n_rows: int) -> Iterator[Array]:
    """Yield all rows in batches of another size than was traced, then a few singly."""
    for start in range(0, n_rows, _BATCH_ROWS):
        rows = np.arange(start, min(start + _BATCH_ROWS, n_rows))
        yield np.resize(rows, max(len(rows), 4))
    yield from spread_rows(n_rows, 3)[:, None]


def _differ(found: Array, expected: Array) -> Array:
    if found.shape != expected.shape:
        return np.ones(len(expected), bool)
    if expected.dtype.kind != "f":
        return (found != expected).reshape(len(expected), -1).any(axis=1)
    # Allow a relative error too, since novelty has no upper bound.
    is_near = np.isclose(found, expected, 0, TOLERANCE)
    is_near |= np.isclose(found, expected, TOLERANCE, 0)
    return ~np.all(is_near.reshape(len(expected), -1), axis=1)
