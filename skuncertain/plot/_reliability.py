"""The reliability diagram."""

from numbers import Real
from typing import Any, Self

import numpy as np
from scipy.stats import binom
from sklearn.utils import check_scalar

from .._arrays.validation import check_fraction, import_optional
from .._model.description import describe
from .._typing import Array, Classifier, Data
from ..metrics._bins import Bins, make_bins
from ..metrics._errors import mean_gap
from ..metrics._forecasts import one_forecast
from ..metrics._scorers import predict_with_labels
from ._axes import Axes, get_axes, legend_entry, probability_label

_STRIP = "_row_counts"
_BAND = "_chance"
_WIDTH = 2.5  # of a bar or a stem, in points
_FEW = "\N{MULTIPLICATION SIGN} too few rows to judge"
_MARKERS = "os^Dv"
_TOPS = np.outer([1e-4, 1e-3, 1e-2, 1e-1], [1, 1.5, 2, 3, 5]).ravel()


class ReliabilityDisplay:
    """A reliability diagram: observed frequency against stated probability.

    Rows are binned by probability, and each bin is a point. A calibrated model follows
    the diagonal. The pale bar at each point shows the range that chance alone would
    give a calibrated model, and the strip below counts the rows in each bin. A bin with
    few rows is drawn as a faint cross, apart from the curve.

    If all probabilities are small, the axes zoom in on them; for such a rare class, use
    `strategy="quantile"`. Pass the same `ax` again to compare models.

    Make one with :meth:`from_estimator` or :meth:`from_predictions`. The parameters are
    kept as attributes. Read more in the :doc:`User Guide </measuring>`.

    Parameters
    ----------
    prob_pred : ndarray of shape (n_occupied_bins,)
        Mean stated probability in each bin.
    prob_true : ndarray of shape (n_occupied_bins,)
        Observed frequency.
    counts : ndarray of shape (n_occupied_bins,)
        Number of rows; with fractional weights, the effective number.
    band : ndarray of shape (2, n_occupied_bins)
        The range of frequencies to expect from a calibrated model.
    ece : float
        Expected calibration error over these bins.
    kind : {"positive", "top_label"}
        Which probability is shown.
    pos_label : label, default=None
        The positive class.
    name : str, default=None
        Name in the legend.

    Attributes
    ----------
    line_ : matplotlib Line2D
        The curve. It holds every bin, with those of few rows masked.
    sparse_ : matplotlib Line2D
        The crosses for the bins with few rows.
    band_ : matplotlib PolyCollection
        The pale bars.
    counts_ : matplotlib LineCollection
        The vertical lines that count each bin's rows.
    ax_ : matplotlib Axes
    counts_ax_ : matplotlib Axes
        The strip inside `ax_` that holds `counts_`.
    figure_ : matplotlib Figure

    Examples
    --------
    >>> from skuncertain.plot import ReliabilityDisplay
    >>> display = ReliabilityDisplay.from_predictions([1, 1, 1, 0], [0.9] * 4)
    >>> display.prob_true
    array([0.75])
    """

    def __init__(
        self,
        *,
        prob_pred: Array,
        prob_true: Array,
        counts: Array,
        band: Array,
        ece: float,
        kind: str,
        pos_label: Any = None,
        name: str | None = None,
    ) -> None:
        self.prob_pred = prob_pred
        self.prob_true = prob_true
        self.counts = counts
        self.band = band
        self.ece = ece
        self.kind = kind
        self.pos_label = pos_label
        self.name = name

    def plot(
        self,
        ax: Axes = None,
        *,
        name: str | None = None,
        min_rows: float = 10,
        **kwargs: Any,
    ) -> Self:
        """Draw on `ax`, or on a new figure. See `from_predictions` for the options."""
        check_scalar(min_rows, "min_rows", Real, min_val=0)
        self.ax_ = ax = get_axes(ax)
        self.figure_ = ax.figure
        strips = [child for child in ax.child_axes if child.get_label() == _STRIP]
        self.counts_ax_ = strip = strips[0] if strips else _draw_frame(ax)

        few = np.rint(self.counts) < min_rows
        few &= not few.all()  # there would be no curve
        x, y = np.asarray(self.prob_pred), np.asarray(self.prob_true)
        label = legend_entry(self.name if name is None else name, f"ECE {self.ece:.3f}")
        marker = _MARKERS[len(strip.collections) % len(_MARKERS)]
        style = {"marker": marker, "label": label} | kwargs
        (self.line_,) = ax.plot(x, np.ma.masked_where(few, y), **style)
        color = self.line_.get_color()
        (self.sparse_,) = ax.plot(x[few], y[few], "x", color=color, ms=4, alpha=0.5)
        if few.any() and not any(text.get_text() == _FEW for text in ax.texts):
            ax.text(0.99, 0.25, _FEW, transform=ax.transAxes, ha="right", size="small")

        band = np.asarray(self.band)[:, ~few]
        self.band_ = _draw_bars(ax, x[~few], band, color)
        self.counts_ = strip.vlines(
            x, 0.5, self.counts, color=color, alpha=0.8, lw=_WIDTH
        )
        strip.set_ylim(0.5, max(strip.get_ylim()[1], 2 * self.counts.max()))
        _set_side_by_side(strip, strip.collections)
        _set_side_by_side(ax, [c for c in ax.collections if c.get_label() == _BAND])
        _show_up_to(ax, max(x.max(), y.max(), band.max()), is_first=not strips)

        ax.set_xlabel(probability_label(self.kind, self.pos_label))
        is_top = self.kind == "top_label"
        ax.set_ylabel("Accuracy" if is_top else "Observed frequency", y=0.6)
        ax.legend(loc="upper left", fontsize="small")
        return self

    @classmethod
    def from_predictions(
        cls,
        y_true: Data,
        y_proba: Data,
        *,
        n_bins: int = 10,
        strategy: str = "uniform",
        kind: str = "auto",
        labels: Data | None = None,
        pos_label: Any = None,
        sample_weight: Data | None = None,
        ignore_index: int = -100,
        confidence_level: float = 0.95,
        min_rows: float = 10,
        name: str | None = None,
        ax: Axes = None,
        **kwargs: Any,
    ) -> Self:
        """Plot true labels against probabilities.

        Parameters
        ----------
        y_true, y_proba, n_bins, strategy, kind, labels, pos_label : any
            See :func:`skuncertain.metrics.expected_calibration_error`. `kind` cannot be
            "classwise": plot one class at a time with "positive" and `pos_label`.
        sample_weight, ignore_index : any
            See the same function.
        confidence_level : float, default=0.95
            How often a calibrated model's bin falls inside its band.
        min_rows : float, default=10
            A bin with fewer rows is left off the curve, unless all are. It still counts
            in the ECE.
        name : str, default=None
            Name in the legend.
        ax : matplotlib Axes, default=None
            Where to draw; by default a new figure.
        **kwargs : dict
            Style of the curve, as for `matplotlib.pyplot.plot`.

        Returns
        -------
        display : ReliabilityDisplay
        """
        check_fraction(confidence_level, "confidence_level")
        forecast = one_forecast(
            y_true, y_proba, kind, labels, pos_label, sample_weight, ignore_index
        )
        bins = make_bins(forecast, n_bins, strategy)
        display = cls._from_bins(bins, confidence_level, name)
        return display.plot(ax, min_rows=min_rows, **kwargs)

    @classmethod
    def _from_bins(cls, bins: Bins, confidence_level: float, name: str | None) -> Self:
        size = np.rint(bins.size)
        return cls(
            prob_pred=bins.proba,
            prob_true=bins.frequency,
            counts=bins.size,
            band=np.array(binom.interval(confidence_level, size, bins.proba)) / size,
            ece=mean_gap(bins),
            kind=bins.forecast.kind,
            pos_label=bins.forecast.label,
            name=name,
        )

    @classmethod
    def from_estimator(
        cls, estimator: Classifier, X: Data, y: Data, **kwargs: Any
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
        **kwargs : dict
            Options of :meth:`from_predictions`. `name` defaults to the classifier's.

        Returns
        -------
        display : ReliabilityDisplay
        """
        y, proba, labels = predict_with_labels(estimator, X, y)
        kwargs.setdefault("name", type(describe(estimator).final).__name__)
        return cls.from_predictions(y, proba, labels=labels, **kwargs)


def _draw_frame(ax: Axes) -> Axes:
    """Draw the diagonal, and return a strip below the curves for the row counts."""
    ax.plot([0, 1], [0, 1], "k:", lw=1, label="Calibrated (bars: chance)")
    strip = ax.inset_axes((0, 0, 1, 0.19), sharex=ax, label=_STRIP)
    strip.set(yscale="log", ylim=(0.5, 10), ylabel="Rows")
    strip.yaxis.set_major_formatter("{x:,.0f}")
    strip.locator_params(axis="y", numticks=4)
    strip.tick_params(bottom=False, labelbottom=False, labelsize="small")
    strip.tick_params(which="minor", left=False, labelleft=False)
    return strip


def _draw_bars(ax: Axes, x: Array, band: Array, color: Any) -> Any:
    """Draw each bin's band as a bar of its own: filled areas would blend."""
    collections = import_optional("matplotlib.collections", extra="plot")
    ends = np.stack([np.column_stack([x, edge]) for edge in band], axis=1)
    bars = collections.PolyCollection(
        ends, closed=False, color=color, alpha=0.35, lw=_WIDTH, label=_BAND
    )
    return ax.add_collection(bars)


def _set_side_by_side(ax: Axes, collections: list[Any]) -> None:
    """Shift each model's bars a little, so that they do not overlap."""
    transforms = import_optional("matplotlib.transforms", extra="plot")
    for i, bars in enumerate(collections):
        inches = (i - (len(collections) - 1) / 2) * _WIDTH / 72
        shift = transforms.ScaledTranslation(inches, 0, ax.figure.dpi_scale_trans)
        bars.set_transform(ax.transData + shift)


def _show_up_to(ax: Axes, largest: float, *, is_first: bool) -> None:
    """Fit both axes to a round probability, without hiding an earlier curve."""
    top = next((top for top in _TOPS if largest <= top), 1)
    if is_first or top > ax.get_xlim()[1]:
        ax.set_yticks(np.linspace(0, top, 6))
        ax.set(xlim=(-0.02 * top, 1.02 * top), ylim=(-0.29 * top, 1.03 * top))
