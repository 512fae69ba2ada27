"""What labelled rows say about a model, with confidence intervals."""

from collections import Counter
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.metrics import roc_auc_score

from .._arrays.evidence import Estimate, Evidence
from .._arrays.missing_labels import refuse_unsampled
from .._arrays.validation import FEWEST_STORED
from .._typing import Array
from ..metrics._bins import make_bins
from ..metrics._forecasts import Forecast
from ..metrics._inference import error_interval
from ..monitoring._batch import Batch
from ..selective._promises import has_class

FEWEST_ROWS = 30  # for the intervals that are approximate
POOLED = object()  # stands for the name of the small subgroups, together
_MOST_CLASSES, _MOST_IN_MATRIX, _MOST_CONFUSIONS = 100, 12, 20


class Sample:
    """A batch whose labelled rows are weighted to stand for all."""

    def __init__(self, batch: Batch) -> None:
        refuse_unsampled(sampling := batch.sampling_weights())
        self.batch, self.rows = batch, batch.outcomes
        self.evidence: Evidence = self.rows.evidence.weighted(sampling, batch.has_label)

    def forecast(self, rows: Array) -> Forecast:
        """Return what the calibration error is about, with all labels pooled."""
        proba, true = self.batch.proba[rows], self.rows.true[rows]
        kind, label, counts = "positive", None, np.full(len(rows), True)
        if self.batch.is_multilabel:
            stated, happened, counts = proba, true == 1, true >= 0
        elif proba.shape[1] == 2:
            stated, happened, label = (
                proba[:, 1],
                true == 1,
                self.batch.classes.tolist()[1],
            )
        else:
            stated, happened, kind = proba.max(1), true == proba.argmax(1), "top_label"
        of_row = np.arange(len(rows)).repeat(stated.size // len(rows))
        answers = stated.clip(0, 1).ravel(), happened.ravel(), counts.ravel()
        return Forecast(*answers, kind, label, of_row).within(self.evidence.take(rows))

    def measure(self, rows: Array) -> dict[str, Any]:
        """Return the metrics of these rows, omitting any that need more rows."""
        batch, evidence, wrong = (
            self.batch,
            self.evidence.take(rows),
            self.rows.wrong[rows],
        )
        everyone = self.rows.evidence.take(rows)  # the flags need no labels
        found: dict[str, Any] = {
            k: everyone.rate(True, v[rows]) for k, v in batch.flags.items()
        }
        found |= {
            "n": batch.has_label[rows].sum(),
            "accuracy": evidence.rate(True, ~wrong),
        }
        if batch.review is not None:
            found["error"] = evidence.rate(batch.accepted[rows], wrong)
        if (n := round(evidence.weights.sum() / evidence.bound)) >= FEWEST_ROWS:
            loss = evidence.mean(batch.loss[rows])
            found["log_loss"] = loss._replace(low=max(loss.low, 0))
            # In bins of only a few rows, chance would hide even a large error.
            bins = make_bins(self.forecast(rows), min(n // FEWEST_ROWS, 10), "quantile")
            error = np.sqrt(max(bins.debiased_square, 0))
            found["calibration"] = Estimate(error, *error_interval(bins, 0.95))
        return found

    def split(self, names: list[Any], rows: Array) -> dict[Any, Array]:
        """Return each subgroup's rows, largest first, and last the small ones, pooled.

        A figure for a very few rows would give away their labels, so the pool grows
        until it has enough.
        """
        parts: dict[Any, list[int]] = {}
        for row, name in zip(rows.tolist(), names, strict=True):
            parts.setdefault(name, []).append(row)
        sizes = Counter({k: self.batch.has_label[v].sum() for k, v in parts.items()})
        order = sorted(parts, key=lambda name: (-sizes[name], str(name)))
        pool, n_pooled = list[int](), 0
        while (
            len(parts) > 1
            and order
            and (sizes[order[-1]] < FEWEST_ROWS or 0 < n_pooled < FEWEST_STORED)
        ):
            n_pooled += sizes[order[-1]]
            pool += parts[order.pop()]
        named = {name: np.array(parts[name]) for name in order}
        return named | {POOLED: np.sort(pool)} if pool else named

    def judge(self, subgroups: dict[Any, Array]) -> list[dict[str, Any]]:
        """Judge each promise in each subgroup, and return the worst first."""
        has_label, checks = self.batch.has_label, list[dict[str, Any]]()
        n_tests = sum(
            (counted & has_label[rows]).any()
            for rows in subgroups.values()
            for _, counted, _ in self.batch.promised(rows)
        )
        for name, rows in subgroups.items():
            evidence = self.evidence.take(rows)
            for promise, counted, failed in self.batch.promised(rows):
                rate = evidence.rate(
                    counted, failed, 0.05 / max(n_tests, 1)
                )  # Bonferroni
                verdict = "kept" if rate.high <= promise.limit else "open"
                verdict = "broken" if rate.low > promise.limit else verdict
                n, errors = (np.sum(c & has_label[rows]) for c in (counted, failed))
                subject = {
                    "promise": promise,
                    "subgroup": name,
                    "n": n,
                    "errors": errors,
                }
                checks.append(subject | {"rate": rate, "verdict": verdict})
        checks.sort(key=lambda check: -check["rate"].low / check["promise"].limit)
        return sorted(
            checks, key=lambda c: ["broken", "open", "kept"].index(c["verdict"])
        )

    def by_class(self) -> dict[str, Any]:
        """Return the confusions, and a line for each class or those found least."""
        true, predicted, labels = *self.rows[:2], self.batch.classes.tolist()
        weights = (
            self.evidence.weights * self.batch.n_rows / self.evidence.weights.sum()
        )
        found: dict[str, Any] = {"matrix": None, "confusions": None}
        if self.batch.is_multilabel:
            sizes, hits = (
                weights @ (true == 1),
                weights @ ((true == 1) & (predicted == 1)),
            )
        else:
            known, shape = true >= 0, (len(labels), len(labels))
            table = sparse.csr_array(
                (weights[known], (true[known], predicted[known])), shape
            )
            sizes, hits = table.sum(axis=1), table.diagonal()
            if len(labels) <= _MOST_IN_MATRIX:
                found["matrix"] = table.toarray().tolist()
            else:
                cells = table.tocoo()
                errors = np.where(cells.row == cells.col, 0, cells.data)
                found["confusions"] = [
                    (labels[cells.row[i]], labels[cells.col[i]], errors[i])
                    for i in np.argsort(-errors, kind="stable")[:_MOST_CONFUSIONS]
                    if errors[i]
                ]
        sensitivity = np.divide(hits, sizes, np.full(len(labels), 2.0), where=sizes > 0)
        shown = np.sort(np.lexsort([-sizes, sensitivity])[:_MOST_CLASSES])
        found["lines"] = [
            self._class_line(c, weights) | {"label": labels[c]} for c in shown
        ]
        return found | {"n_missed": np.sum(sensitivity < 0.5)}

    def _class_line(self, column: int, weights: Array) -> dict[str, Any]:
        true, rate = self.rows.true, self.evidence.rate
        has, said = has_class(true, column), has_class(self.rows.predicted, column)
        lacks = true[:, column] == 0 if self.batch.is_multilabel else ~has
        rows, auc = (has | lacks) & (weights > 0), np.nan
        if has[rows].any() and lacks[rows].any():
            scores = self.batch.proba[rows, column]
            auc = roc_auc_score(has[rows], scores, sample_weight=weights[rows])
        return {
            "n": np.sum(has & rows),
            "sensitivity": rate(has, said),
            "precision": rate(said & (has | lacks), has),
            "specificity": rate(lacks, ~said),
            "auc": auc,
            "cells": [weights @ (a & b) for a in (has, lacks) for b in (said, ~said)],
        }
