"""Small random checkpoints with a published one's names, encodings and leftovers."""

import copy
import json
import re
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests import folders, tiny
from tests.families import ling

SHARDS = 3
LONGEST_TEXT = 24  # that tests run


def _config(settings):
    """transformers runs Kimi as a DeepSeek-V3, and never takes Phi's factors for long texts."""
    settings = copy.deepcopy(settings)
    if settings["model_type"] == "kimi_k2":
        settings["model_type"] = "deepseek_v3"
    if settings.get("original_max_position_embeddings", LONGEST_TEXT) < LONGEST_TEXT:
        rope = settings["rope_scaling"]
        rope |= {"short_factor": rope["long_factor"], "short_mscale": rope["long_mscale"]}
    return AutoConfig.for_model(**settings)


def random_weights(settings):
    """Under their published names."""
    torch.manual_seed(0)
    if settings["model_type"] == "bailing_moe":
        return ling.random_weights(settings)
    model = AutoModelForCausalLM.from_config(_config(settings), dtype=torch.float32)
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 or name.endswith("bias"):  # they start at one or zero
            tensor += 0.2 * torch.randn_like(tensor)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return {k: v.clone() for k, v in folders.stored_tensors(Path(folder)).items()}


def write(folder, settings, tensors, shard_of=None):
    """By default, in shards that cut across the layers."""
    folder.mkdir(parents=True)
    names, weight_map = sorted(tensors), {}
    places = {k: shard_of(k) if shard_of else i * SHARDS // len(names) for i, k in enumerate(names)}
    count = max(places.values()) + 1
    for shard in range(count):
        file = f"model-{shard + 1:05}-of-{count:06}.safetensors"
        own = [name for name in names if places[name] == shard]
        held = {name: tensors[name].clone(memory_format=torch.contiguous_format) for name in own}
        save_file(held, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(own, file)
    total = sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(settings))
    tiny.tokenizer().save_pretrained(folder)
    return folder


def _leftovers(published, tensors):
    depth = published.settings["num_hidden_layers"]
    leftovers = {
        f"model.layers.{layer}.{name}": torch.ones(shape)
        for layer in range(depth)
        for name, shape in published.strays.items()
    }
    if published.settings.get("num_nextn_predict_layers"):
        last, extra = (f"model.layers.{layer}." for layer in (depth - 1, depth))
        leftovers |= {k.replace(last, extra): v for k, v in tensors.items() if last in k}
        leftovers[f"{extra}embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
    return leftovers


def save(folder, published):
    """Also writes the values that it stands for, as a plain checkpoint. Gives both folders."""
    settings, encoder, stored, values = published.settings, published.encoder, {}, {}
    for name, weight in random_weights(settings).items():
        parts, values[name] = encoder.encode(name, weight)
        stored |= parts
    quantisation = {"quantization_config": encoder.config} if encoder.config else {}
    return (
        write(
            folder / "published", settings | quantisation, stored | _leftovers(published, stored)
        ),
        write(folder / "values", settings, values),
    )


def reference(folder):
    settings = folders.config(folder)
    if settings["model_type"] == "bailing_moe":
        return ling.Ling(settings, folders.stored_tensors(folder))
    return tiny.reference(folder, config=_config(settings))


def is_routed(name):
    return bool(re.search(r"\.experts\..*(weight|proj)$|moe\.(in|out)put_linear", name))


def assert_experts_survive(source, plain):
    """The model is far nearer to its source than one with no routed experts is."""
    emptied = {k: v * (not is_routed(k)) for k, v in folders.stored_tensors(source).items()}
    without = write(plain.with_name("emptied"), folders.config(source), emptied)
    original = reference(source)
    ours, worst = (folders.divergence(original, reference(each)) for each in (plain, without))
    assert 0 < ours < worst / 2
