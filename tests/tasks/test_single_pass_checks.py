"""What a build establishes about a task, with no server and no export."""

import itertools
import json
import random

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
import yaml

import triton_builder
from helpers import export
from tiny_transformers import BERT, SIZES, byte_tokenizer, save_model, save_sentence_encoder, word_pieces
from triton_builder import CheckError, InputError
from triton_builder.formats import load_project
from triton_builder.system.case_files import read_cases
from triton_builder.tasks.runtime import read_text
from triton_builder.tasks.runtime.grouping import groups

WAVE = SIZES | {
    "conv_dim": [8, 8],
    "conv_kernel": [400, 3],
    "conv_stride": [320, 2],
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
}
UNMASKED = """
import torch


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(64, 2)

    def forward(self, ids):
        return self.table(ids).mean(1)
"""


def checked(folder, task, **keys):
    """Returns the task's evidence, its settings and its cases."""
    spec = folder / "builder.yaml"
    if not spec.exists():
        assert triton_builder.init(folder / "net", spec).models[-1] == task
    document = yaml.safe_load(spec.read_text())
    document["tasks"][task] |= keys
    spec.write_text(yaml.safe_dump(document, sort_keys=False))
    entry = export(spec, task)
    sections = json.loads(entry.path("artifact/task.json").read_text()).values()
    settings = {key: value for section in sections for key, value in section.items()}
    return entry.record, settings, read_cases(entry.path("cases.safetensors"))


def write_factory(folder, **keys):
    word_pieces().save_pretrained(folder / "words")
    (folder / "model.py").write_text(UNMASKED)
    (folder / "labels.txt").write_bytes("\ufeffnein\r\njä\r\n\r\n".encode())
    inputs = {"ids": {"dtype": "int32", "shape": ["batch", "tokens"], "range": [0, 63]}}
    spec = {
        "sources": {"net": {"factory": "model.py:Net"}},
        "dims": {"batch": {"max": 4}, "tokens": {"max": 50}},
        "models": {
            "m": {"source": "net", "format": "onnx", "inputs": inputs, "labels": {"output": "labels.txt"}} | keys
        },
        "tasks": {"classify": {"model": "m", "processor": "words"}},
    }
    (folder / "builder.yaml").write_text(yaml.safe_dump(spec))
    return folder / "builder.yaml"


@pytest.mark.parametrize(("own", "activation"), [(None, torch.sigmoid), ("torch.nn.Identity", torch.clone)])
def test_a_cross_encoders_score_has_its_own_activation(tmp_path, own, activation):
    settings = BERT | {"num_labels": 1, "sbert_ce_default_activation_function": own}
    model = save_model(tmp_path / "net", "BertForSequenceClassification", tokenizer := word_pieces(), **settings)
    case = checked(tmp_path, "rerank")[2][0]
    pair = tokenizer(*(case.inputs[name].item().decode() for name in ("query", "text")), return_tensors="pt")
    assert np.allclose(case.outputs["score"], activation(model(**pair).logits.detach()), atol=1e-5)


def test_a_classifier_on_a_decoder_is_padded_and_may_have_many_labels(tmp_path):
    settings = SIZES | {"vocab_size": 259, "pad_token_id": 0, "problem_type": "multi_label_classification"}
    save_model(
        tmp_path / "net", "LlamaForSequenceClassification", byte_tokenizer(), **settings, max_position_embeddings=64
    )
    evidence, settings, _ = checked(tmp_path, "classify", examples=["mine"])
    assert (settings["padding_side"], settings["activation"], evidence.notes) == ("right", "sigmoid", [])
    assert "example 1" in [check.why for check in evidence.checks]


def test_a_factory_whose_answers_padding_would_change(tmp_path):
    write_factory(tmp_path)
    evidence, settings, _ = checked(tmp_path, "classify")
    assert (settings["padding_side"], settings["labels"]) == (None, ["nein", "jä"])
    assert [note[:36] for note in evidence.notes] == [
        "The model takes 200 tokens, and a te",
        "Only requests of equal length merge,",
    ]


def test_labels_must_be_as_many_as_the_classes(tmp_path):
    with pytest.raises(InputError, match=r"there are 3 for 'output', whose shape is \['batch', 2\]"):
        export(write_factory(tmp_path, labels={"output": ["a", "b", 3]}))


def test_a_factory_needs_a_processor(tmp_path):
    with pytest.raises(InputError, match="name its tokenizer or processor under 'processor'"):
        load_project(write_factory(tmp_path), ["tasks.classify={model: m}"])


@pytest.mark.parametrize(("task", "width"), [("embed", 2), ("rerank", 1)])
def test_a_factory_is_checked_with_sentence_transformers_around_it(tmp_path, task, width):
    spec = write_factory(tmp_path, labels={})
    (tmp_path / "model.py").write_text(UNMASKED.replace("64, 2", f"64, {width}"))
    spec.write_text(spec.read_text().replace("classify:", f"{task}:"))
    assert "a text past the model's length" in [check.why for check in checked(tmp_path, task)[0].checks]


def test_a_reader_that_differs_from_transformers_is_refused(tmp_path, monkeypatch):
    save_sentence_encoder(tmp_path / "net")
    monkeypatch.setattr(read_text, "text_in", lambda row, name: row.get(name, b"").decode("latin1"))
    with pytest.raises(CheckError, match="other scripts: the task and its library give different answers"):
        checked(tmp_path, "embed")


@pytest.mark.parametrize(
    ("processor", "options"),
    [
        ("ViT", {"size": {"height": 32, "width": 32}}),
        ("CLIP", {"size": {"shortest_edge": 37}, "crop_size": {"height": 32, "width": 32}}),
        ("DeiT", {"size": {"height": 39, "width": 39}, "crop_size": {"height": 32, "width": 32}}),
        ("Levit", {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}),
        ("MobileViT", {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}),
        ("EfficientNet", {"size": {"height": 32, "width": 32}}),
    ],
)
def test_an_image_goes_through_any_processor(tmp_path, processor, options):
    processor = getattr(transformers, f"{processor}ImageProcessorPil")(**options)
    save_model(
        tmp_path / "net",
        "ViTForImageClassification",
        processor,
        **SIZES,
        image_size=32,
        patch_size=8,
        initializer_range=0.3,
    )
    errors = {check.why: check.errors["scores"] for check in checked(tmp_path, "classify")[0].checks}
    assert errors["a CMYK image"] < 1e-4 > errors["an image that its EXIF rotates"]


@pytest.mark.parametrize(
    ("kind", "extractor", "settings"),
    [
        ("Wav2Vec2ForSequenceClassification", transformers.Wav2Vec2FeatureExtractor(), WAVE),
        ("ASTForAudioClassification", transformers.ASTFeatureExtractor(max_length=300), SIZES | {"max_length": 300}),
        (
            "WhisperForAudioClassification",
            transformers.WhisperFeatureExtractor(chunk_length=3),
            {"d_model": 12, "encoder_layers": 1, "max_source_positions": 150},
        ),
    ],
)
def test_audio_features_are_those_of_transformers(tmp_path, kind, extractor, settings):
    save_model(tmp_path / "net", kind, extractor, **settings)
    errors = {check.why: check.errors for check in checked(tmp_path, "classify")[0].checks}
    assert errors["stereo at 44100 Hz"]["scores"] < 2e-4


@pytest.mark.parametrize(("norm", "side"), [("layer", "right"), ("group", None)])
def test_ctc_pads_only_under_a_mask_and_takes_long_audio(tmp_path, norm, side):
    (tmp_path / "vocab.json").write_text(
        json.dumps({letter: n for n, letter in enumerate(["<pad>", "<s>", "</s>", "<unk>", *"|ABC"])})
    )
    parts = (
        transformers.Wav2Vec2CTCTokenizer(tmp_path / "vocab.json"),
        transformers.Wav2Vec2FeatureExtractor(return_attention_mask=norm == "layer"),
    )
    save_model(tmp_path / "net", "Wav2Vec2ForCTC", *parts, **WAVE, vocab_size=8, feat_extract_norm=norm)
    weights = safetensors.torch.load_file(file := tmp_path / "net/model.safetensors")
    del weights["wav2vec2.masked_spec_embed"]  # as in the published models
    safetensors.torch.save_file(weights, file, {"format": "pt"})
    evidence, settings, _ = checked(tmp_path, "transcribe", tolerance=1e-6)
    assert settings["padding_side"] == side
    assert "audio longer than a window" in [check.why for check in evidence.checks]


@pytest.mark.parametrize("seed", range(6))
def test_grouping_finds_the_cheapest_batches(seed):
    def cost(batches):
        return sum(20 + len(batch) * max(lengths[index] for index in batch) for batch in batches)

    lengths = random.Random(seed).choices([3, 4, 9, 20, 21, 60], k=6)
    found, within_budget = groups(lengths, 3, 20), groups(lengths, 3, 20, budget=60)
    labelled = (
        [[n for n in range(6) if labels[n] == one] for one in set(labels)]
        for labels in itertools.product(range(5), repeat=6)
    )
    assert cost(found) == min(cost(batches) for batches in labelled if max(map(len, batches)) <= 3)
    assert sorted(itertools.chain(*found)) == sorted(itertools.chain(*within_budget)) == list(range(6))
    assert all(len(batch) * max(lengths[index] for index in batch) <= 60 for batch in within_budget)
