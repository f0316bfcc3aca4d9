"""nn.TransformerEncoder gives zeros for padded steps in the user's own inference, so the export must too."""

import pytest
import torch

from helpers import X, export, load, save_weights, write_spec

INPUTS = {"x": X, "mask": {"dtype": "bool", "shape": ["batch", "seq"], "mask": "padding"}}


@pytest.mark.parametrize("keys", [{}, {"format": "onnx", "dims": {"seq": {"max": 16}}}], ids=["torchscript", "onnx"])
def test_the_export_gives_the_answers_of_pytorchs_defaults(tmp_path, keys):
    entry = export(write_spec(tmp_path, "StockEncoder", {"m": {"inputs": INPUTS} | keys}))
    assert torch.backends.mha.get_fastpath_enabled()
    module, x = save_weights(tmp_path, "StockEncoder"), torch.randn(2, 6, 8)
    on_the_right = torch.arange(6) >= torch.tensor([[3], [5]])
    for mask in (on_the_right, on_the_right.flip(1)):
        with torch.no_grad():
            torch.testing.assert_close(load(entry)(x, mask)[0], module(x, mask), atol=1e-4, rtol=0)
