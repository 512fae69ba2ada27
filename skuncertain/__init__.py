"""Calibrated probabilities and per-row uncertainty for skorch classifiers."""

from importlib import import_module
from typing import TYPE_CHECKING

from . import _saved, exceptions  # noqa: F401
from ._from_torch import from_torch
from ._labelling import select_to_label
from ._predict import predict_frame, predict_uncertainty
from ._version import __version__  # noqa: F401
from .calibration._neighbors import NeighborCalibratedClassifier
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
    from ._torch.tabular.net import TabularNet

__all__ = [
    "DeepEnsembleClassifier",
    "LaplaceClassifier",
    "MCDropoutClassifier",
    "MLPNet",
    "MatrixCalibratedClassifier",
    "NeighborCalibratedClassifier",
    "NoveltyAwareClassifier",
    "PriorShiftClassifier",
    "SelectiveClassifier",
    "TabularNet",
    "TemperatureCalibratedClassifier",
    "drift_test",
    "from_torch",
    "predict_frame",
    "predict_uncertainty",
    "select_to_label",
]

_NETS = {"MLPNet": "._torch.mlp", "TabularNet": "._torch.tabular.net"}


def __getattr__(name: str) -> type:
    """Import the nets on first use, so that `import skuncertain` needs no torch."""
    if name not in _NETS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = net = getattr(import_module(_NETS[name], __name__), name)
    return net


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
