"""What the displays share."""

from typing import Any, TypeAlias

from .._arrays.validation import import_optional

Axes: TypeAlias = Any  # matplotlib is optional


def get_axes(ax: Axes) -> Axes:
    if ax is not None:
        return ax
    pyplot = import_optional("matplotlib.pyplot", extra="plot")
    return pyplot.subplots(layout="constrained")[1]


def as_typed(name: object) -> str:
    """Keep matplotlib from reading `$` as mathematics, or `_name` as hidden."""
    text = str(name)
    if import_optional("matplotlib", extra="plot").rcParams["text.parse_math"]:
        text = text.replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def legend_entry(name: str | None, figure: str) -> str:
    return figure if name is None else f"{as_typed(name)} ({figure})"


def probability_label(kind: str, pos_label: Any) -> str:
    if kind == "top_label":
        return "Probability of the predicted class"
    if pos_label is None:
        return "Probability of the positive class"
    return f"Probability of class {as_typed(pos_label)}"
