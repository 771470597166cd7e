"""Runs the ONNX files that mobe-export writes. Needs neither torch nor transformers."""

from mobe_runtime.errors import MobeError
from mobe_runtime.library import library_path
from mobe_runtime.model import Model, load

__all__ = ["MobeError", "Model", "library_path", "load"]
