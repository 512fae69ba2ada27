"""What each held-out row counts for, in a budget or a promise."""

import numpy as np

from .._arrays.evidence import Evidence
from .._arrays.labels import find_columns
from .._arrays.validation import check_weights
from .._fit.data import FitData
from .._model.description import Description
from .._typing import Array
from ._promises import Outcomes


def weigh(
    found: list[Array], data: FitData, model: Description, is_promise: bool
) -> Outcomes:
    """Return `Outcomes`, given those of its fields that say what the model did."""
    true, predicted, wrong, uncertainty, doubt = found
    weights, by_class = check_weights(data.weights, len(data)), np.ones(len(data))
    if data.has_label is None and true.ndim == 1:
        _, first, of_row = np.unique(true, True, True)
        if np.array_equal(weights, weights[first[of_row]]):
            weights, by_class = by_class, weights
    shifted = _shift_weights(model, data)
    if is_promise or (shifted is not None and data.has_label is not None):
        evidence = data.evidence(weights)
    else:  # a budget is about the work, so it counts every row, and needs no labels
        evidence = Evidence.of(len(data)).weighted(weights)
        if data.has_label is not None:  # the errors can only be estimated
            wrong = wrong * data.has_label * data.sampling
    by_class = by_class if shifted is None else by_class * shifted
    return Outcomes(true, predicted, wrong, uncertainty, doubt, evidence, by_class)


def _shift_weights(model: Description, data: FitData) -> Array | None:
    """Return weights that give the classes the shares that the model has shifted to.

    A budget and max_error hold only under the shares of the rows that set them.
    """
    shift = next((w for w in model.wrappers if w._shifts_priors), None)
    if shift is None or np.array_equal(shift.priors_, shift.source_priors_):
        return None
    rows, priors = data.labelled(), shift.priors_
    columns = find_columns(rows.y, shift.classes_) + 1  # 0 is for unknown labels
    weights = check_weights(rows.weights, len(rows))
    shares = np.bincount(columns, weights, len(priors) + 1)[1:] / weights.sum()
    standard_error = np.sqrt(np.maximum(shares, priors) / len(rows))
    if (np.abs(shares - priors) <= 2 * standard_error + 0.01).all():
        return None
    ratios = priors / np.maximum(shares, 1 / len(rows))
    return np.append(ratios, 1)[find_columns(data.y, shift.classes_)]
