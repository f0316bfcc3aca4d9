"""`init`, then a build with no edit: tiny models from folders, and in the slow tests real ones from the Hub."""

import json
import math

import onnx
import pytest
import torch
import transformers
import yaml

import triton_builder
from helpers import export, load, prefixed
from tiny_transformers import word_pieces
from triton_builder import InputError

TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
TEXT = TINY | {"vocab_size": 40, "max_position_embeddings": 18}
IDS, MASK = torch.tensor([[5, 6, 7, 8], [9, 10, 1, 1]]), torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]])


def saved(folder, kind, **settings):
    kind = getattr(transformers, kind)
    model = kind(kind.config_class(**settings)).eval()
    model.save_pretrained(folder / "net")
    return model


def built(folder, name="net", **options):
    if not (folder / "builder.yaml").exists():
        triton_builder.init(folder / "net", folder / "builder.yaml", **options)
    return load(export(folder / "builder.yaml", name))


def weights_in(entry):
    return sum(math.prod(one.dims) for one in onnx.load(entry.folder / "artifact/model.onnx").graph.initializer)


def test_a_text_classifier_whose_first_positions_are_padding(tmp_path):
    model = saved(tmp_path, "RobertaForSequenceClassification", **TEXT, type_vocab_size=1, initializer_range=0.5)
    assert torch.allclose(built(tmp_path)(IDS, MASK)[0], model(IDS, MASK).logits, atol=1e-5)


def test_a_sentence_encoder_saved_with_a_pretraining_head(tmp_path):
    model = saved(tmp_path, "BertForMaskedLM", **TEXT, type_vocab_size=1)
    word_pieces().save_pretrained(tmp_path / "net")
    paths = {"Transformer": "", "Pooling": "Pooling"}
    steps = [{"name": kind, "type": f"sentence_transformers.models.{kind}", "path": paths[kind]} for kind in paths]
    (tmp_path / "net/modules.json").write_text(json.dumps(steps))
    (tmp_path / "net/Pooling").mkdir()
    (tmp_path / "net/Pooling/config.json").write_text('{"word_embedding_dimension": 16, "pooling_mode": "mean"}')
    (got,) = built(tmp_path)(IDS, MASK)
    assert torch.allclose(got[1], model.bert(IDS[1:, :2]).last_hidden_state[0].mean(0), atol=1e-5)


def test_an_image_classifier_with_fine_tuned_weights(tmp_path):
    model = saved(tmp_path, "ViTForImageClassification", **TINY, image_size=16, patch_size=8)
    model.classifier.bias.data.normal_()
    torch.save({"state_dict": prefixed("backbone.", model)}, tmp_path / "last.ckpt")
    pixels = torch.randn(2, 3, 16, 16)
    (got,) = built(tmp_path, checkpoint=tmp_path / "last.ckpt", format="torchscript")(pixels)
    assert torch.allclose(got, model(pixels).logits, atol=1e-5)


def test_an_encoder_decoder_with_a_cache_and_without(tmp_path):
    settings = {"vocab_size": 400, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 2, "num_heads": 2}
    model = saved(tmp_path, "T5ForConditionalGeneration", **settings, max_position_embeddings=16)
    (states,) = built(tmp_path, "net_encoder")(IDS, MASK)
    entry = export(tmp_path / "builder.yaml", "net_cross")
    assert weights_in(entry) == 2 * 2 * 8 * 8  # each layer's two projections, and no more
    (cross,), step, recent = load(entry)(states), built(tmp_path, "net_decoder"), torch.zeros(2, 8, 0, 4)
    want = model(IDS, MASK, decoder_input_ids=IDS).logits
    for at in range(4):
        logits, recent = step(IDS[:, at : at + 1], recent[:, :, :0], recent, cross, MASK)
        assert torch.allclose(logits, want[:, at], atol=1e-4)
    spec = yaml.safe_load((tmp_path / "builder.yaml").read_text())
    inputs = {
        "decoder_input_ids": spec["models"]["net_decoder"]["inputs"]["input_ids"],
        "encoder_hidden_states": {"from": "net_encoder.last_hidden_state"},
        "attention_mask": spec["models"]["net_decoder"]["inputs"]["attention_mask"],
    }
    spec["models"]["uncached"] = {"source": "net", "method": "next_token", "format": "onnx", "inputs": inputs}
    (tmp_path / "builder.yaml").write_text(yaml.safe_dump(spec, sort_keys=False))
    assert torch.allclose(built(tmp_path, "uncached")(IDS, states, MASK)[0], want[:, -1], atol=1e-4)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("\n\ndims", "\n    args: {architecture: BertForSequenceClassification}\ndims", "lack: classifier.bias"),
        ("[last_hidden_state]", "[embedding, pooled]", "returns no 'embedding'"),
        ("attention_mask:", "atention_mask:", "did you mean 'attention_mask'"),
    ],
)
def test_what_transformers_would_let_pass(tmp_path, old, new, said):
    saved(tmp_path, "BertModel", **TEXT)
    spec = triton_builder.init(tmp_path / "net", tmp_path / "builder.yaml").spec
    spec.write_text(spec.read_text().replace(old, new))
    with pytest.raises(InputError, match=said):
        built(tmp_path)


@pytest.mark.parametrize("form", ["onnx", "torchscript"])
def test_a_language_model_with_left_padding(tmp_path, form):
    model = saved(tmp_path, "GPT2LMHeadModel", vocab_size=4000, n_embd=8, n_layer=1, n_head=2, n_positions=32)
    triton_builder.init(tmp_path / "net", tmp_path / "builder.yaml", format=form)
    entry, empty = export(tmp_path / "builder.yaml", "net"), torch.zeros(1, 4, 0, 4)
    _, past = load(entry)(IDS[:1, :3], empty, empty, torch.tensor([[0]]))
    logits, _ = load(entry)(IDS[:1, 3:], torch.cat([torch.randn(1, 4, 2, 4), past], 2), empty, torch.tensor([[2]]))
    assert torch.allclose(logits, model(IDS[:1]).logits[:, -1], atol=1e-5)
    assert form != "onnx" or weights_in(entry) <= model.num_parameters()  # the tied head is stored once


def test_a_classifier_with_an_encoder_decoders_config_traces(tmp_path):
    settings = {"d_model": 12, "encoder_layers": 1, "max_source_positions": 8, "encoder_ffn_dim": 8}
    model, features = saved(tmp_path, "WhisperForAudioClassification", **settings), torch.randn(2, 80, 16)
    assert torch.allclose(built(tmp_path, format="torchscript")(features)[0], model(features).logits, atol=1e-5)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilgpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "sentence-transformers/all-MiniLM-L6-v2",
        "microsoft/resnet-50",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "facebook/wav2vec2-base-960h",
        "timm/resnet18.a1_in1k",
        "facebook/detr-resnet-50",
    ],
)
def test_a_model_from_the_hub_is_validated_on_triton(tmp_path, name):
    if "timm" in name or "detr" in name:
        pytest.importorskip("timm")
    drafted = triton_builder.init(name, tmp_path / "builder.yaml")
    report = triton_builder.build(drafted.spec, target="cpu", server="embedded")
    assert {model.name: model.level for model in report.models} == dict.fromkeys(drafted.models, "served")


@pytest.mark.hub
def test_a_voice_that_samples_is_validated_on_triton(tmp_path):
    drafted = triton_builder.init("hf://rhasspy/piper-voices/en/en_US/ljspeech/medium", tmp_path / "builder.yaml")
    assert "shape: [batch], range: [1, phonemes]" in drafted.spec.read_text()
    (model,) = triton_builder.build(drafted.spec, target="cpu", server="embedded").models
    manifest = json.loads((tmp_path / "model_repository" / model.name / "manifest.json").read_text())
    assert (model.level, manifest["random_outputs"]) == ("served", ["output"])
