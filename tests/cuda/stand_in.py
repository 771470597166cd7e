"""A driver that checks each launch against the compiled kernel, then runs Triton's interpreter."""

import ctypes
import re
import struct
import subprocess
import sys
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint, c_void_p
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

sys.path.append(str(Path(__file__).parents[2] / "runtime" / "kernels" / "cuda"))
from kinds import Aligned
from variants import VARIANTS

PROVIDER = Path(onnxruntime.__file__).parent / "capi" / "libonnxruntime_providers_cuda.so"
OnLaunch = CFUNCTYPE(c_int, c_void_p, c_char_p, POINTER(c_uint), c_int, c_void_p, POINTER(c_void_p))
OnEvent = CFUNCTYPE(None, c_char_p, c_void_p)
PARAMETER_TYPES = {
    "i32": ("[usb]32", "i", np.int32),
    "i64": ("[usb]64", "q", np.int64),
    "fp32": ("[fb]32", "f", np.float32),
}
POINTER_TYPE = ("[ub]64", "Q", np.uint64)


class Event(NamedTuple):
    name: str
    stream: int | None
    arguments: dict | None = None  # of a launch
    image: int | None = None


def load_libraries(folder):
    """Under the names of NVIDIA's, with every function that ONNX Runtime's provider imports."""
    dynamic = PROVIDER.exists() and subprocess.check_output(["readelf", "-WdD", "--syms", PROVIDER])
    imported = set(re.findall(rb"UND (_*cu\w+)", dynamic or b""))
    rest = b"".join(b"__attribute__((weak)) int %s() { return 0; }" % name for name in imported)
    (folder / "rest.c").write_bytes(rest)
    driver = "libcuda.so.1"
    sources = {
        name.decode(): ["/dev/null"] for name in re.findall(rb"\[(libcu.*)]", dynamic or b"")
    }
    sources[driver] = [folder / "rest.c", "-x", "c++", Path(__file__).with_suffix(".cpp")]
    for name, files in sources.items():
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{name},--default-symver", "-o", folder / name]
        if name == driver:
            flags[2] = f"-Wl,-soname,{name}"
        subprocess.run(["c++", *flags, "-x", "c", *files], check=True)
    return {name: ctypes.CDLL(folder / name, ctypes.RTLD_GLOBAL) for name in sources}[driver]


@cache
def check_signature(name, image, threads):
    ptx = ctypes.string_at(image).decode()
    declared = re.search(rf"\.entry {name}\((.*?)\)\s*\.reqntid (\d+)", ptx, re.S)
    types = re.findall(r"\.param \.(\w+)", declared[1])
    codes = [*(hint.code for hint in VARIANTS[name].parameters.values()), "*", "*"]
    for actual, code in zip(types, codes, strict=True):
        assert re.fullmatch(PARAMETER_TYPES.get(code, POINTER_TYPE)[0], actual)
    assert threads == (int(declared[2]), 1, 1)


def permute(low, high, selector):
    """PTX's prmt.b32, in its default mode."""
    source = low.astype(np.uint32).astype(np.uint64) | high.astype(np.uint64) << np.uint64(32)
    result = np.zeros_like(source)
    for place in range(4):
        nibble = (selector >> 4 * place & 15).astype(np.uint64)
        byte = source >> (nibble & 7) * 8 & 255
        result |= np.where(nibble & 8, (byte >> 7) * 255, byte) << 8 * place
    return result.astype(np.uint32)


def nearest_bf16(values):
    word = values.astype(np.float32).view(np.uint32)
    rounded = np.where(np.isnan(values), 0x7FFF, word + 0x7FFF + (word >> 16 & 1) >> 16)
    return rounded.astype(np.uint16)


def multiply_add(*words):
    """PTX's fma.rn.bf16x2."""
    halves = (np.ascontiguousarray(each).view(np.uint16).astype(np.uint32) << 16 for each in words)
    left, right, added = (each.view(np.float32).astype(np.float64) for each in halves)
    return nearest_bf16(left * right + added).view(np.uint32)


INSTRUCTIONS = {"prmt.b32": permute, "fma.rn.bf16x2": multiply_add, "lanemask": np.copy}


class Result(NamedTuple):
    handle: TensorHandle

    def get_result(self, _):
        return self.handle


class StandIn:
    def __init__(self, library, monkeypatch):
        self.events, self.buffers, self.interprets, self.failure = [], [], True, None
        self.architecture = c_int.in_dll(library, "architecture")
        self.architecture.value, self._library = 10, library  # the one that gets PTX
        self._callbacks = {"on_launch": OnLaunch(self._launch), "on_event": OnEvent(self._event)}
        for name, callback in self._callbacks.items():
            c_void_p.in_dll(library, name).value = ctypes.cast(callback, c_void_p).value
        self._complete_interpreter(monkeypatch)

    def close(self):
        c_void_p.in_dll(self._library, "on_event").value = None
        if self.failure:
            raise self.failure

    def _event(self, name, stream):
        self.events.append(Event(name.decode(), stream))

    def _launch(self, image, name, sizes, shared_limit, stream, addresses):
        try:
            name, grid = name.decode(), tuple(sizes[:3])
            assert 0 < grid[0] < 2**31 and all(0 < size < 2**16 for size in grid[1:])
            assert sizes[6] <= shared_limit <= (227 if self.architecture.value == 9 else 99) * 1024
            if self.architecture.value > 9:
                check_signature(name, image, tuple(sizes[3:6]))
            variant, values, tensors = VARIANTS[name], {}, []
            for position, (parameter, hint) in enumerate(variant.parameters.items()):
                _, layout, dtype = PARAMETER_TYPES.get(hint.code, POINTER_TYPE)
                (value,) = struct.unpack_from(layout, ctypes.string_at(addresses[position], 8))
                assert not issubclass(hint, Aligned) or value % 16 == 0
                kind, values[parameter] = tl.str_to_ty(hint.code, None), value
                tensors.append(tl.tensor(TensorHandle(np.array([value], dtype), kind), kind))
            self.events.append(Event(name, stream, values, image))
            if self.interprets:
                self._bounds = np.array(
                    [(t.data_ptr(), t.data_ptr() + t.nbytes) for t in self.buffers], np.uint64
                )
                with np.errstate(all="ignore"):
                    variant.kernel[grid](*tensors, **variant.constants, OVERLAPS=False)
        except BaseException as error:
            self.failure = error
        return self.failure is not None

    def _check_access(self, pointers, mask):
        """All of it must lie in one of `buffers`."""
        size = pointers.get_element_ty().primitive_bitwidth // 8
        addresses, mask = np.broadcast_arrays(pointers.data, mask.data)
        if (addresses := addresses[mask]).size:
            starts, ends = self._bounds.T
            assert ((starts <= addresses.min()) & (addresses.max() + size <= ends)).any()
            assert not (addresses % size).any()

    def _complete_interpreter(self, monkeypatch):
        """With bounds, and with what it lacks: our PTX, bf16 products, and rounding to bf16."""
        load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store
        cast = InterpreterBuilder.cast_impl

        def checked_load(builder, pointers, mask, *rest):
            mask = TensorHandle(mask.data.astype(bool), tl.int1)
            self._check_access(pointers, mask)
            return load(builder, pointers, mask, *rest)

        def checked_store(builder, pointers, values, mask, *rest):
            mask = TensorHandle(mask.data.astype(bool), tl.int1)
            self._check_access(pointers, mask)
            return store(builder, pointers, values, mask, *rest)

        def inline_asm(_, text, constraints, values, *rest):
            (run,) = (run for name, run in INSTRUCTIONS.items() if name in text)
            return Result(TensorHandle(run(*(each.data for each in values)), tl.uint32))

        def rounding_cast(builder, source, kind):
            if kind.scalar == tl.bfloat16:
                return TensorHandle(
                    nearest_bf16(rounding_cast(builder, source, tl.float32).data), tl.bfloat16
                )
            if source.dtype.scalar == tl.bfloat16:
                source = TensorHandle(
                    (source.data.astype(np.uint32) << 16).view(np.float32), tl.float32
                )
            return cast(builder, source, kind)

        def dot(builder, left, right, sums, *_):
            left, right = (rounding_cast(builder, each, tl.float32).data for each in (left, right))
            return TensorHandle(left @ right + sums.data, tl.float32)

        for name, method in {
            "create_masked_load": checked_load,
            "create_masked_store": checked_store,
            "create_inline_asm": inline_asm,
            "cast_impl": rounding_cast,
            "create_dot": dot,
        }.items():
            monkeypatch.setattr(interpreter.InterpreterBuilder, name, method)
