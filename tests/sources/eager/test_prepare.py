import pytest
import torch

from helpers import export, load, save_weights, write_spec
from triton_builder import CheckError, InputError

HOOKS = """
import torch


def rewritten(module):
    module.forward = lambda x: 2 * torch.sigmoid(2 * module.fc(x)) - 1


def compiled(module):
    module.fc = torch.jit.script(module.fc)


def zeroed(module):
    module.fc.bias.zero_()
    return module


def wrong_when_long(module):
    module.forward = lambda x: module.fc(x).tanh() * (torch.arange(x.shape[1]) < 40)[:, None]


def patched(module):
    type(module).forward = lambda self, x: self.fc(x).relu()


def careless(module):
    return "done"
"""


def prepared(folder, hook, **keys):
    spec = write_spec(folder, models={"m": {"prepare": f"hooks.py:{hook}"} | keys})
    (folder / "hooks.py").write_text(HOOKS)
    return export(spec)


def test_what_is_exported_is_the_prepared_module(tmp_path):
    entry, x = prepared(tmp_path, "rewritten"), torch.randn(2, 6, 8)
    assert "sigmoid" in str(torch.jit.load(entry.folder / "artifact/model.pt").inlined_graph)
    assert torch.allclose(load(entry)(x)[0], save_weights(tmp_path, "Plain")(x), atol=1e-6)


def test_a_module_with_a_compiled_part_goes_to_onnx_by_tracing(tmp_path):
    assert prepared(tmp_path, "compiled", format="onnx").record.route == "trace"


@pytest.mark.parametrize(
    ("hook", "kind", "said"),
    [
        ("zeroed", CheckError, "changes the module's answers"),
        ("wrong_when_long", CheckError, "smallest failing size: 42"),
        ("patched", CheckError, "changes the module's answers"),
        ("careless", InputError, "returned a str"),
    ],
)
def test_the_untouched_module_has_the_last_word(tmp_path, hook, kind, said):
    with pytest.raises(kind, match=said):
        prepared(tmp_path, hook)
