"""Types for the kernels' parameters. build.py compiles each kernel by its annotations."""

import triton.language as tl


class Integer(tl.tensor):
    code = "i64"


class Count(tl.tensor):
    code = "i32"


class Real(tl.tensor):
    code = "fp32"


class Floats(tl.tensor):
    code = "*fp32"


class Halves(tl.tensor):
    code = "*fp16"


class Ints(tl.tensor):
    code = "*i32"


class Longs(tl.tensor):
    code = "*i64"


class Memory(tl.tensor):
    """Another parameter, or a constant, gives its type."""

    code = "*i8"


class Aligned:
    """To 16 bytes, or of a number, a multiple of 16."""


class Padded(Count, Aligned):
    pass


class AlignedMemory(Memory, Aligned):
    pass


class AlignedFloats(Floats, Aligned):
    pass


class AlignedHalves(Halves, Aligned):
    pass
