"""What labelled rows say about a model, with confidence intervals."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import stats
from scipy.special import betaincinv

from .._arrays.validation import FEWEST_STORED
from .._typing import Array
from ..metrics import calibration_error_interval, debiased_calibration_error
from ..selective._promises import Outcomes, Promise

FEWEST_ROWS = 30  # for the intervals that are approximate
POOLED = object()  # stands for the name of the small subgroups, together


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def share(count: int, n_rows: int, risk: float = 0.05) -> Estimate:
    """Return a share with its exact (Clopper-Pearson) interval."""
    rest = n_rows - count
    low = betaincinv(count, rest + 1, risk / 2) if count else 0
    high = betaincinv(count + 1, rest, 1 - risk / 2) if rest else 1
    return Estimate(count / n_rows if n_rows else np.nan, low, high)


def measure(columns: Mapping[str, Array], rows: Array) -> dict[str, Any]:
    """Return the report's metrics for these rows, omitting any that need more rows."""
    part, n = {name: values[rows] for name, values in columns.items()}, len(rows)
    shares = {"accuracy", "accepted", "unfamiliar"} & set(part)
    found: dict[str, Any] = {"n": n} | {k: share(part[k].sum(), n) for k in shares}
    if "accepted" in part:
        wrong = ~part["accuracy"][part["accepted"]]
        found["error"] = share(wrong.sum(), len(wrong))
    if n >= FEWEST_ROWS:
        mean = part["loss"].mean()
        margin = stats.t.isf(0.025, n - 1) * part["loss"].std(ddof=1) / np.sqrt(n)
        found["log_loss"] = Estimate(mean, max(mean - margin, 0), mean + margin)
        forecast = part["happened"], part["stated"]
        # In bins of only a few rows, chance would hide even a large error.
        options: Any = {"pos_label": True, "n_bins": min(n // FEWEST_ROWS, 10)}
        found["calibration"] = Estimate(
            debiased_calibration_error(*forecast, **options),
            *calibration_error_interval(*forecast, **options),
        )
    return found


def split(names: list[Any]) -> dict[Any, Array]:
    """Return each subgroup's rows, largest first. Small ones are pooled, and come last.

    A figure for a very few rows would give away their labels, so the pool grows until
    it has enough.
    """
    groups: dict[Any, list[int]] = {}
    for row, name in enumerate(names):
        groups.setdefault(name, []).append(row)
    order = sorted(groups, key=lambda name: (-len(groups[name]), str(name)))
    pool: list[int] = []
    while (
        len(groups) > 1
        and order
        and (len(groups[order[-1]]) < FEWEST_ROWS or 0 < len(pool) < FEWEST_STORED)
    ):
        pool += groups[order.pop()]
    named = {name: np.array(groups[name]) for name in order}
    return named | {POOLED: np.sort(pool)} if pool else named


def judge(
    promises: list[Promise], seen: Outcomes, accepted: Array, groups: dict[Any, Array]
) -> list[dict[str, Any]]:
    """Judge each promise in each subgroup, and return the worst first."""
    parts = {name: (seen.take(rows), accepted[rows]) for name, rows in groups.items()}
    counts = [(p, name, *p.count(*parts[name])) for name in parts for p in promises]
    risk = 0.05 / max(sum(n > 0 for _, _, n, _ in counts), 1)  # Bonferroni
    checks: list[dict[str, Any]] = []
    for promise, name, n, errors in counts:
        rate = share(errors, n, risk)
        verdict = "kept" if rate.high <= promise.limit else "open"
        verdict = "broken" if rate.low > promise.limit else verdict
        subject = {"promise": promise, "subgroup": name, "n": n, "errors": errors}
        checks.append(subject | {"rate": rate, "verdict": verdict})
    checks.sort(key=lambda check: -check["rate"].low / check["promise"].limit)
    return sorted(checks, key=lambda c: ["broken", "open", "kept"].index(c["verdict"]))
