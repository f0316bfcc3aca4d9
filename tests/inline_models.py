"""Builds a model whose forward a test gives as a few lines."""

import runpy

import yaml

from helpers import export

IDS = {"ids": {"dtype": "int64", "shape": ["batch", "seq"], "range": [0, 199999]}}
SIGNAL = {"x": {"dtype": "float32", "shape": ["batch", "seq", 4]}}
DIMS = {"batch": {"min": 1, "opt": 2, "max": 4}, "seq": {"min": 4, "opt": 8, "max": 12}}
NET = """import types, torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.fc = torch.nn.Embedding(200000, 4), torch.nn.Linear(4, 4)
        self.register_buffer("stop_words", torch.tensor([70001, 80002]))
        self.fc.settings = types.SimpleNamespace(eos=20102, special={{20103, 20104}}, by_name={{"eos": 20105}})
    def forward(self, {arguments}):
{body}
"""


def write(folder, inputs, *lines, scriptable=True, dims=DIMS, **keys):
    """Returns the spec's path. The first of `lines` is model.py:11."""
    arguments = ", ".join([*inputs, *([] if scriptable else ["**unused"])])
    (folder / "model.py").write_text(NET.format(arguments=arguments, body="\n".join(" " * 8 + line for line in lines)))
    model = {"source": "net", "format": "torchscript", "inputs": inputs} | keys
    spec = {"sources": {"net": {"factory": "model.py:Net"}}, "dims": dims, "models": {"m": model}}
    (folder / "builder.yaml").write_text(yaml.safe_dump(spec, sort_keys=False))
    return folder / "builder.yaml"


def build(folder, *arguments, **keys):
    """Returns the cache entry and the module, of the model that `write` makes."""
    return export(write(folder, *arguments, **keys)), runpy.run_path(str(folder / "model.py"))["Net"]().eval()
