"""The uncertainty of right and wrong rows."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import numpy as np

from .._arrays.labels import as_labels
from .._arrays.validation import check_option
from .._model.description import Description, describe
from .._predict import predict_all, review_measure
from .._typing import Array, Data, Estimator, Measure
from ..metrics._forecasts import one_forecast
from ..metrics._risk import check_uncertainty, find_errors
from ._axes import Axes, as_typed, get_axes, probability_label
from ._review import is_thresholded, named_thresholds

_DASHES = ["--", ":", "-.", "-"]  # more thresholds than these go unnamed
_UNNAMED = {"color": "k", "lw": 0.8, "ls": "--"}
# Thresholds that no line can show, and what they accept.
_LARGEST = float(np.finfo(float).max)
_OFF_THE_AXIS = {-np.inf: "none", _LARGEST: "all familiar rows", np.inf: "all"}


class UncertaintyDisplay:
    """The uncertainty of right and wrong rows, as histograms or against probability.

    If the uncertainty is useful, wrong rows have more of it than right ones. In the
    scatter plot, a row high above others of the same probability is one on which the
    passes disagree. Black lines mark a `SelectiveClassifier`'s thresholds.

    Make one with :meth:`from_estimator` or :meth:`from_predictions`. The parameters are
    kept as attributes. Read more in the :doc:`User Guide </measuring>`.

    Parameters
    ----------
    uncertainty : ndarray of shape (n_samples,)
        Higher means less sure.
    probability : ndarray of shape (n_samples,)
        The probability of the positive class if there are two classes, and otherwise
        that of the predicted class.
    correct : ndarray of shape (n_samples,)
        Whether each prediction is right.
    pos_label : label, default=None
        The positive class, if there are two.
    name : str, default=None
        What to call the uncertainty on its axis.
    threshold : float or dict, default=None
        The largest uncertainty that is accepted, or several by name.

    Attributes
    ----------
    right_, wrong_ : matplotlib Artist
        The histogram or the points of the right rows, and of the wrong rows.
    thresholds_ : list of matplotlib Line2D
        One line for each threshold. The line is empty if its threshold accepts all
        rows, or none.
    ax_ : matplotlib Axes
    figure_ : matplotlib Figure

    Examples
    --------
    >>> from skuncertain.plot import UncertaintyDisplay
    >>> y, proba, uncertainty = [0, 1, 1], [0.1, 0.4, 0.8], [0.01, 0.2, 0.05]
    >>> UncertaintyDisplay.from_predictions(y, proba, uncertainty).correct
    array([ True, False,  True])
    """

    def __init__(
        self,
        *,
        uncertainty: Array,
        probability: Array,
        correct: Array,
        pos_label: Any = None,
        name: str | None = None,
        threshold: float | Mapping[str, float] | None = None,
    ) -> None:
        self.uncertainty = uncertainty
        self.probability = probability
        self.correct = correct
        self.pos_label = pos_label
        self.name = name
        self.threshold = threshold

    def plot(self, ax: Axes = None, *, kind: str = "histogram", **kwargs: Any) -> Self:
        """Draw a "histogram" or a "scatter" on `ax`. `kwargs` style both groups."""
        check_option(kind, "kind", ["histogram", "scatter"])
        self.ax_ = ax = get_axes(ax)
        self.figure_ = ax.figure
        # Unfamiliar rows, which are infinitely uncertain, stand just beyond the rest.
        finite = self.uncertainty[np.isfinite(self.uncertainty)]
        beyond = finite.max() + (np.ptp(finite) / 10 or 1) if len(finite) else 1
        self._shown = np.minimum(self.uncertainty, beyond)
        draw = self._histogram if kind == "histogram" else self._scatter

        def draw_group(rows: Array, word: str, color: str) -> Any:
            style = {"color": color, "label": f"{word} ({rows.sum():,})"} | kwargs
            return draw(rows, style)

        self.right_ = draw_group(self.correct, "Right", "C0")
        self.wrong_ = draw_group(~self.correct, "Wrong", "C1")
        name = "Uncertainty" if self.name is None else as_typed(self.name)
        if kind == "histogram":
            ax.set(xlabel=name, ylabel="Rows", yscale="log")
        else:
            shown = "top_label" if self.pos_label is None else "positive"
            ax.set(xlabel=probability_label(shown, self.pos_label), ylabel=name)
        self.thresholds_ = self._mark_thresholds(kind)
        if len(finite) < len(self.uncertainty):
            self._name_unfamiliar(kind, beyond)
        if kind == "histogram":
            ax.margins(y=0.1 + 0.1 * min(len(self.thresholds_), 4))  # for the legend
            ax.set_ylim(bottom=0.5)
        # Unfamiliar rows lie along the top of a scatter.
        is_top_free = kind == "histogram" or len(finite) == len(self.uncertainty)
        place = "upper right" if is_top_free else "center right"
        ax.legend(loc=place, fontsize="small", framealpha=0.95)
        return self

    def _mark_thresholds(self, kind: str) -> list[Any]:
        if self.threshold is None:
            return []
        if isinstance(self.threshold, Mapping):
            names = [f"Threshold, {as_typed(key)}" for key in self.threshold]
            values = list(self.threshold.values())
        else:
            names, values = ["Threshold"], [self.threshold]
        draw = self.ax_.axvline if kind == "histogram" else self.ax_.axhline
        are_named, lines = len(values) <= len(_DASHES), []
        for i, value in enumerate(values):
            style = _UNNAMED
            if are_named:
                limit = _OFF_THE_AXIS.get(value, f"up to {value:.3g}")
                label = f"{names[i]}: accept {limit}"
                style = style | {"lw": 1.5, "ls": _DASHES[i], "label": label}
            if value in _OFF_THE_AXIS:
                lines += self.ax_.plot([], [], **style | {"ls": "none"})
            else:
                lines.append(draw(value, **style))
        if not are_named:
            closed = values.count(-np.inf)
            note = f", of which {closed} accept none" if closed else ""
            self.ax_.plot([], [], **_UNNAMED, label=f"{len(values)} thresholds{note}")
        return lines

    def _name_unfamiliar(self, kind: str, position: float) -> None:
        ax = self.ax_
        write = partial(ax.text, s="Unfamiliar", fontsize="small")
        if kind == "histogram":
            along = ax.get_xaxis_transform()
            write(position, 0.02, transform=along, ha="right", rotation="vertical")
        else:
            write(0.01, position, transform=ax.get_yaxis_transform(), va="bottom")

    def _histogram(self, rows: Array, style: dict[str, Any]) -> Any:
        low, high = self._shown.min(), self._shown.max()
        edges = np.linspace(low, high if high - low > 1e-9 * abs(high) else low + 1, 31)
        counts = np.histogram(self._shown[rows], edges)[0]
        # The right rows are pale, so that the wrong ones keep their colour on top.
        defaults = {"fill": True, "alpha": 0.35 if rows is self.correct else 0.75}
        return self.ax_.stairs(counts, edges, **defaults | style)

    def _scatter(self, rows: Array, style: dict[str, Any]) -> Any:
        # Many points would bloat a vector file.
        defaults = {"s": 6, "alpha": 0.6, "rasterized": len(rows) > 5000}
        if "c" in style:
            del style["color"]
        x, y = self.probability[rows], self._shown[rows]
        return self.ax_.scatter(x, y, **defaults | style)

    @classmethod
    def from_predictions(
        cls,
        y_true: Data,
        y_proba: Data,
        uncertainty: Data,
        *,
        y_pred: Data | None = None,
        labels: Data | None = None,
        kind: str = "histogram",
        threshold: float | Mapping[str, float] | None = None,
        name: str | None = None,
        ax: Axes = None,
        **kwargs: Any,
    ) -> Self:
        """Plot uncertainties that you already have.

        Parameters
        ----------
        y_true, y_proba : array-like
            See :func:`skuncertain.metrics.expected_calibration_error`.
        uncertainty : array-like of shape (n_samples,)
            Higher means less sure.
        y_pred : array-like of shape (n_samples,), default=None
            Predicted labels; by default the most probable.
        labels : array-like of shape (n_classes,), default=None
            The label of each column of `y_proba`.
        kind : {"histogram", "scatter"}, default="histogram"
            Whether to count rows by uncertainty, or plot it against probability.
        threshold : float or dict, default=None
            The largest uncertainty that is accepted, or several by name, to mark.
        name : str, default=None
            What to call the uncertainty on its axis.
        ax : matplotlib Axes, default=None
            Where to draw; by default a new figure.
        **kwargs : dict
            Style, as for `matplotlib.pyplot.stairs` or `scatter`.

        Returns
        -------
        display : UncertaintyDisplay
        """
        y_true = as_labels(y_true, "y_true")
        shown = one_forecast(y_true, y_proba, "auto", labels, None, None)
        if y_pred is None:
            top = one_forecast(y_true, y_proba, "top_label", labels, None, None)
            correct = top.happened
        else:
            correct = ~find_errors(y_true, y_pred)
        display = cls(
            uncertainty=check_uncertainty(uncertainty, len(correct)),
            probability=shown.proba,
            correct=correct,
            pos_label=shown.label,
            name=name,
            threshold=threshold,
        )
        return display.plot(ax, kind=kind, **kwargs)

    @classmethod
    def from_estimator(
        cls,
        estimator: Estimator,
        X: Data,
        y: Data,
        *,
        measure: Measure = "auto",
        **kwargs: Any,
    ) -> Self:
        """Plot a fitted classifier on rows that it was not fitted on.

        Parameters
        ----------
        estimator : estimator
            A classifier, or a pipeline or a search that ends in one.
        X : array-like, sparse matrix, frame, dict or Dataset
            Rows in any form that it takes.
        y : array-like of shape (n_samples,)
            True labels.
        measure : str or callable, default="auto"
            As in :func:`skuncertain.predict_uncertainty`, but for a
            `SelectiveClassifier` "auto" is its own measure.
        **kwargs : dict
            Options of :meth:`from_predictions`. For a `SelectiveClassifier` that
            reviews by this measure, `threshold` defaults to its own. `kind="scatter"`
            is refused for a binary model that is not a sampler, because its uncertainty
            is then just a function of its probability.

        Returns
        -------
        display : UncertaintyDisplay
        """
        model, measure = describe(estimator), review_measure(estimator, measure)
        result = predict_all(estimator, X, measure, "UncertaintyDisplay")
        if is_thresholded(model, measure):
            kwargs.setdefault("threshold", named_thresholds(model.final))
            measure = model.final.measure_
            if measure == "review":
                measure = "expected_cost"
        if kwargs.get("kind") == "scatter" and len(result.classes) == 2:
            _check_scatter(model, measure)
        name = measure if isinstance(measure, str) else getattr(measure, "__name__", "")
        if name.isidentifier():
            kwargs.setdefault("name", name.replace("_", " ").capitalize())
        return cls.from_predictions(
            y,
            result.proba,
            result.uncertainty,
            y_pred=result.labels,
            labels=result.classes,
            **kwargs,
        )


def _check_scatter(model: Description, measure: Measure) -> None:
    """Refuse to plot a binary model's probability against a function of itself."""
    if not model.has_samples and measure not in model.measures:
        raise ValueError(
            "With two classes and one prediction for each row, the uncertainty is a "
            "function of the probability, so a scatter would show only that formula. "
            "Use kind='histogram', or wrap the net in MCDropoutClassifier or "
            "DeepEnsembleClassifier."
        )
