"""Calibrated probabilities and per-row uncertainty for skorch classifiers."""

from ._predict import predict_frame, predict_uncertainty
from ._torch.mlp import MLPNet
from .calibration._wrappers import TemperatureCalibratedClassifier
from .sampling._mc_dropout import MCDropoutClassifier

__version__ = "0.1.0"

__all__ = [
    "MCDropoutClassifier",
    "MLPNet",
    "TemperatureCalibratedClassifier",
    "predict_frame",
    "predict_uncertainty",
]
