import os
import re
import subprocess
from pathlib import Path

import pytest

KERNELS = Path(__file__).parents[2] / "runtime" / "kernels"


@pytest.mark.skipif(
    "ONNXRUNTIME_INCLUDE" not in os.environ,
    reason="set ONNXRUNTIME_INCLUDE to the folder of onnxruntime_c_api.h, as .ci/run does",
)
def test_declarations_match_the_official_header():
    header = (KERNELS / "ort_api.h").read_text()
    entries = re.findall(r"constexpr Entry<[^;]*>\s+(\w+);", header)
    fields = [
        (struct, name)
        for struct, body in re.findall(r"struct (ApiBase|CustomOp) \{(.*?)\};", header, re.S)
        for name in re.findall(r"\(\*(\w+)\)", body)
    ]
    assert len(entries) == header.count("constexpr Entry<") and len(fields) > 10
    program = Path(__file__).with_name("abi_check.cpp").read_text()
    program += "".join(f"ENTRY({name});\n" for name in entries)
    program += "".join(f"FIELD({struct}, {name});\n" for struct, name in fields)

    includes = [f"-I{KERNELS}", f"-I{os.environ['ONNXRUNTIME_INCLUDE']}"]
    command = ["c++", "-std=c++20", "-fsyntax-only", *includes, "-x", "c++", "-"]
    result = subprocess.run(command, input=program, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr
