"""PEFT adapters: drafted from their folder, merged, and checked against the unmerged model."""

import json

import onnx
import peft
import pytest
import torch
import transformers

import triton_builder
from helpers import export, load
from tiny_transformers import BERT, save_model, word_pieces
from triton_builder import CheckError, InputError

IDS = torch.tensor([[2, 7, 9, 3]])


@pytest.fixture
def adapted(tmp_path):
    """A classifier of three classes over a base model that has no such head."""
    save_model(tmp_path / "base", "BertModel", word_pieces(), **BERT)
    base = transformers.BertForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=3)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    model.save_pretrained(tmp_path / "net")
    return model


def test_it_is_merged_and_brings_its_own_head(tmp_path, adapted):
    drafted = triton_builder.init(tmp_path / "net", tmp_path / "builder.yaml")
    entry = export(drafted.spec, "net")
    (logits,) = load(entry)(IDS, torch.ones_like(IDS), torch.zeros_like(IDS))
    assert torch.allclose(logits, adapted(IDS).logits, atol=1e-5)
    with adapted.disable_adapter():
        assert not torch.allclose(logits, adapted(IDS).logits, atol=1e-2)
    assert not [node for node in onnx.load(entry.folder / "artifact/model.onnx").graph.node if "lora" in node.name]
    assert entry.record.weights[0].adapter == "net"
    assert export(drafted.spec, "classify").record.contract.outputs[0].shape == ("batch", 3)


def test_a_merge_that_changes_the_answers_is_refused(tmp_path, adapted, monkeypatch):
    monkeypatch.setattr(peft.tuners.lora.Linear, "get_delta_weight", lambda self, name: self.base_layer.weight * 0)
    with pytest.raises(CheckError, match="merging the adapter changes the module's answers"):
        export(triton_builder.init(tmp_path / "net", tmp_path / "builder.yaml").spec, "net")


def test_weights_that_peft_would_skip_are_refused(tmp_path, adapted):
    config = json.loads((file := tmp_path / "net/adapter_config.json").read_text())
    file.write_text(json.dumps(config | {"target_modules": ["query"]}))
    with pytest.raises(InputError, match=r"does not fit its base model in: .*value\.lora_A"):
        export(triton_builder.init(tmp_path / "net", tmp_path / "builder.yaml").spec, "net")
