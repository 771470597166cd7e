"""`package` as a function."""

import hashlib
import json
import re
import shlex
import shutil
import subprocess
import tempfile
from importlib.metadata import distribution
from pathlib import Path

from onnx.external_data_helper import ExternalDataInfo

import mobe_runtime
from mobe_converters.files import folder_bytes, require_space, staged, writing
from mobe_converters.onnx_export.stages import whole_model
from mobe_converters.options import PLATFORMS, PURPOSES, require_choice
from mobe_converters.progress import SILENT, Progress
from mobe_converters.reports import Bundle
from mobe_export.card import card_text
from mobe_export.genai import genai_files
from mobe_export.outputs import CHECKSUMS, StrPath, bundle_output, require_apart
from mobe_runtime import contract
from mobe_runtime.decoder import Decoder
from mobe_runtime.errors import MobeError

_RUNTIME_NEEDS = ("click", "jinja2", "numpy", "tokenizers")
_SERVER_NEEDS = ("fastapi", "prometheus-client", "uvicorn")
ARM_COMPILER = "aarch64-linux-gnu-g++"
ARM_OPTIONS = ("-DCMAKE_SYSTEM_NAME=Linux", f"-DCMAKE_CXX_COMPILER={ARM_COMPILER}")
_DOCKERFILE = """\
FROM python:3.14-slim
WORKDIR /model
COPY requirements.txt .
RUN pip install --no-cache-dir -r requirements.txt
COPY . .
USER nobody
EXPOSE 8000
ENTRYPOINT {command}
"""


def _requirements(purpose: str, on_gpu: bool) -> str:
    wanted = _RUNTIME_NEEDS + _SERVER_NEEDS * (purpose == "server")
    ours = [line.partition(";")[0] for line in distribution("mobe-export").requires or []]
    lines = {re.split(r"[^\w-]", line)[0]: line for line in ours}
    engine = contract.CUDA_REQUIREMENT if on_gpu else lines["onnxruntime"]
    return "".join(f"{line}\n" for line in (engine, *map(lines.get, wanted)))


def _cross_compile(out: Path) -> None:
    if not (shutil.which(ARM_COMPILER) and shutil.which("cmake")):
        raise MobeError(
            f"--platform linux-aarch64 needs cmake and {ARM_COMPILER}. On Debian or Ubuntu: "
            "apt install cmake g++-aarch64-linux-gnu."
        )
    sources = Path(mobe_runtime.library_path()).parent / "sources"
    options = ["-DMOBE_CUDA=OFF", "-DCMAKE_BUILD_TYPE=Release", *ARM_OPTIONS]
    with tempfile.TemporaryDirectory() as folder:
        for command in (["-S", str(sources), "-B", folder, *options], ["--build", folder, "-j4"]):
            result = subprocess.run(["cmake", *command], capture_output=True, text=True)
            if result.returncode:
                raise MobeError(f"Compiling for linux-aarch64 failed: {result.stderr.strip()}")
        shutil.copyfile(Path(folder) / out.name, out)


def _copy_runtime(folder: Path, platform: str | None) -> Path:
    """Gives the library's place in the bundle."""
    package, library = Path(mobe_runtime.__file__).parent, Path(mobe_runtime.library_path())
    left_out = shutil.ignore_patterns("__pycache__", "sources", "*.so")
    copy = shutil.copytree(package, folder / package.name, ignore=left_out)
    licence = distribution("mobe-export").read_text("licenses/LICENSE")
    (copy / "LICENSE").write_text(licence or "Apache-2.0\n", "utf-8")
    if platform:
        _cross_compile(copy / library.name)
    else:
        shutil.copyfile(library, copy / library.name)
    return Path(package.name, library.name)


def _checksums(folder: Path) -> str:
    lines = []
    for file in sorted(filter(Path.is_file, folder.rglob("*"))):
        with file.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
        lines.append(f"{digest}  {file.relative_to(folder).as_posix()}\n")
    return "".join(lines)


def _texts(decoder: Decoder, purpose: str, on_gpu: bool) -> dict[str, str]:
    card = json.loads(decoder.properties.get(contract.CARD_KEY, "{}"))
    verb = "serve" if purpose == "server" else "chat"
    run = ["python", "-m", "mobe_runtime", verb, "--model", decoder.path.name]
    run += ["--device", "cuda"] * on_gpu
    commands = [
        f"sha256sum --check {CHECKSUMS}",
        "pip install -r requirements.txt",
        shlex.join(run),
    ]
    texts = {"requirements.txt": _requirements(purpose, on_gpu)}
    if purpose == "server":
        texts["Dockerfile"] = _DOCKERFILE.format(command=json.dumps([*run, "--host", "0.0.0.0"]))
        gpus = " --gpus all" * on_gpu
        commands.append(
            f"docker build -t mobe . && docker run{gpus} -e MOBE_API_KEY -p 8000:8000 mobe"
        )
    if card.get("licence_text"):
        texts["LICENSE"] = card["licence_text"]
    return texts | {"README.md": card_text(card, commands)}


def package(
    model: StrPath,
    out: StrPath,
    *,
    purpose: str = PURPOSES[0],
    platform: str | None = None,
    force: bool = False,
    progress: Progress = SILENT,
) -> Bundle:
    """A folder that runs the model with no torch, transformers or compiler. `purpose` is --for."""
    require_choice("--for", purpose, PURPOSES)
    require_choice("--platform", platform or PLATFORMS[0], PLATFORMS)
    folder, decoder = bundle_output(out, force), Decoder(Path(model).expanduser())
    require_apart(folder, "--out", [decoder.path])
    graph = whole_model(decoder.path).graph
    # ONNX Runtime has refused any that lies outside the model's folder.
    names = {ExternalDataInfo(tensor).location for tensor in graph.initializer} - {""}
    files = [decoder.path, *(decoder.path.parent / name for name in names)]
    require_space([(folder, sum(file.stat().st_size for file in files))])
    is_for_gpu = decoder.properties.get(contract.TARGET_KEY) == "cuda"
    texts = _texts(decoder, purpose, is_for_gpu and purpose == "server" and not platform)
    progress.start("Packaging", 1)
    with staged([folder]) as staging, writing(folder):
        made = staging / folder.name
        library = _copy_runtime(made, platform)
        for file in files:
            shutil.copyfile(file, made / file.name)
        for_genai = genai_files(decoder, graph, library) if purpose == "edge" else {}
        for name, text in (texts | for_genai).items():
            (made / name).write_text(text, "utf-8")
        (made / CHECKSUMS).write_text(_checksums(made), "utf-8")
    progress.advance()
    return Bundle(str(folder), folder_bytes(folder), bool(for_genai))
