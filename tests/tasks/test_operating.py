"""A served task under overload, a stop and a deployment."""

import collections
import contextlib
import itertools
import json
import re
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import requests

import triton_builder
from helpers import COMMAND, config_of, wait_for
from task_builds import save_talker
from tiny_transformers import greedy_text
from triton_builder.core.cases import as_bytes
from triton_builder.serving.client import Endpoint, GrpcClient, RequestFailed
from triton_builder.serving.launchers import embedded
from triton_builder.serving.launchers.embedded import Embedded

PROMPT, TOKENS, QUEUE = "The harbour", 200, 8


def over_grpc(url, version=1, tokens=TOKENS):
    counts = {name: np.int32([[tokens]]) for name in ("max_tokens", "min_tokens")}
    inputs = {"text_input": as_bytes([[PROMPT]]), **counts}
    with contextlib.closing(GrpcClient(Endpoint(url, 120))) as client:
        return client.infer("generate", version, inputs, ["text_output"], decoupled=True)["text_output"].item().decode()


def through_api(url):
    sdk = openai.OpenAI(base_url=f"http://{url}/v1", api_key="unused", max_retries=0)
    options = {"max_tokens": TOKENS, "extra_body": {"min_tokens": TOKENS}}
    return sdk.completions.create(model="generate", prompt=PROMPT, **options).choices[0].text


def metrics(url):
    text = requests.get(f"http://{url}/metrics", timeout=60).text
    found = re.findall(r'^triton_builder_(\w+)\{model="generate"(?:,outcome="(\w+)")?\} (\S+)$', text, re.MULTILINE)
    return {outcome or name: float(value) for name, outcome, value in found}


def arrived(url):
    """Read twice, since a request that is just ending may count in both figures."""
    return min(counted["answered"] + counted["requests_under_way"] for counted in (metrics(url), metrics(url)))


def test_overload_metrics_the_log_and_a_stop(cached_generate_spec, original, tmp_path):
    overrides = [f"tasks.generate.max_queue={QUEUE}"]
    triton_builder.build(cached_generate_spec, overrides, repository=tmp_path, target="cpu", server="none")
    expected = greedy_text(*original, PROMPT, TOKENS, min_new_tokens=TOKENS)
    ports = [f"--{kind}-port=0" for kind in ("http", "grpc", "metrics", "api")]
    command = [*COMMAND, "serve", tmp_path, "--server=embedded", *ports, "--json"]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as serve,
        ThreadPoolExecutor(4 * QUEUE) as pool,
    ):
        try:
            urls = json.loads(serve.stdout.readline())
            route = f"http://{urls['http_url']}/v2/models/generate/generate"
            unknown = requests.post(route, json={"text_input": "a", "max_new_tokens": 3}, timeout=60)
            assert through_api(urls["api_url"]) == expected
            wait_for(lambda: metrics(urls["metrics_url"])["output_tokens_total"] == TOKENS)
            counted = metrics(urls["metrics_url"])
            body = {"model": "generate", "prompt": PROMPT, "max_tokens": TOKENS, "min_tokens": TOKENS}
            completions = f"http://{urls['api_url']}/v1/completions"
            flood = list(pool.map(lambda _: requests.post(completions, json=body, timeout=120), range(4 * QUEUE)))
            accepted = [response.json()["choices"][0]["text"] for response in flood if response.ok]
            wait_for(lambda: metrics(urls["metrics_url"])["requests_under_way"] == 0)
            begun = 1 + len(accepted)
            # The gRPC requests outlast the API's, which is the harder order.
            answers = [pool.submit(through_api, urls["api_url"])]
            wait_for(lambda: arrived(urls["metrics_url"]) >= begun + 1)
            answers += [pool.submit(over_grpc, urls["grpc_url"]) for _ in range(QUEUE - 1)]
            wait_for(lambda: arrived(urls["metrics_url"]) >= begun + QUEUE)
        finally:
            serve.send_signal(signal.SIGTERM)
        log = serve.stderr.read()
    assert ([answer.result() for answer in answers], serve.returncode) == ([expected] * QUEUE, 0)
    refused = [response for response in flood if not response.ok]
    assert {(one.status_code, one.headers.get("Retry-After")) for one in refused} == {(503, "1")}
    assert set(accepted) == {expected}
    assert (unknown.status_code, "did you mean 'max_tokens'?" in unknown.text) == (400, True)
    assert "request failed: generate: this task has no field or parameter 'max_new_tokens'" in log
    figures = ("answered", "bad_request", "input_tokens_total", "first_token_seconds_count")
    assert [counted[name] for name in figures] == [1, 1, len(PROMPT), 1]


@pytest.mark.slow
def test_a_request_meets_one_version_through_a_deployment_and_a_rollback(
    generate_build, original, tmp_path, cache, monkeypatch
):
    other = save_talker(tmp_path / "net", initializer_range=0.3)
    spec = triton_builder.init(tmp_path / "net", tmp_path / "builder.yaml").spec
    newer = triton_builder.build(spec, target="cpu", server="none")
    right = [greedy_text(*model, PROMPT, 60, min_new_tokens=60) for model in (original, other)]
    triton_builder.deploy(generate_build.repository, live := tmp_path / "live")
    start, polls = embedded.supervised, ["--model-control-mode=poll", "--repository-poll-secs=1"]
    monkeypatch.setattr(embedded, "supervised", lambda command, **options: start([*command, *polls], **options))
    seen, stop = [], threading.Event()

    def keep_asking(url):
        while not stop.is_set():
            try:
                text = over_grpc(url, version="", tokens=60)
                seen.append(right.index(text) if text in right else "a wrong answer")
            except RequestFailed as error:
                seen.append(error.message)

    with Embedded(cache).launch(live, {}, timeout=120, load_all=True) as server, ThreadPoolExecutor(4) as pool:
        try:
            for _ in range(4):
                pool.submit(keep_asking, server.grpc_url)
            wait_for(lambda: seen)
            assert triton_builder.deploy(newer.repository, live).notes[1:] == []
            wait_for(lambda: seen[-8:] == [1] * 8)
            triton_builder.rollback(live)
            wait_for(lambda: seen[-8:] == [0] * 8)
        finally:
            stop.set()
    print(collections.Counter(seen), [answer for answer, _ in itertools.groupby(seen)])
    assert set(seen) == {0, 1}
    assert json.loads(config_of(live / "generate").parameters["called_versions"].string_value)["net"] == 3
