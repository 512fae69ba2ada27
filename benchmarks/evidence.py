"""Promises and the monitor on groups, and on labels from review and an audit."""

import sys
import warnings
from copy import deepcopy

import numpy as np
from common import show, use_one_thread
from scipy.special import expit
from scipy.stats import norm
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression

from skuncertain import SelectiveClassifier
from skuncertain.monitoring import Monitor

STATED = LogisticRegression().fit([[-1], [1]], [0, 1])
STATED.coef_, STATED.intercept_ = np.ones((1, 1)), np.zeros(1)  # X is the logit
GRID = 4.5 * norm.ppf(np.linspace(0, 1, 50_001)[1:-1, None])
MISS = "max_miss={1: 0.05}"


def draw(rng, sizes, correlation=0, shift=0, centre=0):
    """Both the logit and the label's noise have this correlation within a group."""
    groups = np.arange(len(sizes)).repeat(sizes)
    shared, own = rng.normal(size=(2, len(sizes))), rng.normal(size=(2, len(groups)))
    noise = correlation**0.5 * shared[:, groups] + (1 - correlation) ** 0.5 * own
    logits = 4.5 * noise[0] + centre
    return logits[:, None], 1 * (norm.cdf(noise[1]) < expit(logits + shift)), groups


def review(**terms):
    return SelectiveClassifier(FrozenEstimator(STATED), **terms)


def promises(n_runs=1000):
    rng, result = np.random.default_rng(0), {}
    designs = [(200, 10, 0.5), (200, 10, 0.9), (200, 20, 1), (200, None, 0.9)]
    for n_groups, size, correlation in [*designs, (100, 10, 0.5), (1000, 1, 0)]:
        found = {"groups": [], "rows": [], "one row": []}
        for seed in range(n_runs):
            unequal = np.ceil(rng.pareto(1.2, n_groups)).clip(1, 200).astype(int)
            sizes = np.full(n_groups, size) if size else unequal
            X, y, groups = draw(rng, sizes, correlation)
            X = X + rng.normal(0, 1e-6, X.shape)  # so that no rows are copies
            one = sizes.cumsum() - 1
            model = review(max_error=0.05, random_state=seed)
            for name, rows, options in [
                ("groups", slice(None), {"groups": groups}),
                ("rows", slice(None), {}),
                ("one row", one, {}),
            ]:
                accepted = model.fit(X[rows], y[rows], **options).accept(GRID)
                errors = expit(-abs(GRID[accepted]))
                found[name].append((accepted.mean(), errors.sum() > 0.05 * len(errors)))
        result[n_groups, size or "unequal", correlation] = {
            f"{name}: {figure}": value
            for name, runs in found.items()
            for figure, value in zip(
                ["accepted", "broken"], np.mean(runs, 0), strict=True
            )
        }
    show("A promise of 5% error, by groups, their size and correlation", result)


def at_the_limit():
    """Return a model whose true miss rate is just its promise of 5%."""
    rng = np.random.default_rng(0)
    model = review(max_miss={1: 0.05}).fit(*draw(rng, [1] * 5000, centre=-3)[:2])
    yes = expit(GRID[:, 0] - 3)
    model.threshold_[0] = yes[np.searchsorted(yes.cumsum() / yes.sum(), 0.05)]
    return model


def labels(rng, model, X, y, way):
    is_audited = rng.random(len(y)) < 0.05
    has_label = {
        "all": True,
        "audit": is_audited,
        "both": is_audited | ~model.accept(X),
    }
    return np.where(has_label[way], y, np.nan)


def false_alarms(n_runs=200):
    rng, model, result = np.random.default_rng(0), at_the_limit(), {}
    designs = [(1, 0, "both"), (10, 0.5, "all"), (10, 1, "all"), (10, 0.9, "both")]
    for size, correlation, way in designs:
        n_false, sizes = 0, np.full(2000 // size, size)
        for _ in range(n_runs):
            X, y, groups = draw(rng, sizes, correlation, centre=-3)
            monitor = Monitor(model).fit(X, y, groups=groups if size > 1 else None)
            for _ in range(52):
                X, y, groups = draw(rng, sizes, correlation, centre=-3)
                y = labels(rng, model, X, y, way)
                monitor.update(X, y, groups=groups if size > 1 else None)
            n_false += bool(monitor.alarms_)
        result[size, correlation, way] = {"years with an alarm": n_false / n_runs}
    show("52 weeks of 2,000 rows, by size of group, correlation and labels", result)


def delays(n_runs=300):
    """Return the weeks to each alarm after a shift, and the rates in the history."""
    rng, model, shift = np.random.default_rng(0), at_the_limit(), 1.2
    weeks, rates = {}, {}
    for _ in range(n_runs):
        fitted = Monitor(model, columns=[]).fit(*draw(rng, [1] * 10_000, centre=-3)[:2])
        monitors = {way: deepcopy(fitted) for way in ("both", "audit")}
        for week in range(40):
            X, y, _ = draw(rng, np.ones(2000, int), shift=shift, centre=-3)
            for way, monitor in monitors.items():
                given = labels(np.random.default_rng([week, y.sum()]), model, X, y, way)
                monitor.update(X, given)
        for way, monitor in monitors.items():
            for kind, name in [("promise", MISS), ("error", "error")]:
                found = [a.period + 1 for a in monitor.alarms_ if a.kind == kind]
                weeks.setdefault((kind, way), []).append(min(found, default=41))
                rates.setdefault((kind, way), []).extend(monitor.history_[name])
    X = GRID - 3
    yes, said = expit(X[:, 0] + shift), model.predict(X) == 1
    truth = {"promise": yes @ (model.accept(X) & ~said) / yes.sum()}
    truth["error"] = np.where(said, 1 - yes, yes).mean()
    result = {
        key: {"mean weeks": np.mean(weeks[key]), "true rate": truth[key[0]]}
        | {"mean rate": np.nanmean(found), "its spread": np.nanstd(found)}
        for key, found in rates.items()
    }
    show(f"After a shift, with {1 - model.accept(X).mean():.0%} reviewed", result, 4)


if __name__ == "__main__":
    use_one_thread()
    warnings.simplefilter("ignore")
    for part in (promises, false_alarms, delays):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
