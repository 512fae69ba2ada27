"""Monitor, which keeps a history of batches and runs the sequential tests on them."""

from collections.abc import Hashable
from itertools import count
from typing import Any, Self

import numpy as np
from scipy.stats import beta
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from .._arrays.containers import is_missing
from .._arrays.rows import check_rows
from .._arrays.validation import check_fraction
from .._saved import Saved
from .._typing import Data, Estimator
from ._alarms import Alarm, Finding, column_moved, rate_rose, share_moved
from ._batch import Batch
from ._bins import ColumnBins
from ._sequential import ChangeTest, RateTest


class Monitor(Saved, BaseEstimator):
    """Watch a classifier in use, and raise alarms if its data or its errors change.

    Fit the monitor on ordinary reference rows, and pass each new batch to `update`. It
    looks for *change* in the columns and the predictions, which needs no labels. Given
    labels, it also looks for *harm*: a higher error rate [1]_, or a broken promise. The
    tests are sequential [2]_, so checking after every batch adds no false alarms. After
    an alarm its test starts afresh, and only new evidence can raise it again.

    Read more in the :doc:`User Guide </monitoring>`.

    Parameters
    ----------
    model : estimator
        A fitted classifier with `predict_proba`, perhaps in a pipeline or a search.
        It is never changed, and `clone` shares it.
    false_alarm_rate : float, default=0.05
        If rows are independent and like the reference, and the promises hold, the
        chance of any alarm at all, over any number of updates, is at most this.
    tolerance : float, default=0.1
        How far a column or a share may move without an alarm, in total variation
        distance: the share of rows that would have to change bins. Not used for harm.

    Attributes
    ----------
    history_ : dict of lists
        A table with a line for each period. The keys are `period`, `n_rows`,
        `n_labelled`, `expected_error`, `error`, `log_loss`, one for each promise's
        rate, and the shares `accepted` and `unfamiliar` if the model gives them.
    alarms_ : list of named tuples
        `(period, kind, subject, message)`. The kinds "column", "unfamiliar" and
        "decisions" mean change; "promise" and "error" mean harm, and need labels.

    See Also
    --------
    skuncertain.plot.MonitorDisplay : Plots the history and the alarms.
    skuncertain.drift_test : Tests one batch, once, for any change in its novelty.

    References
    ----------
    .. [1] A. Podkopaev and A. Ramdas, "Tracking the risk of a deployed model and
       detecting harmful distribution shifts", ICLR, 2022.
    .. [2] J. Shin, A. Ramdas and A. Rinaldo, "E-detectors: a nonparametric framework
       for sequential change detection", The New England Journal of Statistics in Data
       Science, 2023.
    """

    def __init__(
        self,
        model: Estimator,
        *,
        false_alarm_rate: float = 0.05,
        tolerance: float = 0.1,
    ) -> None:
        self.model = model
        self.false_alarm_rate = false_alarm_rate
        self.tolerance = tolerance

    def __sklearn_clone__(self) -> Self:
        return type(self)(**self.get_params(deep=False))  # the model stays fitted

    def fit(self, X: Data, y: Data | None = None) -> Self:
        """Summarise the reference rows, and start an empty history.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict or Dataset
            Rows that the model has not seen. Columns are watched if X is a table.
        y : array-like of shape (n_samples,), default=None
            Their labels. Without them there is never an "error" alarm.
        """
        check_fraction(self.false_alarm_rate, "false_alarm_rate")
        check_fraction(self.tolerance, "tolerance")
        batch = Batch(self.model, X := check_rows(X), y)
        self._columns, self._limits = ColumnBins(X), batch.limits
        self._outputs = batch.classes, [*batch.flags], [*batch.rates]

        # Of the false alarm rate, a fifth each goes to the tests of change, the bound
        # on the reference's error, and the test of the error. Promises get the rest.
        fifth, (n, wrong) = self.false_alarm_rate / 5, batch.rates["error"]
        reference = self._columns.reference + batch.histograms
        self._change = ChangeTest(reference, self.tolerance, fifth)
        bound = 1 if y is None or wrong == n else beta.isf(fifth, wrong + 1, n - wrong)
        risks = [2 * fifth / len(batch.limits) for _ in batch.limits]
        self._harm = RateTest([bound, *batch.limits.values()], [fifth, *risks])
        self._before = {"error": wrong / n} | batch.limits

        names = "period", "n_rows", "n_labelled", *batch.flags, "expected_error"
        self.history_: dict[str, list[Any]] = {n: [] for n in [*names, *batch.rates]}
        self.alarms_: list[Alarm] = []
        # By period: its place in the history, and the denominator of each rate.
        self._lines: dict[Hashable, tuple[int, list[int]]] = {}
        return self

    def update(
        self, X: Data, y: Data | None = None, *, period: Hashable = None
    ) -> Self:
        """Add a batch, and append any alarms to `alarms_`. An error changes nothing.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict or Dataset
            One row or more.
        y : array-like of shape (n_samples,), default=None
            Their labels.
        period : hashable, default=None
            The batch's name; by default its number, from 0. To add labels later, call
            `update` again with the same period, and with all its rows or a random part
            of them. Give each row's label only once.
        """
        check_is_fitted(self)
        if period is None:
            period = next(n for n in count(len(self._lines)) if n not in self._lines)
        if not isinstance(period, Hashable) or is_missing(period):
            raise TypeError("period must be one name, such as a string or a date.")
        batch, findings = Batch(self.model, X := check_rows(X), y), []
        if (batch.classes, [*batch.flags], [*batch.rates]) != self._outputs:
            raise ValueError("The model's classes or promises changed. Call fit again.")
        if period not in self._lines:
            findings += self._add_rows(period, batch, self._columns.count(X))
        elif y is None or batch.n_rows > self._n_unlabelled(period):
            raise ValueError(
                f"The period {period!r} already has its rows, of which "
                f"{self._n_unlabelled(period)} lack a label. Pass y to label those, "
                "each once, and give new rows another period."
            )
        if y is not None:
            findings += self._add_labels(*self._lines[period], batch)
        said = [a[1:3] for a in self.alarms_ if a.period == period] if findings else []
        self.alarms_ += [Alarm(period, *f) for f in findings if f[:2] not in said]
        return self

    def _n_unlabelled(self, period: Hashable) -> int:
        line = self._lines[period][0]
        return self.history_["n_rows"][line] - self.history_["n_labelled"][line]

    def _add_rows(self, period: Any, batch: Batch, counts: list) -> list[Finding]:
        line = {"period": period, "n_rows": batch.n_rows, "n_labelled": 0}
        line |= {name: n / batch.n_rows for name, n in batch.flags.items()}
        line |= {"expected_error": batch.expected_error}
        for name, column in self.history_.items():
            column.append(line.get(name, np.nan))
        self._lines[period] = len(self._lines), [0] * len(batch.rates)
        names, bins = self._columns.names or self._columns.positions, self._columns.bins
        shares: list[tuple[Any, Any]] = [(flag, None) for flag in batch.flags]
        shares += [(None, label) for label in batch.classes]
        return [
            column_moved(names[i], bins[i].names, move)
            if i < len(bins)
            else share_moved(*shares[i - len(bins)], move)
            for i, move in self._change.update(counts + batch.histograms).items()
        ]

    def _add_labels(self, line: int, seen: list[int], batch: Batch) -> list[Finding]:
        self.history_["n_labelled"][line] += batch.n_rows
        for i, (name, (n, total)) in enumerate(batch.rates.items()):
            total += self.history_[name][line] * seen[i] if seen[i] else 0
            seen[i] += n
            self.history_[name][line] = total / seen[i] if seen[i] else np.nan
        found = self._harm.update(np.array([batch.rates[n] for n in self._before]))
        rates = list(self._before.items())
        return [rate_rose(*rates[i], counts) for i, counts in found.items()]
