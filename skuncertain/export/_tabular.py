"""ONNX converters for our own category and subgroup encoders."""

from typing import Any

import numpy as np
from onnx import numpy_helper, parser

from .._arrays.containers import is_missing
from .._arrays.values import BLANKS, MISSING_WORDS, Vocabulary
from .._steps.subgroups import SubgroupEncoder
from .._torch.tabular.encoder import RARE, CategoryEncoder
from .._torch.tabular.schema import CYCLES, Schema
from ._categories import check_missing_words
from ._columns import Column, Columns, columns_of, join, numbers_in
from ._graph import Graph

_NOT_FOUND = RARE - 1


def encode_table(graph: Graph, encoder: CategoryEncoder, table: Columns) -> Columns:
    """Add `CategoryEncoder.transform`."""
    schema, numbers = encoder.schema, _read_numbers(graph, encoder.schema, table)
    positions = np.flatnonzero(schema.is_categorical).tolist()
    known = dict(zip(positions, encoder.vocabularies, strict=True))
    texts = {i: known[i] for i in positions if table[i].is_text}
    codes = dict(zip(texts, _find_texts(graph, texts, table), strict=True))
    for i in positions:
        if i not in texts:
            codes[i] = _find_numbers(graph, known[i], table[i], schema.names[i])
    for j, shares in encoder.shares.items():
        index = join(graph, [codes[positions[j]]], np.int64)
        found = graph.add("Flatten", graph.add("Gather", shares, index))
        numbers += columns_of(found, shares.shape[1])
    return numbers + [codes[i] for i in positions]


def encode_subgroups(
    position: int, graph: Graph, encoder: SubgroupEncoder, table: Columns
) -> Columns:
    """Add `SubgroupEncoder.transform`, whose column is at this position."""
    if table[position].is_text:
        return _find_texts(graph, {position: encoder.vocabulary}, table)
    return [_find_numbers(graph, encoder.vocabulary, table[position], encoder.by)]


def _read_numbers(graph: Graph, schema: Schema, table: Columns) -> list[Column]:
    """Add `Schema.read_numbers`. A time comes as seconds since 1970."""
    numbers, zeros = [], {}
    for i in np.flatnonzero(~schema.is_categorical).tolist():
        if schema.holds_times(i):
            zeros[i] = graph.add("Mul", join(graph, [table[i]]), np.array(0.0))
            numbers += columns_of(zeros[i], 1)
        elif schema.contents[i]:
            numbers.append(table[i])
        else:  # it was empty in fit
            shape = graph.add("Shape", join(graph, [table[i]], table[i].dtype))
            numbers += columns_of(graph.add("Expand", np.array(np.nan), shape), 1)
    for i, cycle in schema.cycles:
        seconds, (step, places, _) = join(graph, [table[i]]), CYCLES[cycle]
        steps = graph.add("Floor", graph.add("Div", seconds, np.array(step, float)))
        steps = graph.add("Mod", graph.cast(steps, np.int64), np.array(len(places)))
        found = graph.add("Gather", places.astype(float), steps)
        numbers += columns_of(graph.add("Add", found, zeros[i]), 1)
    return numbers


def _find_numbers(
    graph: Graph, vocabulary: Vocabulary, column: Column, name: object
) -> Column:
    values, codes = numbers_in(vocabulary, column.dtype, name)
    table = dict(zip(values.tolist(), codes.tolist(), strict=True))
    found = _map(graph, join(graph, [column], values.dtype), table, values.dtype, RARE)
    return columns_of(found, 1, np.int64)[0]


def _find_texts(graph: Graph, known: dict[int, Vocabulary], table: Columns) -> Columns:
    """Add `Vocabulary.find` for all columns of strings at once, which is quicker."""
    if not known:
        return []
    exact: dict[str, int] = {}
    folded: dict[str, int] = {}
    for i, vocabulary in known.items():
        exact |= {f"{i} {k}": v for k, v in _imputed(vocabulary, table[i]).items()}
        folded |= {f"{i} {k}": v for k, v in vocabulary.folded.items()}
    prefixes = np.array([f"{i} " for i in known], object)
    texts = join(graph, [table[i] for i in known], object)
    keys = graph.add("StringConcat", prefixes, texts)
    codes = _map(graph, keys, exact, object, _NOT_FOUND if folded else RARE)
    if folded:
        is_left = graph.add("Equal", codes, np.array(_NOT_FOUND))
        is_needed = graph.add("ReduceMax", is_left, keepdims=0)
        (texts,) = graph.include(parser.parse_model(_FOLD), [texts, is_needed])
        keys = graph.add("StringConcat", prefixes, texts)
        codes = graph.add(
            "Where", is_left, _map(graph, keys, folded, object, RARE), codes
        )
    return columns_of(codes, len(known), np.int64)


def _imputed(vocabulary: Vocabulary, column: Column) -> dict[str, int]:
    """Return each exact text's code, with the column's earlier imputers applied."""
    codes = {key: code for key, code in vocabulary.exact.items() if type(key) is str}
    check_missing_words(codes, blank := codes.get("", RARE))
    if not vocabulary.folded:  # ONNX Runtime writes a missing value as one of these
        codes = dict.fromkeys(MISSING_WORDS, blank) | codes
    for missing, fill in reversed(column.imputed):
        code = codes.get(fill, vocabulary.find([fill])[0])
        if not is_missing(missing):
            codes[missing] = code
        elif blank == RARE:  # otherwise missing values survived the imputer in fit
            codes |= {word: code for word in MISSING_WORDS if codes.get(word) == RARE}
    return codes


def _map(graph: Graph, keys: str, table: dict, dtype: Any, default: int) -> str:
    tensors = {
        "keys_tensor": np.array(list(table), dtype),
        "values_tensor": np.array(list(table.values()), np.int64),
        "default_tensor": np.array([default], np.int64),
    }
    attributes: Any = {name: numpy_helper.from_array(t) for name, t in tensors.items()}
    return graph.add("LabelEncoder", keys, domain="ai.onnx.ml", **attributes)


# `values.fold` in ONNX, run only if a batch has a text without an exact match. ONNX can
# trim only spaces, so the text is split at each other blank character, and the piece
# that is not blank is kept. An extra text "x" is appended, so that the split is never
# empty.
_SPLITS = "".join(
    f"""
    pieces{i}, n{i} = StringSplit <delimiter = "{blank}"> (text{i})
    is_word{i} = RegexFullMatch <pattern = "(?s).*[^{BLANKS}].*"> (pieces{i})
    marks{i} = Cast <to = 6> (is_word{i})
    first{i} = ArgMax <axis = 1> (marks{i})
    piece{i} = GatherElements <axis = 1> (pieces{i}, first{i})
    text{i + 1} = Reshape (piece{i}, flat)"""
    for i, blank in enumerate(BLANKS[1:])
)
_ONE_LINE = f"[{BLANKS}]*[^{BLANKS[1:]}]*[{BLANKS}]*"
_FOLD = f"""
<ir_version: 10, opset_import: ["" : 20]>
fold (string[n, m] texts, bool is_needed) => (string[n, m] result) {{
  result = If (is_needed) <then_branch = folding () => (string[n, m] folded) {{
    flat = Constant <value_ints = [-1]> ()
    start = Constant <value_ints = [0]> ()
    last = Constant <value_strings = ["x"]> ()
    given = Reshape (texts, flat)
    text0 = Concat <axis = 0> (given, last)
    {_SPLITS}
    words, n = StringSplit <maxsplit = 0> (text{len(BLANKS) - 1})
    trimmed = Reshape (words, flat)
    is_one_line = RegexFullMatch <pattern = "{_ONE_LINE}"> (text0)
    chosen = Where (is_one_line, trimmed, text0)
    lower = StringNormalizer <case_change_action = "LOWER", locale = "C"> (chosen)
    kept = Slice (lower, start, flat)
    shape = Shape (texts)
    folded = Reshape (kept, shape)
  }}, else_branch = keeping () => (string[n, m] same) {{ same = Identity (texts) }}>
}}"""
