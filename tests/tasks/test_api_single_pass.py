"""The tasks with no decoder through the API, and the subtitles that it writes."""

import io

import cohere
import huggingface_hub
import numpy as np
import openai
import pytest
import transformers
from sentence_transformers import CrossEncoder

from task_builds import PHOTO, vectors
from triton_builder.serving.api.subtitles import Segment, as_srt, as_vtt

TEXTS = [f"{'a word ' * (number % 9)}{chr(97 + number % 26)}" for number in range(300)]


@pytest.fixture(scope="module")
def built(single_pass_build):
    return single_pass_build


def hub(server, task):
    return huggingface_hub.InferenceClient(f"http://{server.api_url}/models/{task}")


def pipeline(built, kind, name, **options):
    return transformers.pipeline(kind, str(built.repository.with_name(name)), device="cpu", **options)


def photo():
    PHOTO.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_more_embeddings_than_a_task_takes_at_once(sdk, encoder, options):
    answer = sdk.embeddings.create(model="embed", input=TEXTS, **options)
    assert np.allclose([one.embedding for one in answer.data], vectors(encoder, *TEXTS), atol=1e-5)
    assert [one.index for one in answer.data] == list(range(300))
    assert answer.usage.prompt_tokens == sum(map(len, encoder[1](TEXTS).input_ids))


def test_dimensions_and_a_prompt(sdk, encoder):
    answer = sdk.embeddings.create(model="embed", input=["a", "b"], dimensions=5, extra_body={"prompt_name": "query"})
    assert np.allclose([one.embedding for one in answer.data], vectors(encoder, "ask, a", "ask, b")[:, :5], atol=1e-5)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"input": [[1, 2]]}, "check_embedding_ctx_length=False"),
        ({"input": []}, "input"),
        ({"input": ["a", "b" * (2**20 + 1)]}, "row 2 of 2: text has 1048577 bytes"),
        ({"input": [*TEXTS, "b" * (2**20 + 1)]}, "row 301 of 301: text has"),
        ({"input": "a", "dimensions": 33}, "dimensions must be from 1 to 32"),
    ],
    ids=["tokens", "none", "long", "late", "wide"],
)
def test_bad_embeddings_are_refused_with_their_cause(sdk, fields, said):
    with pytest.raises(openai.BadRequestError, match=said):
        sdk.embeddings.create(model="embed", **fields)


def test_coheres_clients(built, server):
    expected = CrossEncoder(str(built.repository.with_name("ranker")), device="cpu").rank("a query", TEXTS[:9], top_k=3)
    options = {"base_url": f"http://{server.api_url}", "api_key": "unused"}
    first = cohere.Client(**options).rerank(query="a query", documents=TEXTS[:9], top_n=3, return_documents=True)
    second = cohere.ClientV2(**options).rerank(model="rerank", query="a query", documents=TEXTS[:9], top_n=3)
    for answer in (first, second):
        assert [one.index for one in answer.results] == [one["corpus_id"] for one in expected]
        assert np.allclose(
            [one.relevance_score for one in answer.results], [one["score"] for one in expected], atol=1e-5
        )
    assert first.results[0].document.text == TEXTS[expected[0]["corpus_id"]]
    with pytest.raises(cohere.BadRequestError, match="max_tokens_per_doc"):
        cohere.ClientV2(**options).rerank(model="rerank", query="a", documents=["b"], max_tokens_per_doc=5)


def test_the_hubs_client_gets_vectors(server, encoder):
    expected = vectors(encoder, "a word", "b")
    assert np.allclose(hub(server, "embed").feature_extraction("a word", truncate=True), expected[0], atol=1e-5)
    assert np.allclose(hub(server, "embed").sentence_similarity("a word", ["b"]), expected[0] @ expected[1], atol=1e-5)
    with pytest.raises(huggingface_hub.errors.BadRequestError, match="truncation_direction"):
        hub(server, "embed").feature_extraction("a", truncation_direction="left")


@pytest.mark.parametrize("top_k", [None, 2])
def test_the_hubs_client_gets_labels(built, server, top_k):
    expected = pipeline(built, "image-classification", "vit")(PHOTO)[:top_k]
    got = hub(server, "classify").image_classification(photo(), top_k=top_k)
    assert [(one.label, one.score) for one in got] == [
        (one["label"], pytest.approx(one["score"], abs=1e-5)) for one in expected
    ]


def test_the_hubs_client_gets_entities_and_objects(built, server):
    entities = pipeline(built, "token-classification", "tagger", aggregation_strategy="simple")("the north pier")
    got = hub(server, "tag").token_classification("the north pier")
    assert [(one.entity_group, one.start) for one in got] == [(one["entity_group"], one["start"]) for one in entities]
    objects = pipeline(built, "object-detection", "detector")(PHOTO, threshold=0.1)
    got = hub(server, "detect").object_detection(photo(), threshold=0.1)
    assert [one.label for one in got] == [one["label"] for one in objects] != []


def test_a_transcripts_text_stays_text_in_subtitles():
    segments = [Segment(0, 2.5, " A <b>\n\n& --> c"), Segment(2.5, 3, " "), Segment(59.9996, 3661.25, "d")]
    srt = "1\n00:00:00,000 --> 00:00:02,500\nA <b> & -> c\n\n2\n00:01:00,000 --> 01:01:01,250\nd\n\n"
    assert as_srt(segments) == srt
    assert as_vtt(segments[:1]) == "WEBVTT\n\n00:00:00.000 --> 00:00:02.500\nA &lt;b&gt; &amp; -&gt; c\n\n"
