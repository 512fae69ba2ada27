"""One ONNX model, from X's inputs through the transformers to the nets and wrappers."""

from collections.abc import Mapping
from functools import cache

from onnx import checker, helper

from .._typing import Array
from ._columns import Columns, as_inputs, columns_of, join
from ._exporter import Exporter
from ._graph import OPSETS, Graph, load
from ._tracer import Feed
from ._transformers import transform


def convert(exporter: Exporter) -> bytes:
    """Return the bytes of the ONNX file, after checking it against the model."""
    graph, inputs = Graph(), as_inputs(exporter.X)
    if "" in inputs:
        raise ValueError(
            "Each column of X needs a name of its own, because it becomes an ONNX "
            "input of that name. Rename the column whose name is empty."
        )
    values = _add_feeds(graph, exporter, inputs)
    is_void = graph.is_void()
    values += [is_void] if is_void else []
    program = exporter.trace(takes_void=bool(is_void))
    values = [
        graph.cast(value, example.numpy().dtype)
        for value, example in zip(values, program.examples, strict=True)
    ]
    results = graph.include(program.to_onnx(OPSETS[""]), values)
    for name, value in zip(program.outputs, results, strict=True):
        graph.output(name, value, exporter.expected[name])
    helper.set_model_props(graph.model, exporter.metadata)

    size = sum(tensor.ByteSize() for tensor in graph.model.graph.initializer)
    if size > checker.MAXIMUM_PROTOBUF:
        raise ValueError(
            f"Cannot export {exporter.name}: its weights and masks take "
            f"{size / 1e9:.1f} GB, and one ONNX file holds 2 GB at most. Use "
            "to_module."
        )
    content = graph.model.SerializeToString()
    try:
        run = load(content)
        exporter.check(lambda rows: run({name: x[rows] for name, x in inputs.items()}))
        exporter.check_unusual(run, graph.sentinels, takes_inputs=True)
    except Exception as error:
        if not type(error).__module__.startswith("onnxruntime"):  # no common base class
            raise
        raise ValueError(
            f"Cannot export {exporter.name}: ONNX Runtime cannot run it. {error}"
        ) from error
    return content


def _add_feeds(graph: Graph, exporter: Exporter, inputs: dict[str, Array]) -> list[str]:
    """Add the inputs and the transformers, and return what reaches the nets."""
    for name, array in inputs.items():
        graph.input(name, array)

    @cache
    def table_of(feed: Feed) -> Columns:
        if feed.parent is not None:
            if isinstance(exporter.X, Mapping) or any(
                x.ndim != 2 for x in inputs.values()
            ):
                raise TypeError(
                    f"Cannot export the step {type(feed.transformer).__name__}: "
                    "transformers can be exported only if X is a table. Export the "
                    "steps after it."
                )
            return transform(
                graph, feed.transformer, table_of(feed.parent), feed.parent.rows
            )
        return [
            c for n, x in inputs.items() for c in columns_of(n, x.shape[1], x.dtype)
        ]

    values: list[str] = []
    for feed in exporter.feeds:
        if feed.parent is None and not hasattr(exporter.X, "columns"):
            values += inputs
        else:
            values.append(join(graph, table_of(feed)))
    return values
