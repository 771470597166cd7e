"""The format of the MoBE paper's authors, against experts that are rebuilt by its formula."""

import pytest
import torch
from torch.nn import functional

import mobe_export
from mobe_export import MobeError
from tests import folders, tiny
from tests.families import lookalikes
from tests.families.published import PUBLISHED
from tests.parity import assert_matches, open_session

BASES = 4


def save(folder, name, activation, halves):
    settings = PUBLISHED[name].settings
    dense = lookalikes.random_weights(settings)
    theirs, function = dict(dense), torch.tanh if activation == "tanh" else functional.silu
    experts = settings.get("num_experts") or settings["n_routed_experts"]
    width, hidden, count = settings["moe_intermediate_size"], settings["hidden_size"], len(halves)
    for block in sorted({key.split(".experts.")[0] for key in dense if ".experts." in key}):
        for kind in ("gate", "up"):
            for half, ending in enumerate(halves):
                bases = torch.randn(BASES // count, width, hidden)
                mixing = torch.randn(experts // count, len(bases)).softmax(1)
                theirs |= {f"{block}.B_{kind}{ending}": bases, f"{block}.W_{kind}{ending}": mixing}
                for expert, weights in enumerate(mixing, half * len(mixing)):
                    key = f"{block}.experts.{expert}.{kind}_proj.weight"
                    theirs[key] = torch.randn(width, width) / 20
                    dense[key] = theirs[key] @ function((weights[:, None, None] * bases).sum(0))
    config = settings | {"num_B": BASES, "activation": activation, "torch_dtype": "float32"}
    return (
        lookalikes.write(folder / "theirs", config, theirs),
        lookalikes.write(folder / "dense", settings, dense),
    )


@pytest.mark.parametrize(
    ("name", "activation", "halves"),
    [("qwen3-moe", "silu", [""]), ("deepseek-v3", "tanh", [""]), ("kimi-k2", "silu", ["_0", "_1"])],
)
def test_it_exports_generates_and_expands(name, activation, halves, tmp_path):
    theirs, dense = save(tmp_path, name, activation, halves)
    mobe_export.export(theirs, tmp_path / "model.onnx", precision="fp32")
    for library in (True, False):
        assert_matches(open_session(tmp_path / "model.onnx", library), lookalikes.reference(dense))
    assert mobe_export.generate(tmp_path / "model.onnx", "Hello", max_new_tokens=12)

    mobe_export.expand(theirs, tmp_path / "plain")
    torch.testing.assert_close(*map(folders.stored_tensors, (tmp_path / "plain", dense)))
    assert "num_B" not in folders.config(tmp_path / "plain")


def test_a_wrong_number_of_bases_is_named(tmp_path):
    theirs, _ = save(tmp_path, "qwen3-moe", "silu", [""])
    tiny.edit_json(theirs / "config.json", num_B=BASES + 1)
    with pytest.raises(MobeError, match=r"B_gate .* implies \[5, 40, 96\]"):
        mobe_export.export(theirs, tmp_path / "model.onnx")
