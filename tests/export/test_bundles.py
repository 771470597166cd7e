"""Bundles in a fresh environment, and the samples."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest

import mobe_export
import mobe_runtime
from mobe_export import MobeError
from mobe_export.bundle import ARM_COMPILER
from tests import tiny
from tests.kernels.hosts import ROOT
from tests.runtime.serving import serving

SAMPLES, TEXT = ROOT / "samples", "The river rose"


def output(*command, **options):
    return subprocess.run(command, stdout=subprocess.PIPE, check=True, **options).stdout.decode()


@pytest.fixture(scope="module")
def path(tmp_path_factory, short_text):
    folder = tmp_path_factory.mktemp("bundles")
    source = tiny.save(folder / "source", "qwen3")
    (source / "README.md").write_text("---\nlicense: mit\n---\n")
    (source / "LICENSE").write_text("Permission is granted.")
    mobe_export.convert(source, folder / "a model.onnx", effort="fast", calibration=short_text)
    return folder / "a model.onnx"


@pytest.fixture(scope="module")
def greedy(path):
    """The tokens of TEXT and the 16 that follow."""
    (answer,) = mobe_runtime.load(path).complete([TEXT], raw=True, max_new_tokens=16)
    return tiny.tokenizer().encode(TEXT) + answer.tokens


def test_a_moved_bundle_runs_with_no_torch_and_in_genai(path, greedy, tmp_path):
    assert mobe_export.package(path, tmp_path / "made").loads_in_genai
    bundle = (tmp_path / "made").rename(tmp_path / "moved elsewhere")
    output("sha256sum", "--check", "SHA256SUMS", cwd=bundle)
    card = (bundle / "README.md").read_text()
    assert "`mit`" in card and "from the original" in card and "parameters removed" in card
    assert (bundle / "LICENSE").read_text() == "Permission is granted."

    python = tmp_path / "fresh" / "bin" / "python"
    output(sys.executable, "-m", "venv", "--without-pip", tmp_path / "fresh")
    install = [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-compile"]
    output(*install, "-r", bundle / "requirements.txt", "onnxruntime-genai")
    assert not [*(tmp_path / "fresh").glob("lib/*/site-packages/torch*")]
    options = ["--model", path.name, "--prompt", "Hi", "--max-new-tokens", "9"]
    answer = output(python, "-m", "mobe_runtime", "generate", *options, cwd=bundle)
    assert answer == mobe_export.generate(path, "Hi", max_new_tokens=9) + "\n"
    printed = output(python, SAMPLES / "with_genai.py", bundle, TEXT)
    assert printed.startswith(f"{greedy}\n{TEXT}")


def test_force_replaces_a_bundle_and_nothing_else(path, tmp_path):
    out = tmp_path / "bundle"
    mobe_export.package(path, out)
    with pytest.raises(MobeError, match="--force"):
        mobe_export.package(path, out, purpose="server")
    mobe_export.package(path, out, purpose="server", force=True)
    command = json.loads((out / "Dockerfile").read_text().partition("ENTRYPOINT")[2])
    refusal = subprocess.run(
        [sys.executable, *command[1:]], cwd=out, capture_output=True, text=True
    )
    assert "MOBE_API_KEY" in refusal.stderr and "uvicorn" in (out / "requirements.txt").read_text()

    (out / "notes.txt").write_text("mine")
    with pytest.raises(MobeError, match="more than a bundle"):
        mobe_export.package(path, out, force=True)


@pytest.mark.skipif(not shutil.which(ARM_COMPILER), reason=f"{ARM_COMPILER} is not installed")
def test_a_bundle_for_arm(path, tmp_path):
    mobe_export.package(path, tmp_path / "arm", platform="linux-aarch64")
    described = output("readelf", "-Wh", "--dyn-syms", tmp_path / "arm/mobe_runtime/libmobe_ops.so")
    assert "AArch64" in described and "RegisterCustomOps" in described


def test_the_python_samples(path, greedy):
    answer = mobe_export.generate(path, "Name a river.", max_new_tokens=24)
    assert output(sys.executable, SAMPLES / "python_api.py", path).startswith(answer)
    with serving(path) as server:
        assert output(sys.executable, SAMPLES / "openai_client.py", server.url) == answer + "\n"
    plain = output(
        sys.executable, SAMPLES / "plain_onnxruntime.py", path, TEXT, mobe_runtime.library_path()
    )
    assert plain == tiny.tokenizer().decode(greedy, skip_special_tokens=True) + "\n"


@pytest.mark.skipif("ONNXRUNTIME_INCLUDE" not in os.environ, reason="see .ci/run")
def test_the_cpp_sample(path, greedy, tmp_path):
    (library,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    (tmp_path / "libonnxruntime.so.1").symlink_to(library)
    flags = ["-std=c++20", f"-I{os.environ['ONNXRUNTIME_INCLUDE']}", f"-Wl,-rpath,{tmp_path}"]
    output("c++", *flags, SAMPLES / "generate.cpp", library, "-o", tmp_path / "generate")
    prompt = map(str, greedy[: len(TEXT)])
    printed = output(tmp_path / "generate", path, mobe_runtime.library_path(), *prompt)
    assert [*map(int, printed.split())] == greedy[len(TEXT) :]
