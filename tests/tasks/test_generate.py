"""The task `generate` on Triton, from `init` with no edit, for a model with grouped heads and a sliding window."""

import contextlib
import dataclasses
import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests

import triton_builder
from helpers import COMMAND, config_of, levels, run, statuses
from task_builds import CONTEXT
from tiny_transformers import greedy_text
from triton_builder import InputError, MachineError
from triton_builder.core.cases import as_bytes
from triton_builder.pipeline.targets import Hardware
from triton_builder.serving.client import RequestFailed
from triton_builder.serving.launchers import embedded_numpy
from triton_builder.serving.repository.publish import Repository
from triton_builder.serving.settings import server_flags, shared_memory_bytes
from triton_builder.system.event_loop import wait_for

PROMPT = "The harbour at dusk"


@pytest.fixture(scope="module")
def built(generate_build):
    return generate_build


@pytest.fixture(scope="module")
def folder(built):
    return built.repository.parent


def post(server, route="generate", **fields):
    return requests.post(f"http://{server.http_url}/v2/models/generate/{route}", json=fields, timeout=60)


def generate(server, prompt=PROMPT, max_tokens=30, **fields):
    response = post(server, text_input=prompt, max_tokens=max_tokens, **fields)
    assert response.ok, response.text
    return response.json()["text_output"]


def pieces(server, **fields):
    lines = post(server, "generate_stream", stream=True, **fields).content.split(b"\n\n")
    return [json.loads(line.removeprefix(b"data: ")) for line in lines if line]


def request_for(client, prompt, count, **more):
    counts = {name: np.int32([[count]]) for name in ("max_tokens", "min_tokens")}
    request = client.request("generate", 1, {"text_input": as_bytes([[prompt]]), **counts, **more}, [], {})
    return dataclasses.replace(request, decoupled=True)


def steps(client):
    return sum(client.executions("net", 1).values())


def test_it_is_validated_in_merged_steps_and_cached(built, cached_generate_spec):
    assert levels(built) == {"net": "served", "generate": "served"}
    assert built.models[1].served.largest_merged_batch > 1
    again = triton_builder.build(cached_generate_spec, target="cpu", server="embedded")
    assert set(statuses(again).values()) == {"unchanged"}


def test_requests_reach_it_without_a_batcher(built):
    """With a bounded queue, Triton's batcher holds some of the requests that come together for half a second."""
    assert not config_of(built.repository / "generate").HasField("dynamic_batching")


@pytest.mark.parametrize("prompt", [PROMPT, "é", "A prompt that is fed in several pieces. " * 5])
def test_greedy_text_is_that_of_transformers(server, original, prompt):
    assert generate(server, prompt, 40) == greedy_text(*original, prompt, 40)


def test_texts_that_join_and_leave_share_steps_and_keep_their_own_tokens(server, client, original):
    asked = [(PROMPT[: 1 + number * 7 % 19] * (1 + number % 3), 5 + number * 11 % 50) for number in range(20)]
    before = steps(client)
    with ThreadPoolExecutor(10) as pool:
        texts = list(pool.map(lambda one: generate(server, *one, min_tokens=one[1]), asked))
    assert texts == [greedy_text(*original, *one, min_new_tokens=one[1]) for one in asked]
    assert steps(client) - before < sum(count for _, count in asked) / 2


def test_a_stream_adds_up_to_the_whole_text(server):
    sent = pieces(server, text_input=PROMPT, max_tokens=60, min_tokens=60, return_num_output_tokens=True)
    assert len(sent) > 10
    assert "".join(one["text_output"] for one in sent) == generate(server, max_tokens=60, min_tokens=60)
    assert sum(one["num_output_tokens"] for one in sent) == 60


def test_a_stop_string_ends_the_text_and_no_part_of_it_is_sent(server):
    whole = generate(server, max_tokens=60, min_tokens=60)
    stop = next(whole[at : at + 2] for at in range(8, 60) if whole[at : at + 2].isascii())
    fields = {"text_input": PROMPT, "max_tokens": 60, "min_tokens": 60, "stop_words": ["never said", stop]}
    assert post(server, **fields).json()["text_output"] == whole[: whole.index(stop)]
    assert "".join(one["text_output"] for one in pieces(server, **fields)) == whole[: whole.index(stop)]


def test_a_seed_decides_a_sample_whatever_runs_beside_it(server):
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda seed: generate(server, temperature=1.5, top_p=0.9, seed=seed), [1, 2, 1, 3]))
    assert texts[0] == texts[2] == generate(server, temperature=1.5, top_p=0.9, seed=1)
    assert len({*texts, generate(server)}) == 4
    assert generate(server, temperature=1.5, top_k=1) == generate(server)


def test_a_chat_template_applies_on_request(server, original):
    expected = greedy_text(*original, "<system>Be brief</s><user>{{ Hi }}</s><assistant>", 30)
    assert generate(server, "{{ Hi }}", system_prompt="Be brief") == expected != generate(server, "{{ Hi }}")


def test_messages_carry_a_history(server, original):
    messages = [{"role": role, "content": text} for role, text in (("user", "a"), ("assistant", "b"), ("user", "c"))]
    answer = post(server, messages=json.dumps(messages), max_tokens=9).json()
    assert answer["text_output"] == greedy_text(*original, "<user>a</s><assistant>b</s><user>c</s><assistant>", 9)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"messages": "Hello"}, "messages must be a JSON list"),
        ({"messages": '[{"role": "user"}]'}, "message 1 needs a role and a content"),
        ({"messages": "[]", "text_input": "a"}, "send either text_input or messages"),
        ({"max_tokens": 3}, "send either text_input or messages"),
    ],
)
def test_a_bad_chat_is_refused_with_its_cause(server, fields, said):
    assert said in post(server, **fields).json()["error"]


def test_a_text_ends_with_the_context(server):
    fields = {"max_tokens": 1000, "min_tokens": 1000, "return_num_output_tokens": True}
    assert post(server, text_input="x" * (CONTEXT - 3), **fields).json()["num_output_tokens"] == 3


def test_a_cancelled_request_stops_decoding(client):
    async def first_piece():
        async with contextlib.aclosing(client.responses(request)) as responses:
            await anext(responses)

    request, before = request_for(client, "x", CONTEXT - 1, stream=np.array([[True]])), steps(client)
    wait_for(first_piece())
    seen = None
    while seen != (seen := steps(client)):
        time.sleep(0.3)
    assert seen - before < CONTEXT - 1


@pytest.mark.parametrize(
    ("prompt", "more", "said"),
    [
        ("x" * CONTEXT, {}, f"has {CONTEXT} tokens, and this model takes 1 to {CONTEXT - 1}"),
        (b"caf\xe9", {}, "text_input is not UTF-8"),
        ("x" * (2**20 + 1), {}, "the limit is 1048576"),
        ("x", {"temperature": np.float32([[np.nan]])}, "temperature must be from 0 to 100"),
    ],
    ids=["long", "latin-1", "huge", "nan"],
)
def test_a_bad_request_fails_alone(server, client, original, prompt, more, said):
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(generate, server, max_tokens=80, min_tokens=80)
        with pytest.raises(RequestFailed, match=said):
            wait_for(client.send(request_for(client, prompt, 5, **more)))
    assert other.result() == greedy_text(*original, PROMPT, 80, min_new_tokens=80)


def test_bench_measures_its_tokens_and_each_models_memory(built):
    report = triton_builder.bench(built.repository, models="generate", server="embedded", window=0.3, max_seconds=2)
    (result,) = report.results
    assert (result.errors, result.wrong, result.checked > 0) == (0, 0, True)
    assert 0 < result.tokens.between_ms.p50 < result.latency_ms.p50 > result.tokens.first_ms.p50 > 0
    assert result.tokens.per_second > result.throughput > 0
    assert {name for name, size in report.memory_mb.items() if size > 10} == {"net", "generate", "generate.cache"}


@pytest.mark.parametrize("command", ["validate", "serve", "bench", "build"])
def test_a_python_that_runs_no_tasks_fails_at_once_and_says_how(built, folder, monkeypatch, caplog, command):
    monkeypatch.setattr(embedded_numpy, "IS_AVAILABLE", False)
    caplog.set_level("INFO")
    arguments, options = (folder / "builder.yaml", {"cache": False}) if command == "build" else (built.repository, {})
    with pytest.raises(MachineError, match=r"generate runs Python .* 3\.11 or 3\.12") as caught:
        getattr(triton_builder, command)(arguments, server="embedded", **options).__enter__()
    assert "uv tool install --python 3.12" in caught.value.fix
    assert "importing torch" not in caplog.text


def test_the_request_limit_does_not_follow_the_cache(built):
    manifests = Repository(built.repository).manifests()
    assert manifests["net"].request_bytes == manifests["generate.cache"].request_bytes == 0
    assert server_flags(manifests.values(), "26.08") == ["--backend-config=onnxruntime,enable-global-threadpool=1"]


@pytest.mark.parametrize(
    ("overrides", "gpus"),
    [([], [0]), (["models.net.instances.gpus=[1]"], [1]), (["models.net.instances.kind=cpu"], [])],
)
def test_for_a_gpu_its_models_share_one_device_whose_pool_holds_the_cache(
    built, folder, tmp_path, monkeypatch, overrides, gpus
):
    monkeypatch.setattr(Hardware, "target", "gpu")
    server = "none" if overrides else "embedded"  # which must still load a config that prefers a GPU
    triton_builder.build(folder / "builder.yaml", overrides, repository=tmp_path, target="cpu", server=server)
    manifests = Repository(tmp_path).manifests()
    assert [config_of(tmp_path / name).instance_group[0].gpus for name in manifests] == [gpus] * 3
    contract = manifests["net"].contract
    past = 4 * contract.most_elements(next(tensor for tensor in contract.inputs if tensor.name == "past"))
    pools = [flag.partition("=")[2].split(":") for flag in server_flags(manifests.values(), "26.08")]
    assert [(int(gpu), int(size) > 2**26 + 3 * past) for gpu, size in pools] == [(gpu, True) for gpu in gpus]
    assert shared_memory_bytes(manifests.values()) > 2**30 + 3 * past


def test_it_has_an_instance_for_each_of_its_models_unless_it_says_otherwise(cached_generate_spec, tmp_path, original):
    def counts_with(*overrides):
        triton_builder.build(cached_generate_spec, overrides, repository=tmp_path, target="cpu", server="none")
        return [config_of(tmp_path / name).instance_group[0].count for name in ("net", "generate", "generate.cache")]

    assert counts_with("models.net.instances=2", "tasks.generate.instances=1") == [2, 1, 1]
    assert counts_with("models.net.instances=2") == [2, 2, 2]
    assert any("Set threads" in note for note in Repository(tmp_path).manifests()["net"].notes)
    overrides = ["models.net.instances=2", "models.net.threads=1"]
    plan = triton_builder.build(cached_generate_spec, overrides, repository=tmp_path, target="cpu", dry_run=True)
    assert {model.name: model.reason for model in plan.models} == {"net": "threads changed", "generate": "net changed"}
    prompts = [PROMPT[:length] for length in range(3, 11)]
    with triton_builder.serve(tmp_path, server="embedded") as server, ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(lambda prompt: generate(server, prompt), prompts))
    assert texts == [greedy_text(*original, prompt, 30) for prompt in prompts]


def test_a_body_of_60_mb_as_curl_declares_it_gets_an_error_and_the_server_lives(server, original):
    url, body = f"http://{server.http_url}/v2/models/generate/generate", json.dumps({"text_input": "a" * 60_000_000})
    response = requests.post(url, body, headers={"Content-Type": "application/x-www-form-urlencoded"}, timeout=120)
    assert (response.status_code, "the limit is 33554432" in response.text) == (400, True)
    assert generate(server) == greedy_text(*original, PROMPT, 30)


def test_a_generation_setting_that_would_be_ignored_is_refused(built, folder, tmp_path):
    overrides = ["tasks.generate.generation={typical_p: 0.5}"]
    with pytest.raises(InputError, match=r"typical_p: 0\.5, which a task does not apply"):
        triton_builder.build(
            folder / "builder.yaml", overrides=overrides, repository=tmp_path, target="cpu", server="none"
        )


def test_infer_prints_a_stream_as_one_text_and_rows_as_json(built, server, original):
    command = "infer", built.repository, "generate", "--url", server.grpc_url, "max_tokens=20"
    expected = [greedy_text(*original, prompt, 20) for prompt in ("@a=b", "c")]
    assert subprocess.check_output([*COMMAND, *command, "text_input=@@a=b"]).decode() == f"{expected[0]}\n"
    assert run(*command, "text_input=c", "return_num_output_tokens=true").stdout.endswith("tokens [1, 1]: [[20]]\n")
    answer = json.loads(run(*command, "text_input=@@a=b", "text_input=c", "--json").stdout)
    outputs = {"text_output": [[text] for text in expected], "finish_reason": [["length"]] * 2}
    assert answer == {"model": "generate", "outputs": outputs, "shapes": {name: [2, 1] for name in outputs}}


def test_lint_finds_nothing(built):
    assert triton_builder.lint(built.repository).findings == []
