"""The risk-coverage curve."""

from typing import Any, Self

import numpy as np
from scipy.integrate import trapezoid

from .._arrays.answers import has_many
from .._arrays.labels import as_labels, columns_named, distinct, find_columns
from .._arrays.validation import check_weights
from .._model.description import describe
from .._predict import predict_for_review, review_measure
from .._typing import Array, Data, Estimator, Measure
from ..metrics._risk import aurc, find_errors, risk_coverage_curve
from ._axes import Axes, as_typed, get_axes, legend_entry
from ._review import is_thresholded, promised_rate, review_order

_NOISY_SHARE = 0.05  # up to here, a few rows can take the error rate anywhere


class RiskCoverageDisplay:
    """The error rate of the accepted rows, against the share that is accepted.

    Use it to see how much review lowers the error. A dashed line shows the oracle: the
    best possible ranking, which accepts every right row before any wrong one. For a
    `SelectiveClassifier`, a diamond marks the share that it accepts and their error
    rate, and a horizontal line marks its promise. The curve is noisy over the surest 5%
    of rows, so that part does not affect the axis limits.

    Make one with :meth:`from_estimator` or :meth:`from_predictions`. The parameters are
    kept as attributes. Read more in the :doc:`User Guide </measuring>`.

    Parameters
    ----------
    coverage, risk : ndarray of shape (n_thresholds,)
        As from :func:`skuncertain.metrics.risk_coverage_curve`.
    aurc : float
        The area under the curve.
    name : str, default=None
        Name in the legend.
    operating_point : tuple of two floats, default=None
        The share of rows that a model accepts, and their error rate: NaN for no rows.
    max_error : float, default=None
        The error rate that the model promises not to exceed.
    miss_label : label, default=None
        If given, all these rates are miss rates of this class, and there is no oracle.

    Attributes
    ----------
    line_ : matplotlib Line2D
    oracle_ : matplotlib Line2D or None
    operating_point_ : matplotlib Line2D or None
    max_error_ : matplotlib Line2D or None
    ax_ : matplotlib Axes
    figure_ : matplotlib Figure

    Examples
    --------
    >>> from skuncertain.plot import RiskCoverageDisplay
    >>> display = RiskCoverageDisplay.from_predictions([0, 1], [0, 0], [0.1, 0.4])
    >>> display.risk
    array([0. , 0.5])
    """

    def __init__(
        self,
        *,
        coverage: Array,
        risk: Array,
        aurc: float,
        name: str | None = None,
        operating_point: tuple[float, float] | None = None,
        max_error: float | None = None,
        miss_label: Any = None,
    ) -> None:
        self.coverage = coverage
        self.risk = risk
        self.aurc = aurc
        self.name = name
        self.operating_point = operating_point
        self.max_error = max_error
        self.miss_label = miss_label

    def plot(self, ax: Axes = None, *, name: str | None = None, **kwargs: Any) -> Self:
        """Draw on `ax`, or on a new figure. `kwargs` style the curve."""
        self.ax_ = ax = get_axes(ax)
        self.figure_ = ax.figure
        is_error = self.miss_label is None
        if is_error and not any(line.get_label() == "Oracle" for line in ax.lines):
            ax.plot([], [], "k--", lw=1, label="Oracle")
        name = self.name if name is None else name
        area = f"{'AURC' if is_error else 'Area'} {self.aurc:.4f}"
        style = {"label": legend_entry(name, area)}
        if len(self.risk) <= 30:  # with many ties, show the points that can be chosen
            style["marker"] = "o"
        # The axes scale to the points that a line is created with.
        points = np.array([self.coverage, self.risk])
        (self.line_,) = ax.plot(*points[:, points[0] > _NOISY_SHARE], **style | kwargs)
        self.line_.set_data(*points)

        color = self.line_.get_color()
        self.oracle_, rate = None, f"Miss rate of class {as_typed(self.miss_label)}"
        if is_error:
            accuracy, rate = 1 - self.risk[-1], "Error rate of accepted rows"
            coverage = np.linspace(max(accuracy, 1e-9), 1, 50)
            oracle = [0, *coverage], [0, *(1 - accuracy / coverage)]
            (self.oracle_,) = ax.plot(*oracle, "--", color=color, lw=1)
        self._mark_review(color, "wrong" if is_error else "missed")
        ax.set(xlabel="Share of rows accepted", ylabel=rate)
        # As a rule the upper left is empty, but not if the surest rows are often wrong.
        share, error = self.operating_point or (1, 0)
        is_taken = share < 0.8 and error > np.mean(ax.get_ylim())
        place = "best" if is_taken else "upper left"
        n_entries = len(ax.legend(loc=place, fontsize="small").texts)
        if n_entries > 4:  # a long legend needs room above the curves
            ax.update_datalim([(0, min(self.risk[-1] * (0.7 + 0.1 * n_entries), 1))])
            ax.autoscale_view()
        return self

    def _mark_review(self, color: Any, fault: str) -> None:
        self.operating_point_ = self.max_error_ = None
        if self.operating_point is not None:
            share, error = self.operating_point
            result = f"{share:.1%} accepted, {error:.1%} {fault}"
            if not share:
                error, result = 0, "none accepted"
            style = {"color": color, "mec": "k", "ms": 8, "zorder": 3}
            (self.operating_point_,) = self.ax_.plot(
                share, error, "D", label=f"Threshold: {result}", **style
            )
        if self.max_error is not None:
            label = f"Promise: at most {100 * self.max_error:.3g}% {fault}"
            self.max_error_ = self.ax_.axhline(
                self.max_error, color=color, ls=":", label=label
            )

    @classmethod
    def from_predictions(
        cls,
        y_true: Data,
        y_pred: Data,
        uncertainty: Data,
        *,
        sample_weight: Data | None = None,
        accepted: Data | None = None,
        max_error: float | None = None,
        miss_label: Any = None,
        name: str | None = None,
        ax: Axes = None,
        **kwargs: Any,
    ) -> Self:
        """Plot predictions and uncertainties that you already have.

        Parameters
        ----------
        y_true, y_pred, uncertainty, sample_weight : array-like of shape (n_samples,)
            See :func:`skuncertain.metrics.risk_coverage_curve`.
        accepted : array-like of shape (n_samples,), default=None
            Whether each row is accepted, to mark their share and error rate.
        max_error : float, default=None
            A promised rate, to draw as a line.
        miss_label : label, default=None
            Plot this class's miss rate in place of the error rate. That is the share of
            the class's rows that are accepted with another label.
        name : str, default=None
            Name in the legend.
        ax : matplotlib Axes, default=None
            Where to draw; by default a new figure.
        **kwargs : dict
            Style of the curve, as for `matplotlib.pyplot.plot`.

        Returns
        -------
        display : RiskCoverageDisplay
        """
        wrong, of_class = find_errors(y_true, y_pred), None
        weights = check_weights(sample_weight, len(wrong))
        if miss_label is not None:
            true = as_labels(y_true)
            classes = distinct(true[weights > 0])
            (column,) = columns_named([miss_label], classes, "miss_label")
            of_class = find_columns(true, classes) == column
            wrong &= of_class
        rows = wrong, np.zeros_like(wrong), uncertainty
        coverage, risk, _ = risk_coverage_curve(*rows, sample_weight=weights)
        if of_class is None:
            area = aurc(*rows, sample_weight=weights)
        else:
            risk = risk * coverage / np.average(of_class, weights=weights)
            area = float(trapezoid(np.r_[0, risk], np.r_[0, coverage]))
        point = None
        if accepted is not None:
            point = _operating_point(wrong, accepted, weights, of_class)
        display = cls(
            coverage=coverage,
            risk=risk,
            aurc=area,
            name=name,
            operating_point=point,
            max_error=max_error,
            miss_label=miss_label,
        )
        return display.plot(ax, **kwargs)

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
        estimator, X, y, measure : any
            See :meth:`UncertaintyDisplay.from_estimator`.
        **kwargs : dict
            Options of :meth:`from_predictions`. `name` defaults to the classifier's
            class name. For a `SelectiveClassifier` that reviews by this measure,
            `accepted` and `max_error` default to its own. Its accepted rows are then
            ranked first, so that the curve passes through the diamond.

        Returns
        -------
        display : RiskCoverageDisplay
        """
        model, measure = describe(estimator), review_measure(estimator, measure)
        if has_many(y) and kwargs.get("miss_label") is not None:
            raise TypeError("miss_label takes only models with one label a row.")
        y, predicted, order, scores = predict_for_review(estimator, X, y, measure)
        kwargs.setdefault("name", type(model.final).__name__)
        if is_thresholded(model, measure):
            order = review_order(order, scores["accepted"])
            kwargs.setdefault("accepted", scores["accepted"])
            limit = promised_rate(model.final, kwargs.get("miss_label"))
            kwargs.setdefault("max_error", limit)
        return cls.from_predictions(y, predicted, order, **kwargs)


def _operating_point(
    wrong: Array, accepted: Data, weights: Array, of_class: Array | None
) -> tuple[float, float]:
    """Return the share of rows that is accepted, and the error or miss rate."""
    mask = as_labels(accepted, "accepted")
    if mask.shape != wrong.shape or not np.isin(mask, [0, 1]).all():
        raise ValueError(
            f"accepted must be True or False for each of {len(wrong)} rows."
        )
    kept = weights * mask.astype(bool)
    total = kept.sum() if of_class is None else weights @ of_class
    error = kept @ wrong / total if total else np.nan
    return float(kept.sum() / weights.sum()), float(error)
