"""Every private name of scikit-learn that we use, with its reason.

Those of torch and skorch are in `_torch/compat.py`.
"""

from operator import attrgetter

SCORER_OPTIONS = "_kwargs"  # nothing public shows a scorer's `pos_label`
SEARCH_METHOD = "_run_search"  # what a custom search must define
# An export needs these fitted values, which have no public attribute.
rows_and_gaps_of_imputer = attrgetter("_fit_X", "_mask_fit_X")
scaler_of_power_transformer = attrgetter("_scaler")
