"""The tiny models whose tasks are served in several test modules, from the specs that `init` writes."""

import numpy as np
import PIL.Image
import torch
import transformers
import yaml

import triton_builder
from tiny_transformers import (
    BERT,
    SIZES,
    save_detector,
    save_generator,
    save_model,
    save_sentence_encoder,
    save_tagger,
    word_pieces,
)

CONTEXT = 256
LABELS = dict(enumerate(["cat", 'a "dog": wet', "Füchsin"]))
PROCESSOR = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}, crop_pct=0.875)
PHOTO = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, [5, 7, 3], np.uint8)).resize((70, 50))


def save_talker(folder, initializer_range=0.2):
    """With grouped heads and a sliding window."""
    settings = {"num_key_value_heads": 2, "sliding_window": 24, "max_position_embeddings": CONTEXT}
    generation = {"repetition_penalty": 1.3}
    return save_generator(
        folder, "MistralForCausalLM", generation, **SIZES, **settings, initializer_range=initializer_range
    )


def save_vision(folder):
    settings = {"image_size": 32, "patch_size": 8, "id2label": LABELS, "initializer_range": 0.3}
    return save_model(folder, "ViTForImageClassification", PROCESSOR, **SIZES, **settings)


def build_generate(folder):
    save_talker(folder / "net")
    spec = triton_builder.init(folder / "net", folder / "builder.yaml").spec
    return triton_builder.build(spec, target="cpu", server="embedded")


def build_single_pass(folder):
    save_sentence_encoder(folder / "net")
    save_vision(folder / "vit")
    save_tagger(folder / "tagger")
    save_detector(folder / "detector")
    save_model(folder / "ranker", "BertForSequenceClassification", word_pieces(), **BERT, num_labels=1)
    spec = {"target": "cpu", "sources": {}, "models": {}, "tasks": {}}
    for name, task in {
        "net": "embed",
        "vit": "classify",
        "tagger": "tag",
        "detector": "detect",
        "ranker": "rerank",
    }.items():
        draft = yaml.safe_load(triton_builder.init(folder / name, folder / f"{name}.yaml").spec.read_text())
        spec["sources"] |= draft["sources"]
        few_rows = {"batch": {"min": 1, "opt": 2, "max": 8}}  # each further size of batch would be checked too
        spec["models"][name] = draft["models"][name] | {"dims": draft["dims"] | few_rows}
        spec["tasks"][task] = draft["tasks"][task]
    (folder / "builder.yaml").write_text(yaml.safe_dump(spec, sort_keys=False))
    return triton_builder.build(folder / "builder.yaml", server="embedded")


def vectors(encoder, *texts):
    model, tokenizer = encoder
    states = (model(**tokenizer(text, truncation=True, max_length=120, return_tensors="pt"))[0] for text in texts)
    return torch.nn.functional.normalize(torch.cat([one.mean(1) for one in states])).detach().numpy()
