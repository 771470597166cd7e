import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

import mobe_export
import mobe_runtime
from mobe_runtime import MobeError, decoder
from mobe_runtime.cli import main
from mobe_runtime.generation import GenerationOptions
from mobe_runtime.sampling import Sampling
from mobe_runtime.text import TextCodec
from tests import tiny
from tests.parity import assert_close

MESSAGES = [{"role": "user", "content": "Où est le café?"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Untied, since a random tied model only repeats its last token."""
    folder = tmp_path_factory.mktemp("generation")
    mobe_export.export(tiny.save(folder / "source", "qwen3"), folder / "m.onnx", precision="fp32")
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return mobe_runtime.load(folder / "m.onnx")


@pytest.fixture(scope="module")
def reference(folder):
    return tiny.reference(folder / "source")


def greedy(reference, prompt, count):
    output = reference.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return output[0, len(prompt) :].tolist()


def test_greedy_text_equals_that_of_transformers(model, reference, monkeypatch):
    monkeypatch.setattr(decoder, "PREFILL_CHUNK", 7)
    prompt = tiny.tokenizer().apply_chat_template(MESSAGES, add_generation_prompt=True).input_ids
    expected = tiny.tokenizer().decode(greedy(reference, prompt, 40), skip_special_tokens=True)
    # Bytes of a character that never ended are left out.
    assert model.generate(MESSAGES[0]["content"], max_new_tokens=40) == expected.rstrip("\ufffd")
    assert model.chat(MESSAGES, max_new_tokens=40) == expected.rstrip("\ufffd")
    assert len(set(expected)) > 5


def test_rows_of_one_cache_have_lengths_of_their_own(model, reference):
    random = np.random.default_rng(0)
    rows = [random.integers(1, 261, length).tolist() for length in (30, 1, 11)]
    cache = model.decoder.new_cache(rows=3, capacity=64)
    addresses = [buffer.ctypes.data for buffer in cache.buffers[0].values.values()]
    for row, tokens in enumerate(rows):
        model.decoder.prefill(cache, tokens, row)
    for step in range(6):
        if step == 3:  # a finished row makes way for a new request
            cache.lengths[0], rows[0] = 0, [9, 8, 7]
            model.decoder.prefill(cache, rows[0], row=0)
        for tokens in rows:
            tokens.append(int(random.integers(1, 261)))
        logits = model.decoder.step(cache, [tokens[-1] for tokens in rows])
        for actual, tokens in zip(logits, rows, strict=True):
            assert_close(actual, reference(torch.tensor([tokens])).logits[0, -1])
    assert cache.lengths.tolist() == [len(tokens) for tokens in rows]
    assert addresses == [buffer.ctypes.data for buffer in cache.buffers[0].values.values()]
    with pytest.raises(MobeError, match="cache is full"):
        model.decoder.prefill(cache, [1] * 60, row=2)


def test_it_stops_at_a_stop_token_and_at_the_end_of_the_context(model, reference, monkeypatch):
    tokens = greedy(reference, tiny.tokenizer().encode("abc"), 12)
    metadata = model.decoder.metadata
    monkeypatch.setattr(model.decoder, "metadata", replace(metadata, stop_tokens=[260, tokens[8]]))
    (stopped,) = model.complete(["abc"], raw=True)
    assert (stopped.tokens, stopped.finish_reason) == (
        tokens[: tokens.index(tokens[8]) + 1],
        "stop",
    )

    monkeypatch.setattr(model.decoder, "metadata", replace(metadata, stop_tokens=[]))
    (full,) = model.complete(["a" * 120], raw=True, max_new_tokens=10**12)
    assert (len(full.tokens), full.finish_reason) == (8, "length")


def test_a_batch_of_unequal_prompts_equals_each_alone(model, reference, monkeypatch):
    monkeypatch.setattr(decoder, "PREFILL_CHUNK", 7)
    monkeypatch.setattr("mobe_runtime.model._MOST_ROWS", 3)
    prompts = ["a", "The river rose in the night", "The river fell", "bc", "The river rose", "a"]
    answers = model.complete(prompts, raw=True, max_new_tokens=12)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer.tokens == greedy(reference, tiny.tokenizer().encode(prompt), 12)


def test_the_next_turn_reads_only_what_is_new(folder, monkeypatch):
    model, read = mobe_runtime.load(folder / "m.onnx"), []
    later = [*MESSAGES, {"role": "assistant", "content": "Là."}, {"role": "user", "content": "Où?"}]
    expected = mobe_runtime.load(folder / "m.onnx").chat(later, max_new_tokens=20)
    model.chat(MESSAGES, max_new_tokens=60)
    prefill = model.decoder.prefill
    monkeypatch.setattr(
        model.decoder, "prefill", lambda *call: read.extend(call[1]) or prefill(*call)
    )
    assert model.chat(later, max_new_tokens=20) == expected
    assert tiny.tokenizer().decode(read) == "Là.<end><user>Où?<end><assistant>"


def test_a_stop_string_ends_the_text_and_none_of_it_is_streamed(model):
    options = {"raw": True, "max_new_tokens": 60}
    text = model.generate("The river", **options)
    stop = text[9:12]
    assert (
        "".join(model.stream("The river", stop=["☃", stop], **options)) == text.partition(stop)[0]
    )
    assert model.generate("The river", stop=f"{text[-2:]}☃", **options) == text


def test_the_repetition_penalty_and_logprobs_equal_those_of_transformers(model, reference):
    ids = torch.tensor([tiny.tokenizer().encode("The river")])
    options = {"max_new_tokens": 30, "repetition_penalty": 1.8}
    expected = reference.generate(ids, do_sample=False, **options)
    (answer,) = model.complete(["The river"], raw=True, logprobs=2, **options)
    assert (
        answer.tokens
        == expected[0, ids.shape[1] :].tolist()
        != greedy(reference, ids[0].tolist(), 30)
    )
    logprobs = reference(expected).logits[0, ids.shape[1] - 1 :].log_softmax(-1)
    for given, row in zip(answer.logprobs, logprobs, strict=False):
        assert given.logprob == pytest.approx(float(row[given.token]), abs=1e-3)
        assert [token for token, _ in given.likeliest] == row.topk(2).indices.tolist()


def test_presence_and_frequency_count_only_the_answer():
    sampling = Sampling(presence_penalty=0.5, frequency_penalty=2)
    assert sampling.penalised(np.zeros(4), [0, 1, 2, 2], prompt=1).tolist() == [0, -2.5, -4.5, 0]


def test_the_terminal_chat_keeps_its_turns_until_a_reset(folder, model):
    options = ["chat", "--model", str(folder / "m.onnx"), "--max-new-tokens", "5"]
    result = CliRunner().invoke(main, options, input=f"Hi\n\nYo\n{'x' * 200}\n/reset\nHi\n")
    first = model.generate("Hi", max_new_tokens=5)
    turns = zip(["user", "assistant", "user"], ["Hi", first, "Yo"], strict=True)
    second = model.chat([{"role": role, "content": text} for role, text in turns], max_new_tokens=5)
    assert result.stdout_bytes.decode() == f"{first}\n{second}\n{first}\n"
    assert "context of 128" in result.stderr


def test_sampling_follows_its_seed(model):
    texts = [
        model.generate("Hi", temperature=1, seed=seed, max_new_tokens=20) for seed in (1, 1, 2)
    ]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize(
    "options",
    [(0.7, 0, 1.0, 0), (1.5, 5, 1.0, 0), (1.0, 0, 0.6, 0), (2.0, 9, 0.8, 0), (1.0, 0, 0.9, 0.3)],
)
def test_samples_follow_the_distribution_that_transformers_would_use(options):
    temperature, top_k, top_p, min_p = options
    generator = np.random.default_rng(0)
    logits = generator.normal(size=30).astype(np.float32)
    scores = TemperatureLogitsWarper(temperature)(None, torch.from_numpy(logits)[None])
    scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 30)(None, scores))
    expected = MinPLogitsWarper(min_p)(None, scores).softmax(-1)[0].numpy()

    draws = [Sampling(*options).choose(logits, generator) for _ in range(5000)]
    shares = np.bincount(draws, minlength=30) / len(draws)
    assert not shares[expected == 0].any()
    np.testing.assert_allclose(shares, expected, atol=0.02)


def test_the_models_own_sampling_and_stop_tokens_travel_with_it(source, tmp_path):
    settings = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "eos_token_id": [4, 5]}
    (source / "generation_config.json").write_text(json.dumps(settings))
    mobe_export.export(source, tmp_path / "model.onnx", precision="int8")
    shutil.rmtree(source)
    metadata = mobe_runtime.load(tmp_path / "model.onnx").decoder.metadata
    assert metadata.stop_tokens == [4, 5, 0]
    assert GenerationOptions(top_k=3).sampling(metadata.sampling) == Sampling(0.6, 3, 0.9)
    assert GenerationOptions(temperature=0).sampling(metadata.sampling).temperature == 0


def test_streaming_never_splits_a_character(model):
    text = "naïve 日本語 🙂"
    assert [*filter(None, map(model.codec.decoder([40, 41]), model.codec.encode(text)))] == list(
        text
    )


def test_a_chat_template_cannot_reach_python(model):
    template = "{{ messages.__class__.__mro__[1].__subclasses__() }}"
    with pytest.raises(MobeError, match="unsafe"):
        TextCodec(replace(model.decoder.metadata, chat_template=template)).encode_chat(MESSAGES)


def test_a_prompt_is_text_and_never_a_template(model):
    tokens = model.codec.encode_chat([{"role": "user", "content": "{{ 6 * 7 }}"}])
    assert tiny.tokenizer().decode(tokens) == "<user>{{ 6 * 7 }}<end><assistant>"


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("x" * 200, {}, "context of 128"),
        ("", {"raw": True}, "empty"),
        ("\udcff", {}, "UTF-8"),
        ([{"role": "user"}], {}, "content"),
        ("Hi", {"temperature": -1}, "--temperature"),
        ("Hi", {"top_p": 0}, "--top-p"),
        ("Hi", {"min_p": 2}, "--min-p"),
        ("Hi", {"stop": ""}, "--stop"),
        ("Hi", {"repetition_penalty": 0}, "--repetition-penalty"),
        ("Hi", {"max_new_tokens": 0}, "--max-new-tokens"),
    ],
)
def test_a_bad_request_is_refused_before_any_text(model, prompt, options, cause):
    with pytest.raises(MobeError, match=cause):
        model.stream(prompt, **options)


def test_a_model_behind_links_loads_as_in_the_hubs_cache(folder, model, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    for blob, name in enumerate(["m.onnx", "m.onnx.data"]):
        shutil.copy(folder / name, blobs / str(blob))
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    linked = mobe_runtime.load(snapshot / "m.onnx")
    assert linked.generate("Hi", max_new_tokens=9) == model.generate("Hi", max_new_tokens=9)


def test_the_command_prints_the_answer_without_importing_torch(folder, model):
    arguments = [
        "generate",
        "--model",
        folder / "m.onnx",
        "--prompt",
        "Hi",
        "--max-new-tokens",
        "9",
    ]
    command = [sys.executable, "-X", "importtime", "-m", "mobe_export", *arguments]
    result = subprocess.run(command, capture_output=True, check=True)
    assert result.stdout.decode() == model.generate("Hi", max_new_tokens=9) + "\n"
    assert b"onnxruntime" in result.stderr and b" torch" not in result.stderr
