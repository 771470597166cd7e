import json
import math

import pytest
import torch
from click.testing import CliRunner

import mobe_export
from mobe_export.cli import main
from tests import tiny

# The last is longer than the model's context of 128.
STARTS = ["The sky is", "Two and two make", "A", "Über den Wolken ist es", "On and on " * 14 + "it"]
ENDINGS = [" blue", " four, as ever"]


def write_task(folder, name, **settings):
    data = folder / f"{name}.jsonl"
    data.write_text("".join(json.dumps({"start": start}) + "\n" for start in STARTS))
    task = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "doc_to_text": "start",
        "doc_to_target": "{{' blue'}}",
    }
    (folder / f"{name}.yaml").write_text(json.dumps(task | settings))
    return str(folder / f"{name}.yaml")


def likelihood(model, start, ending):
    ids = torch.tensor([tiny.tokenizer().encode(start + ending)])[:, -129:]
    scores = model(ids[:, :-1]).logits.log_softmax(-1).gather(2, ids[:, 1:, None])
    return float(scores[0, -len(ending) :].sum())


def test_the_harness_gets_the_likelihoods_that_transformers_gives(granite, compressed, tmp_path):
    mobe_export.export(compressed, tmp_path / "m.onnx", precision="fp32")
    mobe_export.expand(compressed, tmp_path / "plain")
    choice = {"doc_to_choice": [each.strip() for each in ENDINGS], "doc_to_target": 0}
    tasks = [
        write_task(tmp_path, "ending", output_type="loglikelihood"),
        write_task(tmp_path, "choice", output_type="multiple_choice", **choice),
    ]
    command = ["eval", "--in", tmp_path / "m.onnx", "--against", granite, "--tokens", 128]
    command += ["--json", "--tasks", ",".join(tasks)]
    result = CliRunner().invoke(main, list(map(str, command)), catch_exceptions=False)
    scores = {(s["task"], s["metric"]): s for s in json.loads(result.stdout)["tasks"]}

    for folder, field in ((tmp_path / "plain", "value"), (granite, "reference_value")):
        model = tiny.reference(folder)
        found = torch.tensor([[likelihood(model, s, ending) for ending in ENDINGS] for s in STARTS])
        perplexity = scores["ending", "perplexity"][field]
        assert math.log(perplexity) == pytest.approx(-float(found[:, 0].mean()), abs=1e-3)
        per_letter = found / torch.tensor([len(ending.strip()) for ending in ENDINGS])
        right = (per_letter.argmax(1) == 0).float().mean()
        assert scores["choice", "acc_norm"][field] == pytest.approx(float(right))


def test_tasks_that_cannot_run_are_refused_by_name(granite, tmp_path):
    generating = write_task(tmp_path, "essay", output_type="generate_until")
    for task, cause in ((generating, "essay is of the type generate_until"), ("nope", "nope")):
        with pytest.raises(mobe_export.MobeError, match=cause):
            mobe_export.eval(granite, granite, tasks=[task])
