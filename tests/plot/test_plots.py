import io
import sys

import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.calibration import calibration_curve
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skuncertain import MCDropoutClassifier, metrics, predict_uncertainty
from skuncertain.plot import ReliabilityDisplay, RiskCoverageDisplay, UncertaintyDisplay
from tests import toys

DISPLAYS = [ReliabilityDisplay, RiskCoverageDisplay, UncertaintyDisplay]


def fitted(names):
    X, y = toys.blobs(n_classes=len(names))
    y = np.array(names)[y]
    sampler = MCDropoutClassifier(toys.net(module__n_out=len(names)))
    return make_pipeline(StandardScaler(), sampler).fit(X, y), X, y


def drawn_text(figure):
    svg = io.StringIO()
    with pyplot.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg")
    return svg.getvalue()


def test_reliability_curve_is_scikit_learns():
    model, X, y = fitted(["a", "b"])
    display = ReliabilityDisplay.from_estimator(model, X, y, color="red")
    true, stated = calibration_curve(
        y == "b", model.predict_proba(X)[:, 1], n_bins=10, strategy="uniform"
    )
    assert_allclose(display.line_.get_data(), [stated, true])
    assert display.counts.sum() == len(y)
    assert display.line_.get_color() == "red"


def test_two_models_share_one_frame():
    model, X, y = fitted(["a", "b", "c"])
    first = ReliabilityDisplay.from_estimator(model, X, y)
    second = ReliabilityDisplay.from_predictions(
        y, np.full((len(y), 3), 1 / 3), name="flat", ax=first.ax_
    )
    assert second.counts_ax_ is first.counts_ax_
    ece = metrics.expected_calibration_error(y, model.predict_proba(X))
    legend = [text.get_text() for text in first.ax_.get_legend().texts]
    assert legend[1:] == [f"MCDropoutClassifier (ECE {ece:.3f})", "flat (ECE 0.000)"]


def test_band_holds_a_calibrated_model():
    rng = np.random.default_rng(0)
    proba = rng.random(100_000)
    display = ReliabilityDisplay.from_predictions(
        rng.random(len(proba)) < proba, proba, n_bins=500, confidence_level=0.8
    )
    low, high = display.band
    assert (
        0.78 < np.mean((low <= display.prob_true) & (display.prob_true <= high)) < 0.9
    )


@pytest.mark.parametrize("names", [["a", "b"], ["a", "b", "c"]])
def test_uncertainty_splits_right_from_wrong(names):
    model, X, y = fitted(names)
    wrong, proba = model.predict(X) != y, model.predict_proba(X)
    uncertainty = predict_uncertainty(model, X)
    display = UncertaintyDisplay.from_estimator(model, X, y, kind="scatter")
    shown = proba[:, 1] if len(names) == 2 else proba.max(axis=1)
    assert_allclose(display.wrong_.get_offsets().T, [shown[wrong], uncertainty[wrong]])
    assert display.ax_.get_ylabel() == "Variance"
    display = UncertaintyDisplay.from_predictions(y, proba, uncertainty)
    assert_array_equal(display.correct, ~wrong)
    assert display.wrong_.get_data().values.sum() == wrong.sum()


def test_oracle_is_the_curve_of_a_perfect_ranking():
    wrong = np.arange(1000) >= 700
    display = RiskCoverageDisplay.from_predictions([0] * 1000, wrong, np.arange(1000))
    oracle = np.interp(display.coverage, *display.oracle_.get_data())
    assert_allclose(display.line_.get_ydata(), oracle, atol=1e-4)


@pytest.mark.parametrize("name", ["_hidden", "$5 to $10", r"a\$b", "$^$"])
def test_text_appears_as_typed(name):
    model, X, y = fitted(["!", name])
    for display in DISPLAYS:
        figure = display.from_estimator(model, X, y, name=name + "!").figure_
        assert name + "!" in drawn_text(figure)
    for figure in [
        ReliabilityDisplay.from_estimator(model, X, y).figure_,
        UncertaintyDisplay.from_estimator(model, X, y, kind="scatter").figure_,
    ]:
        assert f"class {name}" in drawn_text(figure).replace("  ", " ")


def test_missing_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"skuncertain\[plot\]"):
        ReliabilityDisplay.from_predictions([0, 1], [0.2, 0.7])


def test_uncertainties_that_differ_by_rounding_and_styles_by_any_name():
    display = UncertaintyDisplay.from_predictions([0, 1], [0.2, 0.3], [0.3, 0.1 + 0.2])
    assert display.wrong_.get_data().values.sum() == 1
    assert display.plot(kind="scatter", c="k", linewidth=2).wrong_.get_linewidth() == 2


def test_a_bin_of_few_rows_is_off_the_curve_and_in_the_figures():
    y, proba = [0] * 20 + [1] * 22, [0.25] * 20 + [0.55] * 2 + [0.75] * 20
    display = ReliabilityDisplay.from_predictions(y, proba)
    assert_array_equal(display.line_.get_xydata()[:, 1], [0, np.nan, 1])
    assert_allclose(display.sparse_.get_xydata(), [[0.55, 1]])
    bars = [path.vertices[:, 1] for path in display.band_.get_paths()]
    assert_allclose(bars, display.band.T[[0, 2]])
    assert_array_equal(display.counts, [20, 2, 20])
    assert display.ece == metrics.expected_calibration_error(y, proba)
    for min_rows in [2, 100]:  # enough for every bin, or for none
        display = ReliabilityDisplay.from_predictions(y, proba, min_rows=min_rows)
        assert_array_equal(display.line_.get_xydata()[:, 1], [0, 1, 1])


def test_axes_close_in_on_a_rare_class_and_hide_no_curve():
    rng = np.random.default_rng(0)
    proba = rng.uniform(0, 0.04, 20_000)
    y = rng.random(len(proba)) < proba
    rare = ReliabilityDisplay.from_predictions(y, proba, strategy="quantile")
    ax = rare.ax_
    assert rare.band.max() < ax.get_ylim()[1] < 0.06
    ReliabilityDisplay.from_predictions(y, proba * 20, ax=ax)
    rare.plot(ax)
    assert ax.get_xlim()[1] > 1


def test_like_bins_of_four_models_stand_side_by_side():
    first = ReliabilityDisplay.from_predictions([0, 1], [0.5, 0.5])
    displays = [first] + [
        ReliabilityDisplay.from_predictions([0, 1], [0.5, 0.5], ax=first.ax_)
        for _ in range(3)
    ]
    assert len({display.line_.get_marker() for display in displays}) == 4
    for bars in [d.band_ for d in displays], [d.counts_ for d in displays]:
        pixels = [bar.get_transform().transform((0.5, 1))[0] for bar in bars]
        width = bars[0].get_linewidth()[0] * first.figure_.dpi / 72
        assert_allclose(np.diff(pixels), width)


def test_one_wrong_surest_row_does_not_stretch_the_axis():
    wrong = (np.arange(1000) >= 950) | (np.arange(1000) == 0)
    display = RiskCoverageDisplay.from_predictions([0] * 1000, wrong, np.arange(1000))
    assert display.line_.get_ydata()[0] == 1
    assert 0.051 < display.ax_.get_ylim()[1] < 0.06
    RiskCoverageDisplay.from_predictions([0, 0], [0, 1], [1, 2], ax=display.ax_)
    assert display.ax_.get_ylim()[1] > 0.5
