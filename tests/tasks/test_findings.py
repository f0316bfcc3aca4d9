"""`tag` and `detect` against transformers' pipelines, and what init drafts for other heads."""

import io
import json

import PIL.Image
import pytest
import torch
import transformers

import triton_builder
from helpers import export
from tasks_in_process import ask, drafted, written
from tiny_transformers import BERT, SIZES, byte_tokenizer, save_detector, save_model, save_tagger, word_pieces
from triton_builder import CheckError, InputError
from triton_builder.tasks import samples
from triton_builder.verification.measures.findings import first_difference

FOUND = [{"score": 0.5, "label": "cat", "box": {"xmin": 10, "xmax": 400}}]
BACKBONE = transformers.ResNetConfig(
    embedding_size=8, hidden_sizes=[8, 8, 8, 8], depths=[1] * 4, out_features=["stage2", "stage3", "stage4"]
)
DETR = {"backbone_config": BACKBONE, "d_model": 32, "num_queries": 5, "num_labels": 3, "init_std": 0.3} | {
    f"{half}_{key}": size
    for half in ("encoder", "decoder")
    for key, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 16}.items()
}
KEEPS_ASPECT = {"size": {"shortest_edge": 64, "longest_edge": 96}}
PADS = {"size": {"max_height": 64, "max_width": 64}, "do_pad": True, "pad_size": {"height": 64, "width": 64}}


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"score": 0.505, "box": {"xmin": 14, "xmax": 399}}, None),
        ({"score": 0.52}, "has 0.52 at [0].score, not 0.5"),
        ({"label": "dog"}, "has 'dog' at [0].label, not 'cat'"),
        ({"box": {"xmin": 16, "xmax": 400}}, "has 16 at [0].box.xmin, not 10"),
    ],
)
def test_findings_are_compared_by_their_parts(change, said):
    assert first_difference([FOUND[0] | change], FOUND, 0.01) == said
    assert first_difference([], FOUND, 0.01).startswith("has [], not [{")


@pytest.mark.parametrize("text", ["The keeper lit the lamp.", "Grüße 🌍 aus Köln, at dusk", "", "far too long " * 99])
def test_tag_gives_the_pipelines_entities(tmp_path, text):
    save_tagger(tmp_path / "net")
    pipeline = transformers.pipeline("token-classification", str(tmp_path / "net"), device="cpu")
    expected = pipeline(text, aggregation_strategy="simple")
    assert bool(expected) == bool(text)
    assert not first_difference(json.loads(ask(written(tmp_path, "tag"), text=text)["entities"]), expected, 1e-5)


@pytest.mark.parametrize(
    ("kind", "processor", "options"),
    [("Yolos", "Yolos", KEEPS_ASPECT), ("Detr", "Detr", PADS), ("ConditionalDetr", "ConditionalDetr", KEEPS_ASPECT)],
)
def test_detect_gives_the_pipelines_boxes_in_the_images_own_pixels(tmp_path, kind, processor, options):
    processor = getattr(transformers, f"{processor}ImageProcessorPil")(**options)
    if kind == "Yolos":
        save_detector(tmp_path / "net")
    else:
        save_model(tmp_path / "net", f"{kind}ForObjectDetection", processor, **DETR)
    task = written(tmp_path, "detect")
    assert ("pixel_mask" in drafted(tmp_path)["models"]["net"]["inputs"]) == (options is PADS)
    assert any(one.is_usual and not one.proves_nothing for one in task.compare())
    pipeline = transformers.pipeline("object-detection", str(tmp_path / "net"), image_processor=processor, device="cpu")
    for file in samples.usual_images().values():
        expected = pipeline(PIL.Image.open(io.BytesIO(file)), threshold=0.1)
        assert expected
        assert not first_difference(json.loads(ask(task, image=file, threshold=0.1)["detections"]), expected, 1e-4)
    with pytest.raises(InputError, match="threshold must be from 0 to 1, not 50"):
        ask(task, image=file, threshold=50)


@pytest.mark.parametrize(
    ("problem", "tasks", "activation"),
    [
        (None, ["classify", "rerank"], torch.sigmoid),
        ("multi_label_classification", ["classify"], torch.sigmoid),
        ("regression", ["classify"], torch.clone),
    ],
)
def test_one_logit_is_classified_as_the_pipeline_does(tmp_path, problem, tasks, activation):
    settings = BERT | {"num_labels": 1, "problem_type": problem}
    model = save_model(tmp_path / "net", "BertForSequenceClassification", tokenizer := word_pieces(), **settings)
    assert list(drafted(tmp_path)["tasks"]) == tasks
    task = written(tmp_path, "classify")
    assert task.compare()
    expected = activation(model(**tokenizer("a text", return_tensors="pt")).logits).item()
    assert ask(task, text="a text")["scores"] == pytest.approx(expected, abs=1e-5)


def test_a_single_score_takes_no_softmax(tmp_path):
    save_model(tmp_path / "net", "BertForSequenceClassification", word_pieces(), **BERT, num_labels=1)
    with pytest.raises(InputError, match="the softmax of a single score is always 1"):
        written(tmp_path, "rerank", "tasks.rerank.activation=softmax")


def test_logits_of_nan_are_an_error_and_not_the_first_label(tmp_path):
    save_model(tmp_path / "net", "BertForSequenceClassification", word_pieces(), **BERT)
    task = written(tmp_path, "classify")
    task.reference.model.classifier.bias.data.fill_(float("nan"))
    with pytest.raises(CheckError, match="the answer of net holds NaN"):
        ask(task, text="a")


def test_a_classifier_cuts_a_text_only_if_the_spec_says_so(tmp_path):
    model = save_model(tmp_path / "net", "BertForSequenceClassification", tokenizer := word_pieces(), **BERT)
    with pytest.raises(InputError, match="text has 302 tokens, and this model takes at most 200"):
        ask(written(tmp_path, "classify"), text="abc " * 100)
    task = written(tmp_path, "classify", "tasks.classify.truncate=true")
    assert task.compare()
    expected = model(**tokenizer("abc " * 100, truncation=True, return_tensors="pt")).logits.softmax(-1)[0].tolist()
    assert ask(task, text="abc " * 100)["scores"] == pytest.approx(expected, abs=1e-5)


def test_an_encoder_decoder_classifies_rows_with_any_number_of_end_tokens(tmp_path):
    sizes = {key: size for key, size in DETR.items() if key.startswith(("encoder", "decoder", "d_", "init"))}
    ids = {"vocab_size": 259, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2, "decoder_start_token_id": 1}
    tokenizer = byte_tokenizer(add_eos_token=True)
    save_model(
        tmp_path / "net", "BartForSequenceClassification", tokenizer, **sizes, **ids, max_position_embeddings=100
    )
    assert drafted(tmp_path)["dims"]["tokens"]["max"] == 100
    assert [export(tmp_path / "builder.yaml", name).record.notes for name in ("net", "classify")] == [[], []]


@pytest.mark.parametrize(
    ("kind", "positions", "tokens"),
    [
        ("Bert", 1024, {"max": 1024}),
        ("Roberta", 514, {"max": 512}),
        ("Bert", 4096, {"max": 4096, "budget": 8192}),
    ],
)
def test_init_drafts_the_whole_length_and_a_budget_keeps_its_checks_small(tmp_path, kind, positions, tokens):
    sizes = BERT | {"max_position_embeddings": positions, "num_hidden_layers": 1, "num_attention_heads": 1}
    save_model(tmp_path / "net", f"{kind}ForSequenceClassification", word_pieces(model_max_length=10**30), **sizes)
    assert drafted(tmp_path)["dims"]["tokens"] == {"min": 1, "opt": 32} | tokens
    if "budget" in tokens:
        checks = export(tmp_path / "builder.yaml", "net").record.checks
        assert {"batch": 2, "tokens": 4096} in [check.sizes for check in checks]
        assert max(check.sizes["batch"] * check.sizes["tokens"] for check in checks) == 8192


@pytest.mark.parametrize(
    ("kind", "parts", "said"),
    [
        ("BertForQuestionAnswering", [word_pieces()], "no task, since none serves a BertForQuestionAnswering."),
        ("BertForTokenClassification", [], "no task 'tag', since it has no tokenizer.json."),
    ],
)
def test_init_says_why_it_writes_no_task(tmp_path, kind, parts, said):
    save_model(tmp_path / "net", kind, *parts, **BERT)
    assert triton_builder.init(tmp_path / "net", tmp_path / "builder.yaml").notes == [
        f"It gets tensor models and {said}"
    ]


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [("Dinov2Model", SIZES | {"image_size": 32, "patch_size": 8}), ("ResNetModel", BACKBONE.to_diff_dict())],
)
def test_embed_takes_images(tmp_path, kind, sizes):
    processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    model = save_model(tmp_path / "net", kind, processor, **sizes)
    task, file = written(tmp_path, "embed"), next(iter(samples.usual_images().values()))
    assert task.compare()
    expected = (
        model(**processor(PIL.Image.open(io.BytesIO(file)), return_tensors="pt")).pooler_output.flatten().tolist()
    )
    assert ask(task, image=file)["embedding"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("has_pooler", [True, False])
def test_an_image_encoder_gets_embed_only_if_its_pooler_was_saved(tmp_path, has_pooler):
    config = transformers.ViTConfig(**SIZES, image_size=32, patch_size=8)
    transformers.ViTModel(config, add_pooling_layer=has_pooler).save_pretrained(tmp_path / "net")
    transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(tmp_path / "net")
    assert ("tasks" in drafted(tmp_path)) == has_pooler
