"""Ways to run a model of one node, each with the `run` of an ONNX Runtime session."""

import struct
import subprocess
import weakref
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from filelock import FileLock

from mobe_export.bundle import ARM_OPTIONS
from tests.parity import open_session

ROOT = Path(__file__).parents[2]
BUILDS = {
    "neon": [*ARM_OPTIONS, "-DCMAKE_CXX_FLAGS=-O2"],
    "sanitized": ["-DCMAKE_CXX_FLAGS=-fsanitize=address,undefined -fno-sanitize-recover=all"],
}
EMULATORS = {"neon": ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]}

harness = None  # a key of BUILDS, which the `instruction_set` fixture sets


@cache
def built(kind):
    folder = ROOT / "build" / kind
    folder.mkdir(parents=True, exist_ok=True)
    options = ["-DMOBE_HARNESS=ON", "-DMOBE_CUDA=OFF", *BUILDS[kind]]
    with FileLock(folder / "lock"):
        subprocess.run(["cmake", "-S", ROOT, "-B", folder, *options], check=True)
        subprocess.run(["cmake", "--build", folder, "--parallel", "2"], check=True)
    return folder / "mobe_ops"


class OneNode:
    def __init__(self, model):
        (self.node,) = model.graph.node
        self.weights = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
        values = {each.name: onnx.helper.get_attribute_value(each) for each in self.node.attribute}
        self.attributes = {k: v.decode() if isinstance(v, bytes) else v for k, v in values.items()}

    def inputs(self, feed):
        return [(self.weights | feed)[name] if name else None for name in self.node.input]


def _numbers(*values):
    return struct.pack(f"{len(values)}q", *values)


class Harness(OneNode):
    def __init__(self, model, kind):
        super().__init__(model)
        texts = [str(part) for pair in self.attributes.items() for part in pair]
        command = [*EMULATORS.get(kind, []), built(kind), self.node.op_type, *texts]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self._process = subprocess.Popen(command, **pipes)
        weakref.finalize(self, self._process.communicate)

    def _number(self):
        if data := self._process.stdout.read(8):
            return struct.unpack("q", data)[0]
        raise RuntimeError(self._process.stderr.read().decode())

    def _tensor(self):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(self._number())
        shape = [self._number() for _ in range(self._number())]
        return np.frombuffer(self._process.stdout.read(self._number()), dtype).reshape(shape)

    def run(self, _, feed):
        request = _numbers(len(self.node.input))
        for array in self.inputs(feed):
            if array is None:
                request += _numbers(0, 0, 0)
                continue
            dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            request += _numbers(dtype, array.ndim, *array.shape, array.nbytes) + array.tobytes()
        self._process.stdin.write(request)
        self._process.stdin.flush()
        return [self._tensor() for _ in range(self._number())]


def node_session(model, library=True, **options):
    if harness and library:
        return Harness(model, harness)
    return open_session(model.SerializeToString(), library, **options)
