"""`bench` as a function."""

import json
import subprocess
import sys
from itertools import product
from os import PathLike, fspath
from typing import Any

from mobe_converters.calibration.documents import HELD_OUT, plain_text, read_file
from mobe_converters.options import BenchOptions
from mobe_converters.progress import SILENT, Progress
from mobe_converters.reports import Benchmark, Timing
from mobe_runtime.errors import MobeError

# The shell forks it, or it would start with this process's peak memory as its own.
_FRESH_PROCESS = ["sh", "-c", '"$0" -m mobe_runtime.timing; exit $?', sys.executable]


def bench(
    model: str | PathLike[str], *, device: str = "cpu", progress: Progress = SILENT, **options: Any
) -> Benchmark:
    """Times an ONNX file, in a new process for each case. `options` are `BenchOptions`' fields."""
    settings, timings = BenchOptions(**options), []
    text = "\n\n".join(map(plain_text, read_file(HELD_OUT)))
    common: dict[str, Any] = {"path": fspath(model), "device": device, "text": text}
    common |= {"steps": settings.steps, "rounds": settings.rounds}
    threads: tuple[int | None, ...] = settings.threads or (None,)
    cases = [*product(settings.prompt_tokens, settings.batch, threads)]
    progress.start("Timing", len(cases))
    for counts in cases:
        case: dict[str, Any] = dict(zip(("prompt_tokens", "batch", "threads"), counts, strict=True))
        request = json.dumps(common | case)
        result = subprocess.run(_FRESH_PROCESS, input=request, capture_output=True, text=True)
        if result.returncode:
            raise MobeError(result.stderr.strip().rpartition("\n")[2])
        timings.append(Timing(**case, **json.loads(result.stdout)))
        progress.advance()
    return Benchmark(timings)
