"""Plots as SVG that can stand inside a page."""

import io
import re
import warnings
from collections.abc import Callable
from threading import Lock
from typing import Any

from .._arrays.validation import import_optional

_DRAWING = Lock()  # matplotlib's style and the warning filters belong to all threads


def draw(
    plot: Callable[..., object], *args: Any, size: tuple = (4.4, 4.2), **kwargs: Any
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
        plot(*args, ax=(ax := figure.subplots()), **kwargs)
        if legend := ax.get_legend():  # above the plot, where it can cover nothing
            legend.set(loc="lower left", bbox_to_anchor=(0, 1))
        figure.savefig(file, format="svg", bbox_inches="tight", pad_inches=0.03)
    # Drop the header, which holds URLs, and the group ids, which would repeat on a
    # page.
    header, _, body = file.getvalue().partition("</metadata>")
    (box,) = re.findall(r'viewBox="[^"]*"', header)
    return f"<svg {box}>" + re.sub(r'<g id="[^"]*"', "<g", body)
