"""A monitor's history and alarms."""

from copy import deepcopy
from textwrap import shorten
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from ..monitoring import Monitor
from ._axes import Axes, as_typed, get_axes

_MARKS = {"promise": "Xr", "error": "vr"}
_MARKS |= {"column": ".k", "decisions": "+k", "unfamiliar": "2k"}


class MonitorDisplay:
    """A plot of a monitor's history and alarms.

    Lines show rates, such as the error, for each period. Marks along the top show
    alarms: red for more errors or a broken promise, and black for a change that may be
    harmless. At most three promises are drawn, broken ones first, each with a dotted
    line at its limit.

    Make one with :meth:`from_monitor`. The parameters are kept as attributes. Read more
    in the :doc:`User Guide </monitoring>`.

    Parameters
    ----------
    history : dict of lists
        The `history_` of a :class:`~skuncertain.monitoring.Monitor`.
    alarms : list
        Its `alarms_`.
    limits : dict
        The limit of each promise, by its name in `history`.

    Attributes
    ----------
    lines_, marks_ : dict of matplotlib Line2D
        The lines by their name in `history`, and the marks by kind of alarm.
    ax_ : matplotlib Axes
    figure_ : matplotlib Figure

    See Also
    --------
    skuncertain.monitoring.Monitor : Keeps the history, and raises the alarms.
    """

    def __init__(self, *, history: dict, alarms: list, limits: dict) -> None:
        self.history, self.alarms, self.limits = history, alarms, limits

    @classmethod
    def from_monitor(cls, monitor: Monitor, ax: Axes = None, **kwargs: Any) -> Self:
        """Plot a fitted monitor's history so far. See `plot` for the options."""
        check_is_fitted(monitor)
        history, alarms = deepcopy(monitor.history_), list(monitor.alarms_)
        display = cls(history=history, alarms=alarms, limits=dict(monitor._limits))
        return display.plot(ax, **kwargs)

    def plot(self, ax: Axes = None, **kwargs: Any) -> Self:
        """Draw on `ax`, or on a new figure. `kwargs` style the lines."""
        self.ax_ = ax = get_axes(ax)
        self.figure_, self.lines_, self.marks_ = ax.figure, {}, dict[str, Any]()
        broken = {alarm.subject for alarm in self.alarms if alarm.kind == "promise"}
        promises = sorted(self.limits, key=lambda name: name not in broken)[:3]
        for name in ["error", "expected_error", "accepted", "unfamiliar", *promises]:
            values = np.array(self.history.get(name, []), float)
            if len(at := np.flatnonzero(~np.isnan(values))):
                label = name if "=" in name else name.replace("_", " ").capitalize()
                style = {"label": as_typed(label), "marker": "." * (len(at) < 60)}
                self.lines_[name] = line = ax.plot(at, values[at], **style | kwargs)[0]
                if name in promises:
                    ax.axhline(self.limits[name], color=line.get_color(), ls=":")
        place = {period: i for i, period in enumerate(self.history["period"])}
        for kind, mark in _MARKS.items():
            if alarms := [alarm for alarm in self.alarms if alarm.kind == kind]:
                names = {str(a.subject): 0 for a in alarms if a.subject is not None}
                label = f"{kind.title()} alarm: {', '.join(names)}".removesuffix(": ")
                # One mark serves all the alarms that would lie on it.
                lines = (place[alarm.period] for alarm in alarms)
                x = [*{line * 1000 // len(place): line for line in lines}.values()]
                y = 0.97 - len(self.marks_) / 25
                style = {"label": as_typed(shorten(label, 45, placeholder=" …"))}
                style["transform"] = ax.get_xaxis_transform()
                (self.marks_[kind],) = ax.plot(x, [y] * len(x), mark, **style)
        ticks = range(0, len(place), len(place) // 8 + 1)
        labels = [as_typed(self.history["period"][i]) for i in ticks]
        ax.set_xticks(ticks, [t.removesuffix(" 00:00:00") for t in labels], rotation=30)
        top = ax.get_ylim()[1] * (1 + 0.05 * len(self.marks_))
        ax.set(xlabel="Period", ylabel="Share of rows", ylim=(0, top))
        ax.set_yticks([tick for tick in ax.get_yticks() if tick <= min(top, 1.001)])
        if self.lines_:
            ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, fontsize=8)
        return self
