"""Runs the ONNX files that mobe-export writes. Needs neither torch nor transformers."""

from mobe_runtime.errors import MobeError
from mobe_runtime.library import library_path
from mobe_runtime.model import Completion, Model, load
from mobe_runtime.server import serve

__all__ = ["Completion", "MobeError", "Model", "library_path", "load", "serve"]
