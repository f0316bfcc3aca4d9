import traceback
import zipfile

import pytest
import torch

from helpers import CODEC_MODELS, MASKED_INPUTS, export, save_weights, write_spec
from inline_models import SIGNAL, build
from triton_builder import CheckError


def load(entry, **options):
    return torch.jit.load(entry.folder / "artifact/model.pt", **options)


def test_the_file_has_the_checkpoints_weights_in_eval_mode(tmp_path):
    entry, x = export(write_spec(tmp_path, "Normed")), torch.randn(3, 22, 8)
    torch.testing.assert_close(load(entry)(x), save_weights(tmp_path, "Normed")(x))
    assert entry.record.contract.outputs[0].shape == ("batch", 8, "seq")
    assert entry.record.unbatchable is None


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_precision_changes_the_weights_and_not_the_signature(tmp_path, precision, dtype):
    entry = export(write_spec(tmp_path, "Masked", {"m": {"inputs": MASKED_INPUTS, "precision": precision}}))
    module = load(entry)
    outputs = module(x=torch.randn(2, 6, 8), t=torch.randn(2), mask=torch.zeros(2, 6, dtype=torch.bool))
    assert [tensor.dtype for tensor in outputs] == [torch.float32, torch.float32, torch.int64]
    assert {weight.dtype for weight in module.parameters()} == {dtype}


def test_a_methods_file_holds_only_the_weights_that_it_uses(tmp_path):
    models = CODEC_MODELS | {"decoder": CODEC_MODELS["decoder"] | {"format": "torchscript"}}
    entry = export(write_spec(tmp_path, "Codec", models), "decoder")
    kept = [name for name, weight in load(entry).named_parameters() if weight.numel()]
    assert kept == ["model.decoder.weight", "model.decoder.bias"]


def test_a_module_that_a_call_returns(tmp_path):
    decoder = {"module": "decoder_jit()", "inputs": {"latent": {"from": "encoder.latent"}}}
    entry, latent = export(write_spec(tmp_path, "Codec", CODEC_MODELS | {"m": decoder})), torch.randn(1, 4, 7)
    torch.testing.assert_close(load(entry)(latent), save_weights(tmp_path, "Codec").decoder(latent).tanh())


def test_the_file_follows_its_input_to_another_device(tmp_path):
    module = load(export(write_spec(tmp_path, "Positions")), map_location="meta")
    assert module(torch.empty(2, 10, 8, device="meta")).shape == (2, 10, 8)


def test_a_traced_size_follows_the_tensor_that_it_clamps(tmp_path):
    entry, _ = build(tmp_path, SIGNAL, "return x.clamp(max=x.shape[1])")
    graph = load(entry).inlined_graph
    tensor, _, bound = graph.findNode("aten::clamp").inputs()
    move = bound.node().findNode("aten::to")
    assert [one.node().input() for one in move.inputs() if one.node().kind() == "prim::device"] == [tensor]


def test_a_failed_export_keeps_its_cause_for_verbose_to_show(tmp_path):
    with pytest.raises(CheckError, match="oops") as raised:
        build(tmp_path, SIGNAL, "if torch.jit.is_tracing(): raise KeyError('oops')", "return x", scriptable=False)
    assert "raise KeyError('oops')" in "".join(traceback.format_exception(raised.value))


def test_the_file_holds_no_path_of_the_machine_that_traced_it(tmp_path):
    with zipfile.ZipFile(export(write_spec(tmp_path)).folder / "artifact/model.pt") as archive:
        assert [name for name in archive.namelist() if bytes(tmp_path) in archive.read(name)] == []
