"""Plots, in scikit-learn's Display convention. They need the `plot` extra."""

from ._reliability import ReliabilityDisplay
from ._risk_coverage import RiskCoverageDisplay
from ._uncertainty import UncertaintyDisplay

__all__ = ["ReliabilityDisplay", "RiskCoverageDisplay", "UncertaintyDisplay"]
