"""What the checkpoints that tests write hold, and how far they are from each other."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

import mobe_export
from tests import tiny


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def stored_tensors(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def edit_weights(folder, change):
    tensors = load_file(folder / "model.safetensors")
    edited = {name: change(name, tensor).contiguous() for name, tensor in tensors.items()}
    save_file(edited, folder / "model.safetensors", {"format": "pt"})
    return folder


def config(folder):
    return json.loads((folder / "config.json").read_text())


def expanded(folder):
    """The checkpoint in transformers."""
    plain = folder.with_name(f"{folder.name}-plain")
    mobe_export.expand(folder, plain, force=True)
    return tiny.reference(plain)


def divergence(original, other, ids=None):
    """Of two of transformers' models."""
    if ids is None:
        text = "The river rose in the night, and by morning " * 2
        ids = torch.tensor([tiny.tokenizer().encode(text)])
    p, q = (model(ids).logits.log_softmax(-1) for model in (original, other))
    return float((p.exp() * (p - q)).sum(-1).mean())


def with_planted_error(checkpoint, copy):
    """Random experts have no error that a short text could teach away. Louder norms are one."""
    for file in shutil.copytree(checkpoint, copy).glob("model-*.safetensors"):
        tensors = load_file(file).items()
        louder = {k: v * 1.3 if "post_attention_layernorm.w" in k else v for k, v in tensors}
        save_file(louder, file.with_suffix(".new"))
        file.with_suffix(".new").replace(file)
    return copy
