"""Calibrators for those who have only saved logits."""

from ._scaling import TemperatureScaling

__all__ = ["TemperatureScaling"]
