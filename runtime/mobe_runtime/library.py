"""The compiled operator library."""

from pathlib import Path

import mobe_runtime
from mobe_runtime.errors import MobeError

_NAME = "libmobe_ops.so"


def library_path() -> str:
    """For `onnxruntime.SessionOptions.register_custom_ops_library`."""
    # An editable install keeps the library apart from the sources.
    for folder in mobe_runtime.__path__:
        if (path := Path(folder) / _NAME).is_file():
            return str(path)
    raise MobeError(f"{_NAME} is not built. Install mobe-export with pip, which compiles it.")
