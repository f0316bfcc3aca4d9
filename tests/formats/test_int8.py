"""int8 with no calibration: what keeps it accurate and small, and how a decoder is judged."""

import numpy as np
import onnx
import pytest
import torch

import triton_builder
from helpers import export, load
from inline_models import build, write
from task_builds import save_talker
from triton_builder import CheckError

INT8 = {"format": "onnx", "precision": "int8"}
WIDE = {"x": {"dtype": "float32", "shape": ["batch", "seq", 128], "range": [-1, 1]}}


def with_layers(folder, inputs, layers, *lines, **keys):
    """Returns the cache entry and the module, of a model whose `__init__` ends with `layers`."""
    spec = write(folder, inputs, *lines, **INT8 | keys)
    code = (folder / "model.py").read_text().replace("    def forward", f"        {layers}\n    def forward")
    (folder / "model.py").write_text(code)
    exec(code, names := {})
    return export(spec), names["Net"]().eval()


def graph_of(entry):
    return onnx.load(entry.folder / "artifact/model.onnx").graph


def test_a_large_channel_leaves_the_others_their_steps(tmp_path):
    """With one scale for the unrotated row, the error would be 0.1."""
    layers = "self.out = torch.nn.Linear(128, 64); self.out.weight.data[:, 0] = 0"
    lines = ["return self.out(torch.cat([x[..., :1] * 0 + 20, x[..., 1:]], -1))"]
    entry, module = with_layers(tmp_path, WIDE, layers, *lines, tolerance=0.1, accept_special_error=0.5)
    x = torch.rand(2, 5, 128) * 2 - 1
    assert (load(entry)(x)[0] - module(x)).norm() < 0.06 * module(x).norm()


def test_the_largest_products_do_not_saturate(tmp_path):
    """A width that is odd is not rotated, so every pair of products is as large as it can be."""
    inputs = {"x": WIDE["x"] | {"shape": ["batch", 63]}}
    layers = "self.out = torch.nn.Linear(63, 8, bias=False); self.out.weight.data.fill_(1)"
    entry, _ = with_layers(tmp_path, inputs, layers, "return self.out(x)", tolerance=0.2)
    for sign in (1, -1):
        torch.testing.assert_close(load(entry)(sign * torch.ones(1, 63))[0], torch.full([1, 8], sign * 63.0))


def test_a_tied_table_has_no_copy_in_fp32_and_still_refuses_a_bad_index(tmp_path):
    inputs = {"ids": {"dtype": "int64", "shape": ["batch", "seq"], "range": [0, 8191]}}
    layers = "self.table = torch.nn.Embedding(8192, 128)"
    entry, _ = with_layers(tmp_path, inputs, layers, "return self.table(ids)[:, -1] @ self.table.weight.T")
    assert (entry.folder / "artifact/model.onnx").stat().st_size < 2.2 * 8192 * 128
    with pytest.raises(Exception, match="outside the model's table of 8192"):
        load(entry)(torch.full([1, 4], 8192))


@pytest.mark.parametrize(("length", "fused"), [(8, 0), (300, 1)])
def test_long_attention_is_one_operator(tmp_path, length, fused):
    inputs = {"x": {"dtype": "float32", "shape": ["batch", 2, "seq", 4]}}
    lines = ["return torch.nn.functional.scaled_dot_product_attention(self.fc(x), x, x + 1, scale=0.3)"]
    dims = {"batch": {"max": 2}, "seq": {"min": 4, "opt": length, "max": 320}}
    entry, _ = build(tmp_path, inputs, *lines, dims=dims, **INT8)
    operators = [node.op_type for node in graph_of(entry).node]
    assert (entry.record.route, operators.count("MultiHeadAttention")) == ("trace", fused)


def test_a_decoder_is_judged_by_its_next_token_and_served(tmp_path):
    save_talker(tmp_path / "net", initializer_range=0.4)
    spec = triton_builder.init(tmp_path / "net", tmp_path / "builder.yaml").spec
    keys = ["models.net.precision=int8", "dims.past={min: 0, opt: 16, max: 63}", "dims.batch.max=3"]
    report = triton_builder.build(spec, keys, target="cpu", server="embedded")
    measures = {(one.output, one.kind): one for one in report.models[0].measures}
    assert measures.keys() == {("logits", "divergence"), ("logits", "top_k"), ("present", "norm_error")}
    assert 0 < measures["logits", "divergence"].value < 0.05
    assert [model.level for model in report.models] == ["served", "served"]
    strict = "models.net.tolerance={logits: {divergence: 1e-5}, present: {norm_error: 0.15}}"
    with pytest.raises(CheckError, match="KL divergence is"):
        triton_builder.build(spec, [*keys, strict], target="cpu", server="none")


def test_a_plan_in_8_bits_has_fused_attention(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.random.default_rng(0).uniform(-1, 1, [40, 8, 128]))
    lines = (
        "heads = [one.unflatten(-1, (2, 64)).transpose(1, 2) for one in self.out(x).chunk(3, -1)]",
        "return torch.nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)",
    )
    keys = {"format": "tensorrt", "calibration": "data.npz"}
    entry, _ = with_layers(tmp_path, WIDE, "self.out = torch.nn.Linear(128, 384)", *lines, **keys)
    assert [(plan.remainder, plan.fused_attention) for plan in entry.record.plans] == [("fp16", True)]
