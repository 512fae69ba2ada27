"""Calibrators for those who have only saved logits."""

from ._scaling import MatrixScaling, TemperatureScaling

__all__ = ["MatrixScaling", "TemperatureScaling"]
