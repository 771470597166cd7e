import json
import os
import subprocess
import sys
from functools import partial

import pytest
from datasets import Dataset

from tests import folders, hub, tiny
from tests.families import lookalikes
from tests.families.published import PUBLISHED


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
def python(server, tmp_path):
    # The hub's clients read their address once, at import.
    settings = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": tmp_path / "hf"}
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    return lambda *arguments: subprocess.run(
        [sys.executable, *arguments],
        env=environment | settings,
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )


@pytest.fixture
def compress(python):
    return partial(python, "-m", "mobe_export", "compress", "--out", "out", "--effort", "fast")


@pytest.fixture
def shards(server, tmp_path):
    """Of lab/big, which has one for each layer. The last holds only the prediction layer."""
    published, _ = lookalikes.save(tmp_path / "made", PUBLISHED["deepseek-v3"])
    tensors, settings = folders.stored_tensors(published), folders.config(published)
    server.repositories["lab/big"] = lookalikes.write(tmp_path / "big", settings, tensors, by_layer)
    return sorted(file.name for file in (tmp_path / "big").glob("*.safetensors"))


def by_layer(name):
    return int(name.split(".")[2]) + 1 if name.startswith("model.layers.") else 0


def weights(names):
    return sorted(name for name in names if name.endswith(".safetensors"))


def cached(tmp_path):
    return weights(file.name for file in (tmp_path / "hf" / "hub").glob("*/snapshots/*/*"))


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


def test_a_gated_model(compress, server):
    server.gated.add("lab/moe")
    assert "lab/moe is gated" in compress("--in", "lab/moe").stderr.splitlines()[-1]


def test_a_dry_run_fetches_no_weights_and_writes_nothing(python, server, shards, tmp_path):
    command = ["convert", "--in", "lab/big", "--out", "m.onnx", "--dry-run", "--json"]
    plan = json.loads(python("-m", "mobe_export", *command).stdout)
    assert plan["download_bytes"] == sum((tmp_path / "big" / f).stat().st_size for f in shards)
    assert not weights(server.downloads) and not [*tmp_path.glob("m.onnx*")]


def test_a_lost_download_resumes_and_each_shard_comes_once(
    compress, server, shards, short_text, tmp_path
):
    server.lost.add(shards[-2])
    failed = compress("--in", "lab/big", "--calibration", short_text).stderr
    assert shards[-2] in failed.splitlines()[-1] and "Traceback" not in failed

    server.lost.clear()
    resumed = compress("--in", "lab/big", "--calibration", short_text)
    assert resumed.returncode == 0 and "resuming" in resumed.stderr
    assert weights(server.downloads) == cached(tmp_path) == shards[:-1]


def test_a_single_pass_drops_only_what_it_fetched(python, server, shards, short_text, tmp_path):
    program = """if True:
        import sys, pathlib, huggingface_hub, mobe_export
        class Watcher(mobe_export.Progress):
            def advance(self, *_):
                print(len([*pathlib.Path("work").glob("*/shards/*.safetensors")]))
        huggingface_hub.hf_hub_download("lab/big", sys.argv[1])
        options = {"effort": "fast", "calibration": sys.argv[2], "progress": Watcher()}
        mobe_export.convert("lab/big", "m.onnx", single_pass=True, work_dir="work", **options)
    """
    result = python("-c", program, shards[1], short_text)
    assert result.returncode == 0, result.stderr
    assert max(map(int, result.stdout.split())) == 2  # the vocabulary's and a layer's
    assert weights(server.downloads) == shards[:-1] and cached(tmp_path) == [shards[1]]
    assert not [*(tmp_path / "work").iterdir()]
