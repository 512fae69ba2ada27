"""Monitor, which keeps a history of batches and runs the sequential tests on them."""

from collections.abc import Hashable, Sequence
from copy import copy
from itertools import count, islice
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from .._arrays.containers import is_missing
from .._arrays.labels import encode
from .._arrays.rows import check_rows, take_rows
from .._arrays.validation import check_fraction
from .._fit.stack import restored_on_failure
from .._messages import warn
from .._saved import Saved
from .._typing import Array, Data, Estimator
from ..exceptions import DataWarning
from ._alarms import Alarm, Finding, column_moved, rate_rose, share_moved
from ._batch import Batch
from ._bins import ColumnBins
from ._deliveries import Deliveries, GroupSizes
from ._period import Period, imbalance, key_of
from ._sequential import ChangeTest, RateTest
from ._served import ServedModel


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
        It is never changed, and `clone` shares it. It may be multilabel.
    columns : list of names or positions, default=None
        The columns of X to watch. `None` means all.
    false_alarm_rate : float, default=0.05
        If rows or groups are independent and like the reference, and the promises hold,
        the chance of any alarm at all, over any number of updates, is at most this.
    tolerance : float, default=0.1
        How far a column or a share may move without an alarm, in total variation
        distance: the share of rows that would have to change bins. Not used for harm.

    Attributes
    ----------
    history_ : dict of lists
        A table with a line for each period. The keys are `period`, `n_rows`,
        `n_labelled`, `expected_error`, `error`, `log_loss`, one for each promise's
        rate, and the shares `accepted` and `unfamiliar` if the model gives them.
        Each rate is an estimate for all the period's rows, or NaN if there is none.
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
        columns: Sequence[Any] | None = None,
        false_alarm_rate: float = 0.05,
        tolerance: float = 0.1,
    ) -> None:
        self.model = model
        self.columns = columns
        self.false_alarm_rate = false_alarm_rate
        self.tolerance = tolerance

    def __sklearn_clone__(self) -> Self:
        return type(self)(**self.get_params(deep=False))  # the model stays fitted

    def fit(
        self, X: Data, y: Data | None = None, *, groups: Data | None = None
    ) -> Self:
        """Summarise the reference rows, and start an empty history.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict or Dataset
            Rows that the model has not seen. Columns are watched if X is a table.
        y : array-like of shape (n_samples,) or (n_samples, n_labels), default=None
            Their labels. Without them there is never an "error" alarm.
        groups : array-like of shape (n_samples,), default=None
            As in :meth:`update`.
        """
        check_fraction(self.false_alarm_rate, "false_alarm_rate")
        check_fraction(self.tolerance, "tolerance")
        with restored_on_failure([self]):
            self._served = ServedModel(self.model)
            batch = self._read(X := check_rows(X), y, groups)
            self._served.note_weights()
            X, shares = _independent(X, batch, seed=0)
            self._columns, self._has_groups = (
                ColumnBins(X, self.columns),
                groups is not None,
            )
            self._limits = {name: float(p.limit) for name, p in batch.limits.items()}

            # Of the false alarm rate, a fifth each goes to the tests of change, the
            # bound on the reference's error, and its test. Promises get the rest.
            fifth = self.false_alarm_rate / 5
            self._change = ChangeTest(
                self._columns.reference + shares, self.tolerance, fifth
            )
            error, bound = self._reference_error(batch, fifth)
            risks = [2 * fifth / len(self._limits) for _ in self._limits]
            self._harm = RateTest([bound, *self._limits.values()], [fifth, *risks])
            self._before = {"error": error} | self._limits
            self._tested = np.zeros(len(self._before), bool)  # whether each could alarm

            names = ["period", "n_rows", "n_labelled", *batch.flags, "expected_error"]
            names += ["error", "log_loss", *self._limits]
            self.history_: dict[str, list[Any]] = {name: [] for name in names}
            self.alarms_: list[Alarm] = []
            self._periods: dict[Hashable, Period] = {}
            self._totals = np.zeros(
                (2, 2)
            )  # all rows and the labelled ones, by stratum
        return self

    def update(
        self,
        X: Data,
        y: Data | None = None,
        *,
        period: Hashable = None,
        groups: Data | None = None,
    ) -> Self:
        """Add a batch, and append any alarms to `alarms_`. An error changes nothing.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict or Dataset
            One row or more.
        y : array-like of shape (n_samples,) or (n_samples, n_labels), default=None
            Their labels, with a missing value for a row that has none. The labels must
            be a random sample of the accepted rows, and of the others. The two shares
            may differ, as when all reviewed rows have a label and the rest are audited.
        period : hashable, default=None
            The batch's name; by default its number, from 0. To add labels later, call
            `update` again with the same period, and with all its rows or only the
            labelled ones. Give the new labels, or all that the period has so far.
        groups : array-like of shape (n_samples,), default=None
            Each row's group, such as its patient, if only the groups are independent.
            Each group then counts equally. Keep its rows in one period.
        """
        check_is_fitted(self)
        if period is None:
            numbers = count(len(self._periods))
            period = next(n for n in numbers if key_of(n) not in self._periods)
        if not isinstance(period, Hashable) or is_missing(period):
            raise TypeError("period must be one name, such as a string or a date.")
        batch = self._read(X := check_rows(X), y, groups)
        self._served.check_weights()
        with restored_on_failure([self]):  # so change only copies
            self.history_ = {name: [*values] for name, values in self.history_.items()}
            self._change, self._harm = copy(self._change), copy(self._harm)
            findings: list[Finding] = []
            if (state := self._periods.get(key := key_of(period))) is None:
                state, findings = self._add_rows(period, X, batch, groups)
            elif y is None or state.rows is None:
                raise self._too_many(state)
            else:
                _weigh_late_rows(batch, state.sizes, groups)
            if batch.has_label.any():
                state, of_harm = self._add_labels(state, X, batch)
                findings += of_harm
            findings = [found for found in findings if found[:2] not in state.alarms]
            period = self.history_["period"][state.line]
            self.alarms_ = self.alarms_ + [Alarm(period, *found) for found in findings]
            said = state.alarms + tuple(found[:2] for found in findings)
            is_open = state.deliveries is not None
            state = state._replace(alarms=said) if is_open else Period(state.line)
            self._periods = self._periods | {key: state}
        return self

    def _read(self, X: Data, y: Data | None, groups: Data | None) -> Batch:
        batch = Batch(self._served.model, X, y, groups)
        if not batch.is_multilabel:
            encode(batch.y, batch.classes)  # it refuses unknown labels
        return batch

    def _reference_error(self, batch: Batch, risk: float) -> tuple[float, float]:
        """Return the error and an upper bound on it, or NaN and 1 if it is unknown."""
        if np.isnan(weights := batch.sampling_weights()).any():
            if batch.has_label.any():
                _warn_unknown(["error"])
            return np.nan, 1
        evidence = batch.outcomes.evidence.weighted(weights, batch.has_label)
        error = evidence.rate(True, batch.outcomes.wrong, 2 * risk)
        return error.value, error.high

    def _too_many(self, state: Period) -> ValueError:
        period, n_rows, n_labelled = (
            self.history_[name][state.line]
            for name in ("period", "n_rows", "n_labelled")
        )
        return ValueError(
            f"The period {period!r} already has its rows, of which "
            f"{n_rows - n_labelled} lack a label. Pass y to label those, each once, "
            "and give new rows another period."
        )

    def _add_rows(
        self, period: Any, X: Data, batch: Batch, groups: Data | None
    ) -> tuple[Period, list[Finding]]:
        if not self._served.predicts_like(self.model, X):
            raise ValueError(
                "The model has changed since the monitor was fitted, as by refresh or "
                "adapt. Fit a new monitor for new periods, and keep this one for the "
                "late labels of its own. Call fit again only to forget those."
            )
        if self._has_groups and groups is None:
            warn(
                DataWarning,
                "The reference had groups, but this batch has none, so its rows count "
                "as independent. Pass groups to update too.",
            )
        rows, weights = (
            batch.by_stratum(1, slice(None)),
            batch.outcomes.evidence.weights,
        )
        self._totals = self._totals + np.array([rows, [0, 0]])
        state = Period(len(self.history_["period"]), rows)
        if not batch.has_label.all():
            sizes = None if groups is None else GroupSizes.of(groups, batch.n_rows)
            state = state._replace(sizes=sizes, deliveries=Deliveries.of(X))

        means = batch.flags | {"expected_error": batch.outcomes.doubt}
        line = {
            name: float(np.average(v, weights=weights)) for name, v in means.items()
        }
        line |= {"period": period, "n_rows": batch.n_rows, "n_labelled": 0}
        for name, column in self.history_.items():
            column.append(line.get(name, np.nan))

        X, counts = _independent(X, batch, seed=state.line + 1)
        names, bins = self._columns.names or self._columns.positions, self._columns.bins
        shares: list[tuple[Any, Any]] = [(flag, None) for flag in batch.flags]
        shares += [(None, label) for label in batch.classes.tolist()]
        return state, [
            column_moved(names[i], bins[i].names, move)
            if i < len(bins)
            else share_moved(*shares[i - len(bins)], move)
            for i, move in self._change.update(self._columns.count(X) + counts).items()
        ]

    def _add_labels(
        self, state: Period, X: Data, batch: Batch
    ) -> tuple[Period, list[Finding]]:
        rows, kind = np.flatnonzero(batch.has_label), "new"
        if state.deliveries is not None:
            deliveries, kind = state.deliveries.receive(X, batch.outcomes.true, rows)
            if kind == "known":
                return state, []
            state = state._replace(deliveries=deliveries)
        n_rows, counts = (
            self.history_["n_rows"][state.line],
            self.history_["n_labelled"],
        )
        counts[state.line] = len(rows) + counts[state.line] * (kind == "new")
        if counts[state.line] > n_rows:
            counts[state.line] -= len(rows)
            raise self._too_many(state)

        is_partial = batch.n_rows == n_rows and not _even_out(batch)
        sums = [[batch.by_stratum(v, at) for v in both] for at, *both in batch.rates()]
        added = np.swapaxes(sums, 1, 2) - state.sums * (kind == "all")
        unused = np.maximum(state.unused + added, 0)
        state = state._replace(sums=state.sums + added, unused=unused)
        self._totals = self._totals + np.array([[0, 0], added[0, :, 0]])
        # Whether each rate reads each stratum. max_error is about accepted rows alone.
        of_all = [True, True, *(p.name == "max_miss" for p in batch.limits.values())]
        reads = np.column_stack([of_all, np.ones(len(of_all), bool)])
        gaps = imbalance(state.rows, state.labelled), imbalance(*self._totals)
        is_random = gaps[0] < 3 and gaps[1] < 2 and not is_partial

        names = ["log_loss", *self._before]
        rates = state.estimate(reads, is_random, state.rows.sum() / n_rows)
        for name, rate in zip(names, rates.tolist(), strict=True):
            self.history_[name][state.line] = rate
        is_unknown = (reads & (state.labelled == 0) & (state.rows > 0)).any(axis=1)
        is_no_chance = gaps[0] > 5 or (gaps[1] > 5 and not self._totals[1].all())
        if is_unknown.any() and (is_no_chance or is_partial):
            _warn_unknown([name for i, name in enumerate(names) if is_unknown[i]])

        everyone, labelled = self._totals
        usual = np.divide(labelled, everyone, np.ones(2), where=everyone > 0)
        parts = np.where(
            reads[:, :1] & (not is_random), state.balance(usual), np.ones(2)
        )
        findings = self._test_harm(batch, unused, parts, is_whole=kind == "new")
        return state._replace(unused=unused * (1 - parts[..., None])), findings

    def _test_harm(
        self, batch: Batch, sums: Array, parts: Array, is_whole: bool
    ) -> list[Finding]:
        """Bet on a part of each stratum's sums, which end with those of this batch."""
        counts = np.einsum("rs,rsi->ri", parts, sums)[1:]
        units, weights, _ = batch.outcomes.evidence
        surplus = np.zeros_like(self._harm.log_cost)
        if is_whole and (weights.min() < 1 or (parts % 1).any()):
            # Only a unit that has had all its labels at once can be one bet.
            weights = (
                weights
                * np.isclose(np.bincount(units, weights * batch.has_label), 1)[units]
            )
            for i, (rows, *both) in enumerate(islice(batch.rates(), 1, None)):
                used = weights[rows] * parts[i + 1, batch.accepted[rows].astype(int)]
                totals = (np.bincount(units[rows], used * values) for values in both)
                surplus[:, i] = self._harm.surplus(i, *totals)
        rates = list(self._before.items())
        self._tested = self._tested | (counts[:, 0] > 0) & ~np.isnan(
            [r for _, r in rates]
        )
        found = self._harm.update(counts, surplus)
        return [rate_rose(*rates[i], recent) for i, recent in found.items()]


def _independent(X: Data, batch: Batch, seed: int) -> tuple[Data, list[Array]]:
    """Return one row of each group, and how many of those have each flag and class."""
    rows: Any = slice(None)
    if batch.outcomes.evidence.weights.min() < 1:
        rows = batch.outcomes.evidence.one_per_unit(np.random.RandomState(seed))
        X = take_rows(X, rows)
    predicted = batch.outcomes.predicted[rows]
    counts = [flag[rows].sum() for flag in batch.flags.values()]
    if batch.is_multilabel:
        counts += [*predicted.sum(axis=0)]
    else:
        counts += [*np.bincount(predicted, minlength=len(batch.classes))]
    return X, [np.array([n, len(predicted) - n], int) for n in counts]


def _weigh_late_rows(
    batch: Batch, sizes: GroupSizes | None, groups: Data | None
) -> None:
    """Give rows the weights that they had in their period, of which they are a part."""
    if (sizes is None) != (groups is None):
        raise ValueError(
            "Pass groups with both a period's rows and its labels, or neither."
        )
    if sizes is not None and groups is not None:
        weights = 1 / sizes.find(groups, batch.n_rows)
        if (weights > batch.outcomes.evidence.weights).any():
            raise ValueError(
                "Some groups have more rows than they had in this period. Name each "
                "group as it was named then."
            )
        batch.reweigh(weights)


def _even_out(batch: Batch) -> bool:
    """Weigh down the labels of any part of a stratum that clearly has more of them.

    Return False if some part has none. Its stratum's labels then count for nothing.
    """
    sampling, weights = batch.sampling_weights(), batch.outcomes.evidence.weights.copy()
    for rows in (batch.accepted, ~batch.accepted):
        weights[rows] *= np.nan_to_num(sampling[rows] / sampling[rows].max(initial=1))
    batch.reweigh(weights)
    return not np.isnan(sampling).any()


def _warn_unknown(names: list[str]) -> None:
    warn(
        DataWarning,
        f"The monitor cannot know {', '.join(names[:10])}{', ...' * (len(names) > 10)} "
        "until it has labels for both sure and doubtful rows. Label a random sample of "
        "the accepted rows, which is an audit, and of the others.",
    )
