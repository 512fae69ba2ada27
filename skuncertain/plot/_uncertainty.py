"""The uncertainty of right and wrong rows."""

from typing import Any, Self

import numpy as np

from .._arrays.validation import check_option
from .._model.description import describe
from .._predict import predict_all, review_measure
from .._typing import Array, Data, Estimator, Measure
from ..metrics._forecasts import one_forecast
from ..metrics._risk import check_uncertainty, find_errors
from ._axes import Axes, as_typed, get_axes, probability_label


class UncertaintyDisplay:
    """The uncertainty of right and wrong rows, as histograms or against probability.

    In the scatter, a row high above its neighbours is confident on average, but its
    passes disagree. Make one with :meth:`from_estimator` or :meth:`from_predictions`;
    its parameters are kept as attributes.

    Parameters
    ----------
    uncertainty : ndarray of shape (n_samples,)
        Higher means less sure.
    probability : ndarray of shape (n_samples,)
        Of the positive class if there are two, else of the predicted class.
    correct : ndarray of shape (n_samples,)
        Whether each prediction is right.
    pos_label : label, default=None
        The positive class, if there are two.
    name : str, default=None
        What to call the uncertainty on its axis.

    Attributes
    ----------
    right_ : matplotlib Artist
    wrong_ : matplotlib Artist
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
    ) -> None:
        self.uncertainty = uncertainty
        self.probability = probability
        self.correct = correct
        self.pos_label = pos_label
        self.name = name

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
        self.right_, self.wrong_ = (
            draw(rows, {"color": color, "label": f"{word} ({rows.sum():,})"} | kwargs)
            for rows, word, color in [
                (self.correct, "Right", "C0"),
                (~self.correct, "Wrong", "C1"),
            ]
        )
        name = "Uncertainty" if self.name is None else as_typed(self.name)
        if kind == "histogram":
            ax.set(xlabel=name, ylabel="Rows", yscale="log")
            ax.set_ylim(bottom=0.5)
        else:
            shown = "top_label" if self.pos_label is None else "positive"
            ax.set(xlabel=probability_label(shown, self.pos_label), ylabel=name)
        ax.legend(loc="upper right")
        return self

    def _histogram(self, rows: Array, style: dict[str, Any]) -> Any:
        low, high = self._shown.min(), self._shown.max()
        edges = np.linspace(low, high if high - low > 1e-9 * abs(high) else low + 1, 31)
        counts = np.histogram(self._shown[rows], edges)[0]
        return self.ax_.stairs(counts, edges, **{"fill": True, "alpha": 0.55} | style)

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
        y_pred: Data = None,
        labels: Data = None,
        kind: str = "histogram",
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
            Options of :meth:`from_predictions`.

        Returns
        -------
        display : UncertaintyDisplay
        """
        measure = review_measure(estimator, measure)
        result = predict_all(estimator, X, measure)
        if measure == "review":
            measure = describe(estimator).final.measure_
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
