"""Calibrated probabilities and per-row uncertainty for skorch classifiers."""

from typing import TYPE_CHECKING

from ._from_torch import from_torch
from ._predict import predict_frame, predict_uncertainty
from .calibration._wrappers import (
    MatrixCalibratedClassifier,
    TemperatureCalibratedClassifier,
)
from .sampling._ensemble import DeepEnsembleClassifier
from .sampling._laplace import LaplaceClassifier
from .sampling._mc_dropout import MCDropoutClassifier
from .selective._classifier import SelectiveClassifier
from .shift._drift import drift_test
from .shift._novelty import NoveltyAwareClassifier
from .shift._priors import PriorShiftClassifier

if TYPE_CHECKING:
    from ._torch.mlp import MLPNet

__version__ = "0.1.0"

__all__ = [
    "DeepEnsembleClassifier",
    "LaplaceClassifier",
    "MCDropoutClassifier",
    "MLPNet",
    "MatrixCalibratedClassifier",
    "NoveltyAwareClassifier",
    "PriorShiftClassifier",
    "SelectiveClassifier",
    "TemperatureCalibratedClassifier",
    "drift_test",
    "from_torch",
    "predict_frame",
    "predict_uncertainty",
]


def __getattr__(name: str) -> type:
    """Import torch only for those who ask for a net."""
    if name != "MLPNet":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._torch.mlp import MLPNet

    globals()[name] = MLPNet
    return MLPNet


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
