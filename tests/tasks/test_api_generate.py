"""`generate` through the API, with the clients that applications use."""

import json
import shlex
import socket
import subprocess
import time

import huggingface_hub
import openai
import pytest
import requests

from helpers import COMMAND, run, wait_for
from task_builds import CONTEXT
from tiny_transformers import greedy_text
from triton_builder.cli.answers import ways_to_ask

HISTORY = [{"role": role, "content": text} for role, text in (("system", "s"), ("user", "é"), ("assistant", "b"))]
CHAT = {"model": "generate", "messages": [*HISTORY, {"role": "user", "content": [{"type": "text", "text": "c"}]}]}
RENDERED = "<system>s</s><user>é</s><assistant>b</s><user>c</s><assistant>"


@pytest.fixture(scope="module")
def built(generate_build):
    return generate_build


def test_a_chat_whole_and_streamed(sdk, original):
    expected, prompt_tokens = greedy_text(*original, RENDERED, 30), len(original[1](RENDERED).input_ids)
    whole = sdk.chat.completions.create(**CHAT, max_completion_tokens=30)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (prompt_tokens, 30)
    *chunks, last = sdk.chat.completions.create(
        **CHAT, max_tokens=30, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "length"]
    assert (chunks[0].choices[0].delta.role, last.choices, last.usage) == ("assistant", [], whole.usage)


def test_an_answer_can_be_sent_back_as_the_client_stored_it(sdk):
    answer = sdk.chat.completions.create(**CHAT, max_tokens=5).choices[0].message
    messages = [*CHAT["messages"], answer.model_dump(), {"role": "developer", "content": "more"}]
    assert sdk.chat.completions.create(model="generate", messages=messages, max_tokens=2).usage.completion_tokens == 2


def test_completions_of_several_prompts_and_a_stop(sdk, original):
    expected = [greedy_text(*original, prompt, 16) for prompt in ("The harbour", "b")]
    answer = sdk.completions.create(model="generate", prompt=["The harbour", "b"], n=1, logit_bias={}, seed=-1)
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(expected))
    stop = next(letter for letter in expected[0][3:] if letter.isascii())
    chunks = list(sdk.completions.create(model="generate", prompt="The harbour", stop=stop, echo=True, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == "The harbour" + expected[0].partition(stop)[0]
    assert chunks[-1].choices[0].finish_reason == "stop"


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"n": 2}, "n"),
        ({"logprobs": True}, "logprobs"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"reasoning_effort": "low"}, "reasoning_effort"),
        ({"max_tokens": 2**40}, "max_tokens"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content.0.type"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(sdk, fields, named):
    with pytest.raises(openai.BadRequestError, match=named) as caught:
        sdk.chat.completions.create(**CHAT | fields)
    assert caught.value.param == named


@pytest.mark.parametrize("stream", [False, True])
def test_a_tasks_refusal_keeps_its_status(sdk, stream):
    with pytest.raises(openai.BadRequestError, match=f"has {CONTEXT} tokens"):
        sdk.completions.create(model="generate", prompt="x" * CONTEXT, stream=stream)


def test_the_models_are_the_tasks(sdk):
    assert [model.id for model in sdk.models.list()] == ["generate"]
    with pytest.raises(openai.NotFoundError, match="use 'generate'"):
        sdk.completions.create(model="net", prompt="x")
    with pytest.raises(openai.BadRequestError, match="of the kind generate"):
        sdk.embeddings.create(model="generate", input="x")


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        (b'{"prompt": "a\nb"}', 400, "not JSON: Invalid control character at character 13"),
        ('{"prompt": "é"}'.encode("latin-1"), 400, "not UTF-8"),
        (b"[]", 400, "must be a JSON object"),
        (rb'{"model": "generate", "prompt": "\ud800"}', 400, "half a surrogate pair"),
        (b"[" + b"1," * 1_000_001, 413, "brackets and commas"),
        (b" " * (2**25 + 1), 413, "larger than the limit"),
    ],
    ids=["broken", "latin-1", "list", "surrogate", "many values", "large"],
)
def test_a_bad_body_is_refused_with_its_cause(server, body, status, said):
    headers = {"Content-Type": "application/json"}
    response = requests.post(f"http://{server.api_url}/v1/completions", body, headers=headers, timeout=60)
    assert (response.status_code, said in response.json()["error"]["message"]) == (status, True)


def test_a_request_that_offers_http_2_keeps_its_body(server):
    """Java's HttpClient does so by default."""
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    body = {"model": "generate", "prompt": "a", "max_tokens": 1}
    response = requests.post(f"http://{server.api_url}/v1/completions", json=body, headers=headers, timeout=60)
    assert response.json()["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_request(server, client, stream):
    def steps():
        return sum(client.executions("net", 1).values())

    fields = {
        "model": "generate",
        "prompt": "x",
        "max_tokens": CONTEXT - 1,
        "min_tokens": CONTEXT - 1,
        "stream": stream,
    }
    body, before = json.dumps(fields), steps()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with socket.create_connection(tuple(server.api_url.split(":"))) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        wait_for(lambda: steps() > before)
    seen = None
    while seen != (seen := steps()):
        time.sleep(0.3)
    assert seen - before < CONTEXT - 1


@pytest.mark.parametrize(
    ("route", "form", "said"),
    [
        ("v1/audio/transcriptions", {"model": (None, "a"), "file": (None, "speech.wav")}, "file=@PATH"),
        ("models/generate", {"file": ("speech.wav", b"RIFF")}, "takes no form"),
    ],
)
def test_a_mistake_in_a_form_is_named(server, route, form, said):
    response = requests.post(f"http://{server.api_url}/{route}", files=form, timeout=60)
    assert (response.status_code, said in response.text) == (400, True)


def test_the_hubs_client(server, original):
    hub = huggingface_hub.InferenceClient(f"http://{server.api_url}/models/generate")
    expected = greedy_text(*original, "The harbour", 12)
    assert hub.text_generation("The harbour", max_new_tokens=12) == expected
    assert "".join(hub.text_generation("The harbour", max_new_tokens=12, stream=True, do_sample=False)) == expected
    assert hub.chat_completion(CHAT["messages"], max_tokens=9).choices[0].message.content == greedy_text(
        *original, RENDERED, 9
    )


def test_the_command_takes_a_key_and_describes_itself(server, monkeypatch):
    monkeypatch.setenv("TRITON_BUILDER_API_KEY", "sesame")
    with subprocess.Popen(
        [*COMMAND, "api", "--url", server.grpc_url, "--port=0", "--json"], stdout=subprocess.PIPE
    ) as api:
        try:
            url = f"http://{json.loads(api.stdout.readline())['api_url']}"
            with pytest.raises(openai.AuthenticationError):
                openai.OpenAI(base_url=f"{url}/v1", api_key="barley").models.list()
            assert requests.get(f"{url}/v1/models", timeout=60).status_code == 401
            assert openai.OpenAI(base_url=f"{url}/v1", api_key="sesame").models.retrieve("generate").id == "generate"
            assert requests.get(f"{url}/health", timeout=60).ok
            assert "/v1/audio/transcriptions" in requests.get(f"{url}/openapi.json", timeout=60).json()["paths"]
        finally:
            api.terminate()
    assert (api.returncode, url.startswith("http://127.0.0.1:")) == (0, True)
    wrong_port = run("api", "--url", server.http_url, "--port=0")
    assert (wrong_port.returncode, "gRPC port" in wrong_port.stderr) == (3, True)


def test_the_curl_line_that_ends_a_build_is_a_chat_that_works(built, server, original):
    command = list(ways_to_ask(built))[-1].partition(": ")[2].replace("localhost:9000", server.api_url)
    _, url, _, header, _, body = shlex.split(command)
    answer = requests.post(f"http://{url}", body, headers=dict([header.split(": ")]), timeout=60).json()
    prompt = f"<user>{json.loads(body)['messages'][0]['content']}</s><assistant>"
    assert answer["choices"][0]["message"]["content"] == greedy_text(*original, prompt, 40)
