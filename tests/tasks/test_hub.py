"""`init`, `build` and `infer` on real models, against their own libraries."""

import json

import numpy as np
import openai
import PIL.Image
import pytest
import transformers
import yaml
from sentence_transformers import SentenceTransformer

import triton_builder
from helpers import ROOT
from triton_builder.tasks import samples
from triton_builder.verification.measures.findings import first_difference

pytestmark = pytest.mark.hub


def answer(folder, name, task, inputs, *overrides):
    spec = triton_builder.init(name, folder / "builder.yaml").spec
    report = triton_builder.build(spec, overrides, target="cpu", server="embedded")
    return triton_builder.infer(report.repository, task, inputs, server="embedded").outputs


def test_e5_with_its_prefixes(tmp_path):
    name, texts = "intfloat/e5-small-v2", ["how deep is the harbour", samples.STORY * 20]
    prompts = "tasks.embed.prompts={query: 'query: ', document: 'passage: '}"
    got = answer(tmp_path, name, "embed", {"text": texts, "prompt_name": ["query", "document"]}, prompts)
    expected = SentenceTransformer(name, device="cpu").encode([f"query: {texts[0]}", f"passage: {texts[1]}"])
    assert np.allclose(got["embedding"], expected, atol=1e-5)


def test_named_entities(tmp_path):
    name, text = "dslim/bert-base-NER", "The Rhine flows from Switzerland past Köln, where UNESCO lists a cathedral."
    ((got,),) = answer(tmp_path, name, "tag", {"text": text})["entities"]
    expected = transformers.pipeline("token-classification", name, aggregation_strategy="simple", device="cpu")(text)
    assert len(expected) > 2
    assert not first_difference(json.loads(got), expected, 1e-4)


def test_an_images_vector(tmp_path):
    name, picture = "facebook/dinov2-small", ROOT / "docs/report.png"
    got = answer(tmp_path, name, "embed", {"image": picture})
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    pipeline = transformers.pipeline("image-feature-extraction", name, image_processor=processor, device="cpu")
    assert np.allclose(got["embedding"], pipeline(PIL.Image.open(picture), pool=True), atol=1e-3)


def test_translations_with_four_beams(tmp_path):
    name = "google-t5/t5-small"
    prompts = [
        f"translate English to German: {sentence}." for sentence in samples.STORY.replace(".", ",").split(",")[:-1]
    ]
    changes = ("tasks.generate.generation={num_beams: 4}",)
    got = answer(tmp_path, name, "generate", {"text_input": prompts, "max_tokens": 60}, *changes)
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(name),
        transformers.AutoModelForSeq2SeqLM.from_pretrained(name),
    )

    def translated(beams):
        texts = (
            model.generate(**tokenizer(one, return_tensors="pt"), num_beams=beams, max_new_tokens=60) for one in prompts
        )
        return [tokenizer.batch_decode(ids, skip_special_tokens=True) for ids in texts]

    assert got["text_output"] == translated(4) != translated(1)


def test_whispers_segments(tmp_path):
    name, (speech, rate) = "openai/whisper-tiny", samples.speech()
    file = samples.audio_file(np.concatenate([speech] * 3), rate)
    got = answer(tmp_path, name, "transcribe", {"audio": file, "timestamps": True})
    pipeline = transformers.pipeline("automatic-speech-recognition", name, device="cpu")
    expected = pipeline(samples.mono_samples(file, 16_000), return_timestamps=True, generate_kwargs={"num_beams": 1})
    assert json.loads(got["segments"][0][0]) == json.loads(json.dumps(expected["chunks"]))
    assert (len(expected["chunks"]) > 3, got["language"]) == (True, [["en"]])


def test_a_streamed_chat_with_history_through_openais_client(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    turns = [("user", "I keep the lamp at Dunmore."), ("assistant", "A fine job."), ("user", "Where do I work?")]
    messages = [{"role": role, "content": content} for role, content in turns]
    spec = triton_builder.init(name, tmp_path / "builder.yaml").spec
    # Checking its whole context of 8192 tokens would take a quarter of an hour.
    report = triton_builder.build(spec, ["dims.past.max=511"], target="cpu", server="none")
    with triton_builder.serve(report.repository, server="embedded") as server:
        sdk = openai.OpenAI(base_url=f"http://{server.api_url}/v1", api_key="unused")
        stream = sdk.chat.completions.create(model="generate", messages=messages, max_tokens=40, stream=True)
        pieces = [chunk.choices[0].delta.content for chunk in stream]
    pipeline = transformers.pipeline("text-generation", name, device="cpu", dtype="float32")
    (expected,) = pipeline(messages, max_new_tokens=40, do_sample=False)
    assert ("".join(pieces), len(pieces) > 3) == (expected["generated_text"][-1]["content"], True)


def test_bart_drafts_with_its_whole_length(tmp_path):
    spec = yaml.safe_load(triton_builder.init("facebook/bart-large-mnli", tmp_path / "builder.yaml").spec.read_text())
    assert (spec["dims"]["tokens"]["max"], list(spec["tasks"])) == (1024, ["classify"])
