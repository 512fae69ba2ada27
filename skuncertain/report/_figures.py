"""The page's plots, as SVG that can stand inside it."""

import io
import re
import warnings
from collections.abc import Callable
from threading import Lock
from typing import Any

import numpy as np

from .. import plot
from .._arrays.validation import import_optional
from ..metrics._bins import make_bins
from ..plot._review import promised_rate, review_order
from ..selective._promises import has_class
from ._evidence import Sample

_DRAWING = Lock()  # matplotlib's style and the warning filters belong to all threads


def draw_sample(sample: Sample) -> dict[str, Any]:
    """Return the reliability diagram, and the curves of errors and of misses."""
    batch, rows, name = sample.batch, sample.rows, "This model"
    bins = make_bins(sample.forecast(np.arange(batch.n_rows)), 10, "quantile")
    reliability = plot.ReliabilityDisplay._from_bins(bins, 0.95, None)

    def curve(true: Any, predicted: Any, label: Any = None, **options: Any) -> str:
        order = rows.uncertainty
        if batch.review is not None:
            order = review_order(order, batch.accepted)
            options["max_error"] = promised_rate(batch.review, label)
            options["accepted"] = batch.accepted
        options |= {"sample_weight": sample.evidence.weights, "label": name}
        return draw(
            plot.RiskCoverageDisplay.from_predictions, true, predicted, order, **options
        )

    curves = [(None, curve(rows.wrong, np.zeros_like(rows.wrong)))]
    missed = [
        (p.label, has_class(rows.true, p.column), has_class(rows.predicted, p.column))
        for p in batch.promises
        if p.name == "max_miss"
        and has_class(rows.true, p.column)[batch.has_label].any()
    ]
    for label, *masks in missed if len(missed) <= 3 else []:
        true, said = (np.where(mask, str(label), f"not {label}") for mask in masks)
        curves.append((label, curve(true, said, label, miss_label=str(label))))
    return {"reliability": draw(reliability.plot, label=name), "curves": curves}


def draw(
    display: Callable[..., object], *args: Any, size: tuple = (4.4, 4.2), **kwargs: Any
) -> str:
    """Call a display on a figure that pyplot never sees, in the default style."""
    style = import_optional("matplotlib.style", extra="report")
    figures = import_optional("matplotlib.figure", extra="report")
    # The browser draws the text, so glyphs that matplotlib's fonts lack do not matter.
    with (
        _DRAWING,
        style.context(["default", {"svg.fonttype": "none"}]),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does")
        figure, file = figures.Figure(size, layout="constrained"), io.StringIO()
        display(*args, ax=(ax := figure.subplots()), **kwargs)
        if legend := ax.get_legend():  # above the plot, where it can cover nothing
            legend.set(loc="lower left", bbox_to_anchor=(0, 1))
        figure.savefig(file, format="svg", bbox_inches="tight", pad_inches=0.03)
    # Drop the header, which holds URLs, and the group ids, which would repeat on a
    # page.
    header, _, body = file.getvalue().partition("</metadata>")
    (box,) = re.findall(r'viewBox="[^"]*"', header)
    return f"<svg {box}>" + re.sub(r'<g id="[^"]*"', "<g", body)
