"""MoBE checkpoints in transformers, optimum and lm-evaluation-harness."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, pipeline

import mobe_export
import mobe_runtime
from mobe_export import MobeError
from tests import folders, tiny
from tests.families import lookalikes
from tests.families.published import PUBLISHED
from tests.parity import assert_close

IDS = torch.tensor([tiny.tokenizer().encode("The river rose")])


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("granite", {"share_bases": "global"}),
        ("mixtral", {}),
        ("deepseek-v3", {}),
        ("gpt-oss", {"form": "mix"}),
        ("ling-lite", {}),
    ],
)
def test_it_loads_at_its_compressed_size_and_saves_its_changes(name, form, tmp_path):
    source, _ = lookalikes.save(tmp_path, PUBLISHED[name])
    options = {"reduction": 0.1, "effort": "fast", "calibration": "none", **form}
    report = mobe_export.compress(source, tmp_path / "mobe", **options)
    mobe_export.expand(tmp_path / "mobe", tmp_path / "plain")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "mobe", dtype=torch.float32)
    assert model.num_parameters() == pytest.approx(report.parameters, rel=0.002)
    assert_close(
        model(IDS).logits.detach().numpy(), lookalikes.reference(tmp_path / "plain")(IDS).logits
    )

    before = model(IDS).logits
    before.square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.05).step()
    model.save_pretrained(tmp_path / "mobe")
    after = AutoModelForCausalLM.from_pretrained(tmp_path / "mobe")(IDS).logits
    assert torch.allclose(after, model(IDS).logits, atol=1e-5) and not torch.allclose(after, before)


def test_a_pipeline_generates_what_the_expanded_checkpoint_does(compressed):
    options = {"max_new_tokens": 12, "do_sample": False}
    expected = folders.expanded(compressed).generate(IDS, **options)
    (answer,) = pipeline("text-generation", compressed)(
        "The river rose", return_tensors=True, **options
    )
    assert answer["generated_token_ids"] == expected[0].tolist()
    with pytest.raises(MobeError, match="does not take quantization_config"):
        AutoModelForCausalLM.from_pretrained(compressed, quantization_config={"bits": 4})


def test_loading_fails_loudly_until_our_package_is_imported(compressed):
    program = """if True:
        import sys, pytest
        from transformers import AutoModelForCausalLM
        with pytest.raises(ValueError, match="mobe"):
            AutoModelForCausalLM.from_pretrained(sys.argv[1])
        import mobe_export
        AutoModelForCausalLM.from_pretrained(sys.argv[1])
    """
    subprocess.run([sys.executable, "-c", program, compressed], check=True)


def test_optimums_command_converts(granite, tmp_path):
    command = [Path(sys.executable).with_name("optimum-cli"), "export", "mobe", "--model", granite]
    subprocess.run([*command, tmp_path, "--reduction", "0", "--precision", "int8"], check=True)
    assert mobe_runtime.load(tmp_path / "model.onnx").decoder.vocabulary == 261


def test_the_harness_class_scores_long_text_and_generates(granite, exported):
    from lm_eval.api.registry import get_model

    import mobe_export.harness  # noqa: F401 - registers it

    scored, text = get_model("mobe").create_from_arg_string(f"model={exported}"), "The river rose"
    ids = torch.cat([torch.zeros(1, 1, dtype=torch.long), IDS], 1)
    logprobs = tiny.reference(granite)(ids).logits[0, :-1].log_softmax(-1)
    (total,) = scored.loglikelihood_rolling([SimpleNamespace(args=(text,))])
    assert total == pytest.approx(float(logprobs.gather(1, IDS.T).sum()), abs=1e-3)
    request = SimpleNamespace(args=(text, {"until": ["☃"], "max_gen_toks": 5}))
    expected = mobe_runtime.load(exported).generate(text, raw=True, max_new_tokens=5)
    assert scored.generate_until([request]) == [expected]
