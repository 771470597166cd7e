import json
import os
import subprocess
import sys

import pytest
from datasets import Dataset

from tests import hub, tiny


@pytest.fixture
def server(source, tmp_path):
    (source / "pytorch_model.bin").write_text("a pickle")
    dense = tmp_path / "dense"
    dense.mkdir()
    (dense / "config.json").write_text('{"model_type": "llama"}')
    (dense / "model.safetensors").write_text("many gigabytes")
    stories = tmp_path / "stories"
    stories.mkdir()
    for split, rows in (("train", 32), ("test", 64)):
        texts = [f"This is story number {row:010}" for row in range(rows)]  # 31 tokens
        Dataset.from_dict({"text": texts}).to_parquet(stories / f"{split}.parquet")
    with hub.serve({"lab/moe": source, "lab/dense": dense, "lab/stories": stories}) as server:
        yield server


@pytest.fixture
def compress(server, tmp_path):
    # The hub's clients read their address once, at import.
    settings = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": tmp_path / "hf"}
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    command = [sys.executable, "-m", "mobe_export", "compress", "--out", "out", "--effort", "fast"]
    return lambda *options: subprocess.run(
        [*command, *options],
        env=environment | settings,
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )


def test_a_model_and_a_data_set_from_the_hub(compress, server, tmp_path):
    result = compress("--in", "lab/moe", "--calibration", "lab/stories")
    assert result.returncode == 0, result.stderr
    record = json.loads((tmp_path / "out" / "config.json").read_text())["record"]
    assert record["source"] == {"name": "lab/moe", "revision": hub.COMMIT}
    assert (
        record["calibration_tokens"] == 32 * (31 + 1) == 8 * tiny.COMMON["max_position_embeddings"]
    )
    assert not server.fetched & {"lab/moe/pytorch_model.bin", "lab/stories/test.parquet"}


def test_a_model_that_will_be_refused_is_not_downloaded(compress, server):
    assert "dense model" in compress("--in", "lab/dense").stderr
    assert server.fetched == {"lab/dense/config.json"}


@pytest.mark.parametrize("options", [["--in"], ["--in", "lab/moe", "--calibration"]])
def test_an_unknown_name(compress, options):
    result = compress(*options, "lab/absent")
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith(f"Error: {options[-1]} lab/absent is not")
