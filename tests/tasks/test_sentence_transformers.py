"""`embed` and `rerank` against a fresh sentence-transformers, for each setting that it may have saved."""

import json

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules

from helpers import export
from tasks_in_process import ask, drafted, written
from tiny_transformers import BERT, CHAT, SIZES, byte_tokenizer, save_model, save_sentence_encoder, word_pieces
from triton_builder import CheckError, InputError
from triton_builder.tasks import sentences

TEXTS = ["The Harbour", "", "far too long " * 99]
PROMPTED = {"prompts": {"query": "ask, "}, "default_prompt_name": "query"}
DECODER = SIZES | {"vocab_size": 259, "pad_token_id": 0, "max_position_embeddings": 96, "initializer_range": 0.3}


def bert(folder, kind="BertModel", **settings):
    tokenizer = word_pieces(do_lower_case=False)
    save_model(folder / "base", kind, tokenizer, **BERT | settings)
    return str(folder / "base")


def llama(folder, kind="LlamaModel", **settings):
    tokenizer = byte_tokenizer(chat_template=CHAT, padding_side="left")
    save_model(folder / "base", kind, tokenizer, **DECODER | settings)
    return str(folder / "base")


def save_embedder(folder, base=bert, first=None, pooling=None, after=lambda: [], **options):
    steps = [modules.Transformer(base(folder), **first or {}), modules.Pooling(32, **pooling or {}), *after()]
    SentenceTransformer(modules=steps, device="cpu", **options).save(str(folder / "net"), create_model_card=False)


EMBEDDERS = {
    "dense": {"after": lambda: [modules.Dense(32, 8), modules.LayerNorm(8), modules.Normalize()]},
    "matryoshka": {"truncate_dim": 8, "after": lambda: [modules.Normalize()]},
    "prompt left out": {"pooling": {"include_prompt": False}, **PROMPTED},
    "two poolings": {"pooling": {"pooling_mode": ("cls", "weightedmean")}},
    "lower case": {"first": {"do_lower_case": True, "max_seq_length": 40}},
    "its own cut": {"first": {"processing_kwargs": {"text": {"max_length": 9}}}},
    "chat template": {"base": llama, "pooling": {"pooling_mode": "lasttoken"}, **PROMPTED},
}


@pytest.mark.parametrize("name", EMBEDDERS)
def test_embed_gives_the_vectors_of_encode(tmp_path, name):
    save_embedder(tmp_path, **EMBEDDERS[name])
    task, library = written(tmp_path, "embed"), SentenceTransformer(str(tmp_path / "net"), device="cpu")
    assert all(one.errors["embedding"] < 2e-4 for one in task.compare())
    for text in TEXTS:
        assert np.allclose(ask(task, text=text)["embedding"], library.encode(text), atol=1e-5)
    assert np.allclose(ask(task, text="a", dimensions=3)["embedding"], library.encode("a", truncate_dim=3), atol=1e-5)


@pytest.mark.parametrize("name", ["dense", "prompt left out"])
def test_the_chain_of_modules_exports(tmp_path, name):
    save_embedder(tmp_path, **EMBEDDERS[name])
    assert drafted(tmp_path)["sources"]["net"]["args"] == {"sentence_transformers": True}
    assert export(tmp_path / "builder.yaml", "net").record.level == "checked"


def yes_or_no(folder):
    first = modules.Transformer(llama(folder, "LlamaForCausalLM"), transformer_task="text-generation")
    return CrossEncoder(modules=[first, LogitScore(true_token_id=5, false_token_id=6)], device="cpu")


def pooled(folder):
    head = modules.Dense(32, 1, activation_function=torch.nn.Identity(), module_output_name="scores")
    return CrossEncoder(modules=[modules.Transformer(bert(folder)), modules.Pooling(32, "cls"), head], device="cpu")


def prompted(folder):
    base = bert(folder, "BertForSequenceClassification", num_labels=1)
    return CrossEncoder(base, device="cpu", activation_fn=torch.nn.Tanh(), max_length=30, **PROMPTED)


def templated(folder):
    return CrossEncoder(llama(folder, "LlamaForSequenceClassification", num_labels=1), device="cpu")


@pytest.mark.parametrize("make", [yes_or_no, pooled, prompted, templated])
def test_rerank_gives_the_scores_of_predict(tmp_path, make):
    make(tmp_path).save(str(tmp_path / "net"), create_model_card=False)
    task, library = written(tmp_path, "rerank"), CrossEncoder(str(tmp_path / "net"), device="cpu")
    assert list(drafted(tmp_path)["tasks"]) == ["rerank"]
    assert all(one.errors["score"] < 2e-4 for one in task.compare())
    for text in TEXTS:
        assert np.allclose(ask(task, query="why", text=text)["score"], library.predict([("why", text)]), atol=1e-5)


def test_the_spec_adds_prompts(tmp_path):
    save_sentence_encoder(tmp_path / "net")
    task = written(
        tmp_path, "embed", "tasks.embed={model: net, prompts: {passage: 'read, '}, default_prompt_name: passage}"
    )
    library = SentenceTransformer(str(tmp_path / "net"), device="cpu")
    assert "the prompt 'passage'" in [one.case.why for one in task.compare()]
    assert np.allclose(ask(task, text="a")["embedding"], library.encode("read, a"), atol=1e-5)
    assert np.allclose(ask(task, text="a", prompt_name="query")["embedding"], library.encode("ask, a"), atol=1e-5)
    with pytest.raises(InputError, match="there is no prompt 'pasage'; choose from: query"):
        written(tmp_path, "embed", "tasks.embed.default_prompt_name=pasage")


def test_a_text_beyond_a_lowered_dim_is_an_error_unless_the_task_truncates(tmp_path):
    save_sentence_encoder(tmp_path / "net")
    assert drafted(tmp_path)["dims"]["tokens"]["max"] == 120
    strict = written(tmp_path, "embed", "dims.tokens.max=40")
    assert strict.compare()
    assert strict.notes[0].startswith("The model takes 120 tokens, and a text of more than 40 gets an error")
    with pytest.raises(InputError, match="text has 120 tokens, and this model takes at most 40"):
        ask(strict, text=TEXTS[-1])
    cutting = written(tmp_path, "embed", "dims.tokens.max=40", "tasks.embed.truncate=true")
    library = SentenceTransformer(str(tmp_path / "net"), device="cpu")
    library.max_seq_length = 40
    assert cutting.compare()
    assert np.allclose(ask(cutting, text=TEXTS[-1])["embedding"], library.encode(TEXTS[-1]), atol=1e-5)


def test_a_setting_that_the_task_does_not_know_fails_the_build_by_its_name(tmp_path, monkeypatch):
    save_embedder(tmp_path, **EMBEDDERS["its own cut"])
    known = sentences._text_settings
    monkeypatch.setattr(sentences, "_text_settings", lambda one: known(one) | {"options": {"truncation": True}})
    with pytest.raises(CheckError, match="the task and its library give different answers") as caught:
        written(tmp_path, "embed").compare()
    assert caught.value.fix.startswith("The cause is 'processing_kwargs' in its sentence_bert_config.json")


def test_a_missing_input_fails_the_build_by_its_name(tmp_path):
    save_embedder(tmp_path, **EMBEDDERS["prompt left out"])
    assert "prompt_length" in drafted(tmp_path)["models"]["net"]["inputs"]
    spec = tmp_path / "builder.yaml"
    spec.write_text("".join(line for line in spec.open() if "prompt_length" not in line))
    with pytest.raises(CheckError) as caught:
        written(tmp_path, "embed").compare()
    assert caught.value.fix == "The library gives the model prompt_length. Add that input to net."


@pytest.mark.parametrize(
    ("args", "outputs", "normalizes"),
    [("{pooling: mean}", "[embedding]", False), ("{}", "[last_hidden_state]", True)],
    ids=["by the source's args", "by the task"],
)
def test_a_spec_may_pool_without_the_chain(tmp_path, args, outputs, normalizes):
    model, tokenizer = save_sentence_encoder(tmp_path / "net")
    task = written(
        tmp_path, "embed", f"sources.net={{huggingface: net, args: {args}}}", f"models.net.outputs={outputs}"
    )
    vector = model(**tokenizer("ask, b", return_tensors="pt"))[0].mean(1)[0].detach()
    assert task.compare()
    expected = vector / vector.norm() if normalizes else vector
    assert np.allclose(ask(task, text="b", prompt_name="query")["embedding"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "said"),
    [({"type": "os.system"}, "not part of Sentence Transformers"), ({"path": "../x"}, "a module outside its folder")],
)
def test_a_list_of_modules_is_data(tmp_path, change, said):
    save_sentence_encoder(tmp_path / "net")
    first, second, _ = json.loads((file := tmp_path / "net/modules.json").read_text())
    file.write_text(json.dumps([first, second | change]))
    with pytest.raises(InputError, match=said):
        drafted(tmp_path)
