import json
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError
from urllib.parse import urljoin
from urllib.request import Request, urlopen

import openai
import pytest

import mobe_export
import mobe_runtime
from mobe_runtime import MobeError
from tests import tiny
from tests.runtime.serving import serving

CONTEXT = 32_768
ENDLESS = {"model": "m", "prompt": "a", "max_tokens": CONTEXT - 8}  # takes many seconds


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    source = tiny.save(folder / "source", "qwen3", max_position_embeddings=CONTEXT)
    tiny.edit_json(source / "generation_config.json", eos_token_id=None)
    tiny.edit_json(source / "tokenizer_config.json", eos_token=None)
    mobe_export.export(source, folder / "m.onnx", precision="fp32")
    return folder / "m.onnx"


@pytest.fixture(scope="module")
def model(path):
    return mobe_runtime.load(path)


@pytest.fixture(scope="module")
def server(path):
    with serving(path, "--slots", "4", "--context", str(CONTEXT)) as server:
        yield server


def fetch(server, route, body=None, **headers):
    try:
        with urlopen(Request(urljoin(server.url, route), body, headers)) as response:
            return response.status, response.read().decode()
    except HTTPError as error:
        return error.code, error.read().decode()


def metric(server, name):
    return float(re.search(rf"^{name} (\S+)", fetch(server, "/metrics")[1], re.M)[1])


def wait_for(server, name, value):
    deadline = time.monotonic() + 5
    while metric(server, name) != value:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def asking(text):
    return {"model": "m", "messages": [{"role": "user", "content": text}], "max_tokens": 20}


def test_a_chat_streamed_and_not_equals_the_runtimes(server, model):
    options = {"temperature": 0.9, "top_p": 0.8, "seed": 3}
    (expected,) = model.complete(["Où?"], max_new_tokens=20, logprobs=2, **options)
    request = asking([{"type": "text", "text": "Où?"}]) | options
    answer = server.client.chat.completions.create(**request, logprobs=True, top_logprobs=2)
    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (
        expected.prompt_tokens,
        20,
    )
    assert [each.logprob for each in choice.logprobs.content] == pytest.approx(
        [each.logprob for each in expected.logprobs], abs=1e-3
    )

    with server.client.chat.completions.stream(
        **request, stream_options={"include_usage": True}
    ) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
    assert "".join(chunk.choices[0].delta.content for chunk in chunks[:-1]) == expected.text
    assert chunks[0].choices[0].delta.role == "assistant" and chunks[-1].usage == answer.usage


def test_completions_of_several_prompts_with_a_stop(server, model):
    prompts = ["The river", "x"]
    stop = model.generate(prompts[0], raw=True, max_new_tokens=16)[5:7]
    expected = model.complete(prompts, raw=True, max_new_tokens=16, stop=stop)
    answer = server.client.completions.create(model="m", prompt=prompts, stop=stop, logprobs=1)
    assert [(c.text, c.finish_reason) for c in answer.choices] == [
        (e.text, e.finish_reason) for e in expected
    ]
    assert answer.choices[0].finish_reason == "stop" and answer.choices[1].logprobs.tokens
    assert [each.id for each in server.client.models.list()] == ["m"]
    assert fetch(server, "/health")[0] == 200


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (asking("Hi") | {"tools": [{"type": "function"}]}, 400, "tools is not supported"),
        (asking("Hi") | {"n": 2}, 400, "n: "),
        (asking("Hi") | {"temperature": -1}, 400, "temperature"),
        (asking("Hi") | {"top_logprobs": 2}, 400, "needs logprobs"),
        (asking("Hi") | {"messages": []}, 400, "needs messages"),
        (asking([{"type": "image_url"}]), 400, "messages.0.content"),
        (asking("x" * CONTEXT), 400, "context of 32,768"),
        (asking("Hi") | {"max_tokens": CONTEXT}, 400, "context of 32,768"),
        (asking("\udcff"), 400, "JSON"),
        (b"[" * 100_000, 400, "JSON"),
        (asking("x" * 2**20), 413, "1,048,576 bytes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_is_refused_in_openais_shape(server, body, status, cause):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    actual, text = fetch(server, "/v1/chat/completions", data)
    assert actual == status and cause in json.loads(text)["error"]["message"]


def test_with_no_key_a_web_page_is_refused(server):
    assert fetch(server, "/v1/models", Origin="http://localhost:3000")[0] == 200
    assert fetch(server, "/v1/models", Origin="https://page.example")[0] == 403
    assert fetch(server, "/v1/models", Host="page.example")[0] == 403


def test_sixteen_clients_get_their_own_text_while_some_hang_up(server, model):
    def ask(number):
        request = asking(f"Question {number}" * (1 + number % 3))
        if number % 4 == 3:
            with server.client.completions.create(**ENDLESS, stream=True) as stream:
                next(iter(stream))
        text = server.client.chat.completions.create(**request).choices[0].message.content
        return text == model.chat(request["messages"], max_new_tokens=20)

    with ThreadPoolExecutor(16) as clients:
        assert all(clients.map(ask, range(48)))
    with pytest.raises(openai.APITimeoutError):
        server.client.with_options(timeout=0.2).completions.create(**ENDLESS)
    wait_for(server, "mobe_requests_running", 0)


def test_memory_stays_flat_over_a_thousand_requests(server):
    def ask(numbers):
        bodies = (json.dumps({"prompt": f"{n}" * (1 + n % 9), "max_tokens": 2}) for n in numbers)
        with ThreadPoolExecutor(4) as clients:
            answers = clients.map(
                lambda body: fetch(server, "/v1/completions", body.encode()), bodies
            )
            assert {status for status, _ in answers} == {200}
        return metric(server, "process_resident_memory_bytes")

    warm = ask(range(200))
    assert ask(range(200, 1200)) - warm < 2e6


def test_a_key_a_full_queue_and_draining(path):
    with serving(path, "--slots", "1", "--queue", "0", key="sesame") as server:
        assert [fetch(server, each)[0] for each in ("/v1/models", "/metrics", "/health")] == [
            401,
            401,
            200,
        ]
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="wrong").models.list()
        request = {"model": "m", "prompt": "a private prompt", "max_tokens": 1500}
        stream = server.client.completions.create(**request, stream=True)
        with pytest.raises(openai.RateLimitError):
            server.client.completions.create(**request)
        server.process.send_signal(signal.SIGTERM)
        assert [*stream][-1].choices[0].finish_reason == "length"
        assert server.process.communicate(timeout=20)[1] == ""


def test_it_will_not_listen_beyond_loopback_with_no_key(path):
    with pytest.raises(MobeError, match="needs a key"):
        mobe_runtime.serve(path, host="0.0.0.0", port=0)
