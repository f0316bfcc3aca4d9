"""The tasks with no decoder on Triton, from `init` with no edit."""

import io
import json
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.Image
import psutil
import pytest
import requests
import torch
import tritonclient.grpc

import triton_builder
from helpers import levels, run
from task_builds import LABELS, PHOTO, PROCESSOR, vectors
from triton_builder import CheckError, InputError
from triton_builder.core.cases import as_bytes

TEXTS = [" ".join(["a word"] * count) for count in range(1, 25)]


@pytest.fixture(scope="module")
def built(single_pass_build):
    return single_pass_build


@pytest.fixture(scope="module")
def folder(built):
    return built.repository.parent


def embed(client, *texts, **more):
    inputs = {name: as_bytes([[one] for one in values]) for name, values in {"text": texts, **more}.items()}
    return client.infer("embed", 1, inputs, ["embedding"])["embedding"]


def classify(client, file):
    return client.infer("classify", 1, {"image": as_bytes([[file]])}, ["scores", "label"])


def saved(image, container="PNG", **options):
    image.save(file := io.BytesIO(), container, **options)
    return file.getvalue()


def test_all_are_validated_in_merged_batches(built):
    tasks = {model.name: model for model in built.models[5:]}
    assert set(levels(built).values()) == {"served"}
    assert {name: task.served.largest_merged_batch > 1 for name, task in tasks.items()} == dict.fromkeys(
        ["embed", "classify", "tag", "detect", "rerank"], True
    )
    assert tasks["embed"].notes == tasks["classify"].notes == []


def test_no_task_loads_torch(server, built):
    stubs = [one for one in psutil.Process().children(recursive=True) if one.cmdline()[-1:] == ["DEFAULT"]]
    assert len(stubs) == 5
    assert not [region.path for stub in stubs for region in stub.memory_maps() if "libtorch" in region.path]


def test_embed_shortens_its_vectors_and_counts_tokens_on_request(server, encoder):
    url = f"http://{server.http_url}/v2/models/embed/generate"
    answer = requests.post(
        url, json={"text": "ab", "dimensions": 5, "return_num_input_tokens": True}, timeout=60
    ).json()
    assert np.allclose(answer["embedding"], vectors(encoder, "ab")[0, :5], atol=1e-5)
    assert answer["num_input_tokens"] == 4
    refusal = requests.post(url, json={"text": "ab", "dimensions": 33}, timeout=60)
    assert (refusal.status_code, "dimensions must be from 1 to 32, not 33" in refusal.text) == (400, True)


def test_one_query_goes_with_many_texts(server):
    def scores(query):
        body = {"query": query, "text": TEXTS[:3]}
        return requests.post(f"http://{server.http_url}/v2/models/rerank/generate", json=body, timeout=60).json()[
            "score"
        ]

    assert scores("a query") == scores(["a query"] * 3) != scores("another")


def test_infer_prints_what_a_task_finds_as_json(built, server):
    printed = run("infer", built.repository, "tag", "--url", server.grpc_url, "text=the north pier").stdout
    assert json.loads(printed)[0].keys() == {"entity_group", "score", "word", "start", "end"}


def test_a_request_may_have_more_rows_than_the_models_batch(client, encoder):
    texts = [*TEXTS, "", "Grüße 🌍", "far too long " * 999]
    assert np.allclose(embed(client, *texts), vectors(encoder, *texts), atol=1e-5)
    assert np.allclose(embed(client, "b", "b", prompt_name=["query", ""]), vectors(encoder, "ask, b", "b"), atol=1e-5)


def test_clients_with_different_lengths_share_calls_and_a_bad_one_fails_alone(client, encoder):
    before = sum(client.executions("net", 1).values())
    with ThreadPoolExecutor(25) as pool:
        answers = [pool.submit(embed, client, text) for text in [*TEXTS, b"caf\xe9"] * 4]
    assert all("text is not UTF-8" in str(one.exception()) for one in answers[24::25])
    got = np.concatenate([one.result() for one in answers if not one.exception()])
    assert np.allclose(got, vectors(encoder, *TEXTS * 4), atol=1e-5)
    assert sum(client.executions("net", 1).values()) - before < len(got)


def test_an_image_gives_the_same_scores_however_it_was_saved(client, vision):
    expected = vision(**PROCESSOR(PHOTO, return_tensors="pt")).logits.softmax(-1).detach().numpy()
    exif = PIL.Image.Exif()
    exif[274] = 6
    files = [saved(PHOTO), saved(PHOTO.convert("RGBA"), "TIFF"), saved(PHOTO.rotate(90, expand=True), exif=exif)]
    for answer in (classify(client, file) for file in files):
        assert np.allclose(answer["scores"], expected, atol=1e-5)
        assert answer["label"].item().decode() == LABELS[expected.argmax()]
    grey = PHOTO.convert("L")
    deep = PIL.Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    assert np.array_equal(classify(client, saved(deep))["scores"], classify(client, saved(grey))["scores"])


def claiming(width, height):
    """A PNG whose header has this size."""
    file, header = saved(PHOTO), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("file", "said"),
    [
        (b"a cat", "image is not one of JPEG, PNG"),
        (saved(PHOTO, "JPEG")[:700], "image is damaged"),
        (claiming(9000, 9000), "image has 9000 x 9000 pixels, and the limit"),
        (claiming(90_000, 90_000), "more pixels than the limit"),
        (saved(PIL.Image.new("L", (1, 90_000))), "one side is over 200 times the other"),
    ],
    ids=["text", "cut short", "large", "huge", "thin"],
)
def test_a_bad_image_is_refused_with_its_cause(client, file, said):
    with pytest.raises(CheckError, match=said):
        classify(client, file)


def test_the_classification_extension_names_the_classes(server, vision):
    pixels = torch.randn(1, 3, 32, 32)
    given = tritonclient.grpc.InferInput("pixel_values", pixels.shape, "FP32").set_data_from_numpy(pixels.numpy())
    with tritonclient.grpc.InferenceServerClient(server.grpc_url) as client:
        answer = client.infer("vit", [given], outputs=[tritonclient.grpc.InferRequestedOutput("logits", class_count=3)])
    labels = [one.decode().split(":", 2)[2] for one in answer.as_numpy("logits").flat]
    assert labels == [LABELS[index] for index in vision(pixels).logits[0].argsort(descending=True).tolist()]


def test_a_deployed_model_keeps_its_labels(built, tmp_path):
    triton_builder.deploy(built.repository, tmp_path / "live")
    (file,) = (tmp_path / "live/vit").glob("labels.*")
    assert file.read_text().splitlines() == list(LABELS.values())
    assert f'label_filename: "{file.name}"' in (tmp_path / "live/vit/config.pbtxt").read_text()


def test_bench_sends_a_mix_or_the_users_own_data(built, server, tmp_path):
    (tmp_path / "texts.txt").write_text("\ufeffone\r\n\r\ntwo words\r\n")
    (tmp_path / "texts.jsonl").write_text(json.dumps({"text": "one", "prompt_name": "query"}) + "\n[1]")
    options = {"models": "embed", "url": server.grpc_url, "window": 0.1, "max_seconds": 0.5, "concurrency": [4]}
    for data, reference in ((None, "pytorch"), (tmp_path / "texts.txt", "idle server")):
        (result,) = triton_builder.bench(built.repository, data=data, batch=[3], **options).results
        assert (result.reference, result.errors, result.wrong, result.checked > 0) == (reference, 0, 0, True)
    with pytest.raises(InputError, match="line 2 is neither a text nor a JSON object"):
        triton_builder.bench(built.repository, data=tmp_path / "texts.jsonl", **options)


def test_tune_measures_a_model_through_its_task(built, folder):
    (tuned,) = triton_builder.tune(
        folder / "builder.yaml", models="embed", window=0.1, time_limit=0.1, server="embedded"
    ).models
    assert (tuned.model, tuned.candidates[0].result.model, tuned.winner) == ("net", "embed", 0)


def test_lint_finds_nothing(built):
    assert triton_builder.lint(built.repository).findings == []
