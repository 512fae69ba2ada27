"""A fitted model as a torch module or an ONNX file, to serve without this package."""

from ._functions import to_module, to_onnx

__all__ = ["to_module", "to_onnx"]
