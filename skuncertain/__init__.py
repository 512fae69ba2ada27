"""Calibrated probabilities and per-row uncertainty for skorch classifiers."""

from ._predict import predict_frame, predict_uncertainty
from ._torch.mlp import MLPNet
from .calibration._wrappers import (
    MatrixCalibratedClassifier,
    TemperatureCalibratedClassifier,
)
from .sampling._ensemble import DeepEnsembleClassifier
from .sampling._mc_dropout import MCDropoutClassifier
from .selective._classifier import SelectiveClassifier

__version__ = "0.1.0"

__all__ = [
    "DeepEnsembleClassifier",
    "MCDropoutClassifier",
    "MLPNet",
    "MatrixCalibratedClassifier",
    "SelectiveClassifier",
    "TemperatureCalibratedClassifier",
    "predict_frame",
    "predict_uncertainty",
]
