"""How well probabilities match frequencies."""

from ._errors import expected_calibration_error
from ._scorers import make_ece_scorer, neg_ece_scorer

__all__ = ["expected_calibration_error", "make_ece_scorer", "neg_ece_scorer"]
