"""A net's forward pass as a graph, and the inputs that it takes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn.utils import check_array
from torch import Tensor, fx, nn

from ..._arrays.answers import Task
from ..._arrays.containers import to_host
from ..._arrays.rows import count_rows, sample_rows, spread_rows, take_rows
from ..._arrays.validation import first_line
from ..._typing import Array, Data, Net
from ..built_in_net import BuiltInNet
from ..data.batches import Batches, as_answers
from ..dropout.branches import control_branches, flags_of, pad_like_evaluation
from ..dropout.plan import DropoutPlan
from ..inference.features import Reading, read_features
from ..isolation.copies import ModuleCopy, shallow_copy
from ..isolation.snapshots import reachable
from ..tensors import Batch, as_tensor, list_tensors, map_tensors
from .tracing import N_EXAMPLES, Function, export, trace, unlift

# Maps a net's inputs to a tensor of shape (..., n_rows, width).
Run = Callable[..., Tensor]
# Maps an input, after and before casting, to tables that hold NaN wherever the net
# would refuse a value, and 0 elsewhere. They are added to the row's output.
Marker = Callable[[Tensor, Tensor], Iterator[Tensor]]

_MAX_COLUMNS = 512  # more are probed in groups


def as_tensors(X: Data) -> Tensor | dict[str, Tensor]:
    """Return rows as an exported model takes them: a tensor, or one for each entry."""
    if isinstance(X, Mapping):
        return {name: _as_one_tensor(entry) for name, entry in X.items()}
    return _as_one_tensor(X)


def _as_one_tensor(X: Data) -> Tensor:
    try:
        X = to_host(X)
        array = check_array(
            X.toarray() if sparse.issparse(X) else X,
            dtype=np.float64 if hasattr(X, "columns") else "numeric",
            ensure_2d=False,
            allow_nd=True,
            ensure_all_finite=False,
        )
        return as_tensor(array)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"Cannot export a net that receives this {type(X).__name__}: it needs "
            "numbers of one shape, as an array, a frame or a dict of arrays. A loader, "
            "such as one that tokenizes, is not exported; pass what it yields."
        ) from error


def take_examples(X: Data) -> Data:
    """Return the few rows to trace on, with repeats if X has too few."""
    rows = spread_rows(count_rows(X), N_EXAMPLES)
    return take_rows(X, np.resize(rows, N_EXAMPLES))


class Network:
    """Traces a net, and marks the rows that the net would refuse.

    `X` holds example rows as the net receives them. `fed` holds the same rows in the
    form in which the exported graph will pass them to the module.

    Attributes
    ----------
    examples : list of tensors
        A few rows, as the module takes them.
    """

    def __init__(self, net: Net, X: Data, fed: Data) -> None:
        self.net, self.name = net, type(net.module_).__name__
        self._columns = list(getattr(X, "columns", ()))
        # Our own nets refuse infinity before their module runs, so probing misses it.
        self._checks_table = isinstance(net, BuiltInNet) and X is fed
        rows = take_examples(X)
        given = as_tensors(take_examples(fed))
        # Trace with float64: MLPNet would keep float32 rows, even if it needs more.
        if isinstance(rows, np.ndarray) and rows.dtype.kind == "f":
            rows = rows.astype(np.float64)
        self._batches = Batches(net, rows)
        self._inputs, *self._rest = self._batches.take(np.arange(N_EXAMPLES))
        self.examples: list[Tensor] = list_tensors(self._inputs)
        self._check_loader(given)
        self._seen = self._split(as_tensors(sample_rows(fed, 1000)))
        with self._batches.cache.copies.borrow(net) as copy:
            self._marks = [self._find_refused(copy, i) for i in range(len(self._seen))]

    def _check_loader(self, given: Batch) -> None:
        with suppress(LookupError, TypeError):
            if all(
                ours.shape == theirs.shape
                and ours.to(theirs.dtype).isclose(theirs, equal_nan=True).all()
                for ours, theirs in zip(self._split(given), self.examples, strict=True)
            ):
                return
        raise TypeError(
            f"Cannot export the loader of {type(self.net).__name__}, which changes the "
            f"rows. Do that work inside {self.name}, or before the model."
        )

    def _find_refused(self, copy: ModuleCopy, position: int) -> Marker:
        """Probe which cells of an input cannot take NaN, infinity or only padding."""
        example, seen = self.examples[position], self._seen[position]
        n_cells, is_real = example[0].numel(), example.is_floating_point()
        n_groups = min(n_cells, _MAX_COLUMNS) if is_real and example.ndim < 3 else 1
        groups = torch.arange(n_cells) * n_groups // n_cells
        is_changed = groups == torch.arange(n_groups)[:, None]

        def refuses(value: float) -> Array:
            inputs = [x[[0] * n_groups] for x in self.examples]
            inputs[position][is_changed.reshape(inputs[position].shape)] = value
            fails = torch.ones(n_groups, dtype=torch.bool)
            with suppress(Exception), torch.no_grad(), copy.protect_net():
                output = self._batches.forward(copy, self._batch(inputs), n_groups)
                fails = ~output.amax(dim=1).isfinite()
            if is_real:  # a value that occurs in X is taken to be allowed in its column
                is_seen = seen.isinf() if np.isinf(value) else seen.isnan()
                fails[groups[_as_table(is_seen).any(dim=0)]] = False
            return fails[groups].numpy()

        if not is_real:
            return partial(_mark_ids, [pad for pad in (0, 1) if refuses(pad).all()])
        infinite = refuses(torch.inf) & refuses(-torch.inf) | self._checks_table
        return partial(_mark_numbers, refuses(torch.nan), infinite)

    def _split(self, given: Batch) -> list[Tensor]:
        """Return the module's arguments, from what `as_tensors` gives."""
        if not isinstance(self._inputs, Mapping):
            return list_tensors(given)
        if not isinstance(given, Mapping):  # a frame, with an argument for each column
            given = {name: given[:, i : i + 1] for i, name in enumerate(self._columns)}
        return [given[name] for name in self._inputs]

    def _batch(self, inputs: Any) -> Batch:
        remaining = iter(inputs)
        return map_tensors(lambda _: next(remaining), self._inputs), *self._rest

    def call(self, run: Run, given: Batch) -> Tensor:
        """Cast and run the rows. A row that the net would refuse gets NaN as output."""
        inputs, marks = [], list[Tensor]()
        for tensor, example, mark_refused in zip(
            self._split(given), self.examples, self._marks, strict=True
        ):
            # Without a copy, a trace would take the cast for the tensor itself.
            inputs.append(cast := tensor.to(example.dtype, copy=True))
            marks += mark_refused(_as_table(cast), _as_table(tensor))
        result = run(*inputs)
        # Add NaN explicitly, since ONNX Runtime may turn a NaN input into a number.
        for mark in marks:
            result = result + mark.sum(dim=1, keepdim=True).to(result.dtype)
        return result

    def answers(
        self, table: Tensor, given: Batch, task: Task | None
    ) -> tuple[Tensor, Any]:
        """Like `Batches.answers`, for the result of `call`."""
        return as_answers(table, self._batches.output_shape, given, task)

    def evaluate(self, at: Reading | None = None) -> Run:
        """Trace evaluation mode, up to the output or to the features at a layer."""
        return self._evaluate(lambda copy: self._forward(copy, at))

    def evaluate_members(self) -> Run:
        """Trace a `TabularNet`, up to the logits of each member."""
        return self._evaluate(
            lambda copy: lambda X: [copy.modules["module_"](X)[1].transpose(0, 1)]
        )

    def _evaluate(self, function_of: Callable[[ModuleCopy], Function]) -> Run:
        copy = ModuleCopy(self.net)
        copy.train(False)
        for layer in copy.layers():
            if isinstance(layer, nn.TransformerEncoder):
                pad_like_evaluation(layer)
        with self._tracing(copy):
            function = function_of(copy)
            graph = _with_own_weights(
                trace(function, self.examples, copy.modules.values())
            )
        return lambda *inputs: graph(*inputs)[0]

    def trace_pass(self, plan: DropoutPlan) -> fx.GraphModule:
        """Trace one pass of MC dropout, with its random operators as they are."""
        copy = ModuleCopy(self.net)
        control_branches(copy, plan.flags_only, plan.only)
        flags_of(copy).reset(plan.is_on)
        copy.finish_setup()
        # With dropout on, a layer may take another path, which refuses other rows.
        self._marks = [self._find_refused(copy, i) for i in range(len(self._seen))]
        with self._tracing(copy):
            function = self._forward(copy, None)
            program = export(function, self.examples, copy.modules.values())
            return _with_own_weights(unlift(program))

    @contextmanager
    def _tracing(self, copy: ModuleCopy) -> Iterator[None]:
        for module in copy.modules.values():
            module.cpu()
        copy.finish_setup()
        try:
            with _symbolic_len(copy):
                yield
        except Exception as error:
            raise ValueError(
                f"Cannot export the module {self.name}: torch.export cannot trace it "
                "for any number of rows. Branches and shapes must not depend on the "
                f"data, as those of packed sequences do. {first_line(error)}"
            ) from error

    def _forward(self, copy: ModuleCopy, at: Reading | None) -> Function:
        net = shallow_copy(copy.as_net(self.net), device="cpu")

        def output_of(inputs: tuple[Tensor, ...]) -> Tensor:
            output = self._batches.scores(net, self._batch(inputs))
            return output.reshape(inputs[0].shape[0], -1)

        def forward(*inputs: Tensor) -> list[Tensor]:
            if at is None:
                return [output_of(inputs)]
            _, features = read_features(
                net.module_,
                at,
                partial(output_of, inputs),
                self._batches,
                self._batch(inputs)[0],
            )
            return [features]

        return forward


def _as_table(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 else tensor.reshape(tensor.shape[0], -1)


def _mark_ids(pads: list[int], ids: Tensor, given: Tensor) -> Iterator[Tensor]:
    """Mark ids that are not whole numbers, and rows that hold only a padding id."""
    yield torch.where(ids != given, torch.nan, 0)
    for pad in pads:
        yield torch.where((ids == pad).all(dim=1, keepdim=True), torch.nan, 0)


def _mark_numbers(
    no_nan: Array, no_infinity: Array, x: Tensor, _: Tensor
) -> Iterator[Tensor]:
    """Mark NaN and infinity, each in the columns that refuse it."""
    if no_nan.all() and no_infinity.all():
        yield x - x
        return
    for is_refused, test in [(no_nan, Tensor.isnan), (no_infinity, _is_infinite)]:
        if is_refused.any():
            part = x if is_refused.all() else x[:, np.flatnonzero(is_refused).tolist()]
            yield torch.where(test(part), torch.nan, 0)


def _is_infinite(x: Tensor) -> Tensor:
    return x.abs() == torch.inf  # in ONNX, `isinf` rounds to float32 first


def _with_own_weights(graph: fx.GraphModule) -> fx.GraphModule:
    """Give a graph weights of its own, in place of the net's."""
    for name, tensor in list(graph.named_buffers(remove_duplicate=False)):
        setattr(graph, name, tensor.clone())
    return graph


@contextmanager
def _symbolic_len(copy: ModuleCopy) -> Iterator[None]:
    """Keep `len(x)` in the module's code from making the batch size a constant."""
    functions = [type(layer).forward for layer in copy.layers()]
    with ExitStack() as undo:
        for function in functions + reachable(copy.modules):
            names = function.__globals__ if isinstance(function, FunctionType) else {}
            is_torch = names.get("__name__", "").startswith("torch.")
            if "len" not in names and not is_torch:
                names["len"] = _len
                undo.callback(names.pop, "len")
        yield


def _len(value: Any) -> int:
    return value.shape[0] if isinstance(value, Tensor) and value.ndim else len(value)
