"""ONNX Runtime sessions with our operators, on the device that was asked for and no other."""

import ctypes
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

import onnxruntime

from mobe_runtime.contract import CUDA_RELEASE, CUDA_REQUIREMENT
from mobe_runtime.errors import MobeError
from mobe_runtime.library import library_path

_CUDA = "CUDAExecutionProvider"
_INSTALL = f"Install ONNX Runtime's CUDA libraries: pip install '{CUDA_REQUIREMENT}'."
_ONLY_FATAL = 4  # errors reach the caller as exceptions, and need no log line too
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_SOURCE_LOCATION = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(?:cc|h):\d+ (?:.*?\)|\w+) "
)


@contextmanager
def reporting(doing: str, path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no base class
        cause = " ".join(_SOURCE_LOCATION.sub("", str(error)).split())
        raise MobeError(f"Cannot {doing} {path}: {cause}") from error


def chosen_gpu(device: str, stage: int) -> int | None:
    """For that stage of a model. None is the CPU."""
    if not re.fullmatch(r"cuda|(cpu|cuda:\d{1,3})(, ?(cpu|cuda:\d{1,3}))*", device):
        raise MobeError(
            f"--device must be cpu, cuda, or a list such as cuda:2,cuda:3, not {device!r}."
        )
    names = device.split(",")
    number = names[min(stage, len(names) - 1)].partition(":")[2]
    return stage if device == "cuda" else int(number) if number else None


@cache
def _require_cuda() -> None:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise MobeError(
            "--device cuda needs an NVIDIA GPU and its driver, but libcuda.so.1 is missing. "
            "Install the driver, or pass --device cpu."
        ) from error
    if _CUDA not in onnxruntime.get_available_providers():
        raise MobeError(f"--device cuda: this onnxruntime has no CUDA provider. {_INSTALL}")
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < CUDA_RELEASE:
        raise MobeError(f"--device cuda: onnxruntime {onnxruntime.__version__} is old. {_INSTALL}")
    with redirect_stdout(sys.stderr):
        onnxruntime.preload_dlls(cudnn=False)


def open_session(
    path: Path, threads: int | None = None, graph: bytes | None = None, gpu: int | None = None
) -> Any:
    """`graph` stands in for the file's own, over the same weights."""
    options, providers = onnxruntime.SessionOptions(), list[Any](["CPUExecutionProvider"])
    options.log_severity_level = _ONLY_FATAL
    options.intra_op_num_threads = threads or 0
    options.enable_mem_pattern = False  # it would keep a plan for every length that it met
    options.register_custom_ops_library(library_path())
    if gpu is not None:
        _require_cuda()
        # TF32 would flip routers' choices.
        providers.insert(0, (_CUDA, {"device_id": gpu, "enable_cuda_graph": 1, "use_tf32": 0}))
    with reporting("load", path):
        if graph:
            options.add_session_config_entry(_WEIGHTS_FOLDER, str(path.parent.absolute()))
        session = onnxruntime.InferenceSession(graph or path, options, providers, enable_fallback=0)
    if gpu is not None and _CUDA not in session.get_providers():
        raise MobeError(f"--device cuda: ONNX Runtime cannot start its CUDA provider. {_INSTALL}")
    return session
