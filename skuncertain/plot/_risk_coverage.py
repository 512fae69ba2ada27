"""The risk-coverage curve."""

from typing import Any, Self

import numpy as np

from .._model.description import describe
from .._predict import predict_all, review_measure
from .._typing import Array, Data, Estimator, Measure
from ..metrics._risk import aurc, risk_coverage_curve
from ._axes import Axes, get_axes, legend_entry


class RiskCoverageDisplay:
    """The error rate of the accepted rows, against the share that is accepted.

    A dashed line shows the oracle, which accepts every right row before any wrong one.
    Make one with :meth:`from_estimator` or :meth:`from_predictions`; its parameters
    are kept as attributes.

    Parameters
    ----------
    coverage, risk : ndarray of shape (n_thresholds,)
        As from :func:`skuncertain.metrics.risk_coverage_curve`.
    aurc : float
        The area under the curve.
    name : str, default=None
        Name in the legend.

    Attributes
    ----------
    line_ : matplotlib Line2D
    oracle_ : matplotlib Line2D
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
        self, *, coverage: Array, risk: Array, aurc: float, name: str | None = None
    ) -> None:
        self.coverage = coverage
        self.risk = risk
        self.aurc = aurc
        self.name = name

    def plot(self, ax: Axes = None, *, name: str | None = None, **kwargs: Any) -> Self:
        """Draw on `ax`, or on a new figure. `kwargs` style the curve."""
        self.ax_ = ax = get_axes(ax)
        self.figure_ = ax.figure
        if not any(line.get_label() == "Oracle" for line in ax.lines):
            ax.plot([], [], "k--", lw=1, label="Oracle")
        name = self.name if name is None else name
        style = {"label": legend_entry(name, f"AURC {self.aurc:.4f}")}
        if len(self.risk) <= 30:  # with many ties, show the points that can be chosen
            style["marker"] = "o"
        (self.line_,) = ax.plot(self.coverage, self.risk, **style | kwargs)

        accuracy = 1 - self.risk[-1]
        coverage = np.linspace(max(accuracy, 1e-9), 1, 50)
        (self.oracle_,) = ax.plot(
            [0, *coverage],
            [0, *1 - accuracy / coverage],
            "--",
            color=self.line_.get_color(),
            lw=1,
        )
        ax.set(xlabel="Share of rows accepted", ylabel="Error rate of accepted rows")
        ax.legend(loc="upper left")
        return self

    @classmethod
    def from_predictions(
        cls,
        y_true: Data,
        y_pred: Data,
        uncertainty: Data,
        *,
        sample_weight: Data = None,
        name: str | None = None,
        ax: Axes = None,
        **kwargs: Any,
    ) -> Self:
        """Plot predictions and uncertainties that you already have.

        Parameters
        ----------
        y_true, y_pred, uncertainty, sample_weight : array-like of shape (n_samples,)
            See :func:`skuncertain.metrics.risk_coverage_curve`.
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
        rows = y_true, y_pred, uncertainty
        coverage, risk, _ = risk_coverage_curve(*rows, sample_weight=sample_weight)
        area = aurc(*rows, sample_weight=sample_weight)
        display = cls(coverage=coverage, risk=risk, aurc=area, name=name)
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
            Options of :meth:`from_predictions`. `name` defaults to the classifier's.

        Returns
        -------
        display : RiskCoverageDisplay
        """
        result = predict_all(estimator, X, review_measure(estimator, measure))
        kwargs.setdefault("name", type(describe(estimator).final).__name__)
        return cls.from_predictions(y, result.labels, result.uncertainty, **kwargs)
