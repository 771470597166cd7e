"""Each fault gets one message that names it and a non-zero exit, and leaves nothing behind."""

import resource
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file, save_file

import mobe_export
from mobe_converters.files import exclusive
from mobe_converters.onnx_export import graph
from mobe_export.cli import main
from tests import tiny

pytestmark = pytest.mark.usefixtures("few_tokens")

EXPERTS = "model.layers.1.block_sparse_moe.input_linear.weight"
QUERIES = "model.layers.0.self_attn.q_proj.weight"


def refusal(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 1 and not result.stdout
    *before, message = result.stderr.splitlines()
    assert message.startswith("Error: ") and not any("Error" in line for line in before)
    return message


def convert(source, out, *options):
    return refusal("convert", "--in", source, "--out", out, "--effort", "fast", *options)


def edit_tensors(change, name="model.safetensors"):
    def damage(folder):
        tensors = {key: value.clone() for key, value in load_file(folder / name).items()}
        change(tensors)
        save_file(tensors, folder / name)

    return damage


def edit_config(**changes):
    return lambda folder: tiny.edit_json(folder / "config.json", **changes)


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-50])


def remove(name):
    return lambda folder: (folder / name).unlink()


def pickled(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def sharded(damage):
    def reshard(folder):
        shutil.rmtree(folder)
        tiny.save(folder, saving={"max_shard_size": "700KB"})
        damage(folder)

    return reshard


def escaping_index(folder):
    tiny.edit_json(folder / "model.safetensors.index.json", weight_map={"a": "../x.safetensors"})


FAULTS = {
    "config.json: No such file": remove("config.json"),
    "config.json is not valid JSON": cut("config.json"),
    "neither model.safetensors": remove("model.safetensors"),
    "model.safetensors is cut short": cut("model.safetensors"),
    "model-00002-of-00002.safetensors is missing": sharded(
        remove("model-00002-of-00002.safetensors")
    ),
    "files in its own folder": sharded(escaping_index),
    "pickled": pickled,
    "tokenizer.json is missing": remove("tokenizer.json"),
    "tokenizer.json is not valid JSON": cut("tokenizer.json"),
    f"{EXPERTS} is missing": edit_tensors(lambda tensors: tensors.pop(EXPERTS)),
    f"{QUERIES} is missing": edit_tensors(lambda tensors: tensors.pop(QUERIES)),
    "lm_head.weight is missing": edit_config(tie_word_embeddings=False),
    f"{EXPERTS} in": edit_tensors(lambda tensors: tensors[EXPERTS][9, 70, 3].fill_(torch.nan)),
    "NaN or infinite": edit_tensors(lambda tensors: tensors[QUERIES][0, 0].fill_(-torch.inf)),
    "is F8_E4M3": edit_tensors(lambda t: t.update({QUERIES: t[QUERIES].to(torch.float8_e4m3fn)})),
    "config.json implies [10, 96, 96]": edit_config(intermediate_size=48),
    "dense model (llama)": lambda f: (f / "config.json").write_text('{"model_type": "llama"}'),
    "family 'novel_moe' is not supported": edit_config(model_type="novel_moe"),
    "the method 'awq'": edit_config(quantization_config={"quant_method": "awq"}),
    "hidden_act 'gelu'": edit_config(hidden_act="gelu"),
    "rope type 'dynamic'": edit_config(
        rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    ),
    "num_experts_per_tok": edit_config(num_experts_per_tok=11),
    "num_hidden_layers": edit_config(num_hidden_layers=10**7),
    "config.json is not a valid config": edit_config(hidden_size="wide"),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_damaged_source(cause, source, tmp_path):
    FAULTS[cause](source)
    assert cause in convert(source, tmp_path / "model.onnx")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    "options",
    [
        ("--reduction", "25"),
        ("--reduction", "nan"),
        ("--reduction", "0.8"),
        ("--max-size", "10kB"),
        ("--max-size", "900"),
        ("--max-size", "1GB", "--precision", "int8"),
        ("--seed", "-1"),
        ("--device", "abacus"),
        ("--device", "cuda:99"),
        ("--out", "model.gguf"),
        ("--in", "/no/such/folder"),
    ],
)
def test_a_bad_option(options, granite, tmp_path):
    assert options[0] in convert(granite, tmp_path / "model.onnx", *options)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("cause", "damage"),
    [
        ("format_version 2", edit_config(format_version=2)),
        ("has no factored", edit_config(factored=None)),
        ("bases-00000.safetensors is missing", remove("bases-00000.safetensors")),
        (
            "points outside its pool",
            edit_tensors(
                lambda t: [value.fill_(99) for key, value in t.items() if key.endswith(".index")],
                "model-00002-of-00003.safetensors",
            ),
        ),
    ],
)
@pytest.mark.parametrize("command", ["export", "expand"])
def test_a_damaged_mobe_checkpoint(cause, damage, command, compressed, tmp_path):
    folder = shutil.copytree(compressed, tmp_path / "mobe")
    damage(folder)
    assert cause in refusal(command, "--in", folder, "--out", tmp_path / "out.onnx")
    assert list(tmp_path.iterdir()) == [folder]


def test_the_wrong_kind_of_checkpoint(granite, compressed, tmp_path):
    assert "already a MoBE" in convert(compressed, tmp_path / "model.onnx")
    assert "plain checkpoint" in refusal("expand", "--in", granite, "--out", tmp_path / "plain")


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data"])
def test_an_existing_output_goes_only_when_forced_and_all_is_well(name, source, tmp_path):
    existing, out = tmp_path / name, tmp_path / "model.onnx"
    existing.write_text("precious")
    assert f"{name} already exists" in convert(source, out)
    damaged = shutil.copytree(source, tmp_path / "damaged")
    FAULTS["NaN or infinite"](damaged)
    refusal("export", "--in", damaged, "--out", out, "--force")
    assert existing.read_text() == "precious"

    forced = CliRunner().invoke(main, ["export", "--in", str(source), "--out", str(out), "--force"])
    assert forced.exit_code == 0 and existing.stat().st_size > 1000


def test_force_replaces_neither_the_source_nor_a_folder_of_other_things(source, tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "cat.jpg").write_text("precious")
    before = sorted(tmp_path.rglob("*"))
    command = ["compress", "--in", source, "--force", "--out"]
    assert "more than a checkpoint" in refusal(*command, tmp_path / "photos")
    assert "would replace" in refusal(*command, source)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_second_run_on_the_same_output(granite, tmp_path):
    with exclusive(tmp_path / "model.onnx"):
        assert "Another run is writing" in convert(granite, tmp_path / "model.onnx")


def test_a_dry_run_measures_the_work_folders_own_disk(granite, tmp_path, monkeypatch):
    work = tmp_path / "mounted"
    work.mkdir()
    monkeypatch.setattr(shutil, "disk_usage", lambda at: SimpleNamespace(free=2**40 * (at != work)))
    needs = mobe_export.estimate(granite, tmp_path / "model.onnx", work_dir=work)
    assert str(work) in needs.shortfalls[0]


def test_too_little_disk_is_known_before_any_work(granite, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1_000_000))
    assert "Not enough disk space" in convert(granite, tmp_path / "model.onnx")
    assert not any(tmp_path.iterdir())


@contextmanager
def disk_fills_at(size):
    """The system refuses to write further, as on a disk that something else has filled."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("command", ["convert", "export", "expand"])
def test_a_disk_that_fills_on_the_way(command, granite, compressed, tmp_path):
    source = granite if command == "convert" else compressed
    with disk_fills_at(50_000):
        message = refusal(command, "--in", source, "--out", tmp_path / "out.onnx")
    assert f"Cannot write {tmp_path}" in message and "too large" in message
    assert not any(tmp_path.iterdir())


def test_an_export_that_fails_its_own_check_is_not_published(granite, tmp_path, monkeypatch):
    monkeypatch.setattr(graph, "ZERO_POINT", 140)
    assert "logits differ" in refusal("export", "--in", granite, "--out", tmp_path / "model.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx.mobe-work"]


def test_no_code_from_a_checkpoint_runs(source, tmp_path):
    marker = tmp_path / "ran"
    (source / "custom.py").write_text(f"open({str(marker)!r}, 'w')\nclass Custom: ...\n")
    classes = dict.fromkeys(["AutoConfig", "AutoModelForCausalLM"], "custom.Custom")
    tiny.edit_json(source / "config.json", auto_map=classes)
    tiny.edit_json(
        source / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.Custom"] * 2}
    )
    command = ["compress", "--in", str(source), "--out", str(tmp_path / "out"), "--effort", "fast"]
    assert CliRunner().invoke(main, command, input="y\n").exit_code == 0
    assert not marker.exists() and not (tmp_path / "out" / "custom.py").exists()


def test_a_config_cannot_ask_for_a_kernel_from_the_hub(source, tmp_path):
    names = ["attn_implementation", "experts_implementation"]
    names += [f"_{name}" for name in names] + [f"_{name}_internal" for name in names]
    tiny.edit_json(source / "config.json", **dict.fromkeys(names, "no such implementation"))
    command = ["export", "--in", str(source), "--out", str(tmp_path / "model.onnx")]
    assert CliRunner().invoke(main, command).exit_code == 0


@pytest.mark.parametrize(
    "damage",
    [remove("model.onnx"), cut("model.onnx"), remove("model.onnx.data"), cut("model.onnx.data")],
)
def test_a_damaged_onnx_file(damage, exported, tmp_path):
    folder = shutil.copytree(exported.parent, tmp_path / "copy")
    damage(folder)
    message = refusal("generate", "--model", folder / "model.onnx", "--prompt", "Hello")
    assert str(folder / "model.onnx") in message and ".cc:" not in message
