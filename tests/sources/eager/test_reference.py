import numpy as np
import pytest
import torch
import yaml

from helpers import CODEC_MODELS, X, export, write_spec
from triton_builder import InputError
from triton_builder.formats import load_project
from triton_builder.sources.eager.call import Call
from triton_builder.sources.reference import Reference
from triton_builder.spec.schema import Model

SIZES = {"batch": 3, "seq": 10}


def reference_of(spec, name="m"):
    project = load_project(spec)
    return Reference(project, project.sources(name), "cpu", spec.parent / "scratch")


class Digits(torch.nn.Module):
    def forward(self, a, b=0, /, c=0, *, d=0):
        return a * 1000 + b * 100 + c * 10 + d


@pytest.mark.parametrize(
    ("inputs", "constants", "expected"),
    [(["p", "q", "r"], {}, 1230), (["c", "d", "p"], {}, 3012), (["p"], {"d": 7}, 1007)],
)
def test_inputs_bind_by_name_else_by_order(inputs, constants, expected):
    model = Model(source="s", format="onnx", inputs=dict.fromkeys(inputs, X), constants=constants)
    tensors = {name: torch.tensor(place) for place, name in enumerate(inputs, 1)}
    assert Call(Digits(), model)(tensors)["output"] == expected


def test_examples_are_seeded_and_keep_to_their_range(tmp_path):
    ids = {"ids": {"dtype": "int64", "shape": ["batch", "seq"], "range": [48, 49]}}
    spec = write_spec(tmp_path, "Tied", {"m": {"inputs": ids}})
    first, again, other = (reference_of(spec).case("m", SIZES, draw).inputs["ids"] for draw in (0, 0, 1))
    assert set(first.flat) == {48, 49}
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_a_decoders_example_is_its_encoders_output(tmp_path):
    reference = reference_of(write_spec(tmp_path, "Codec", CODEC_MODELS), "decoder")
    latent = reference.case("decoder", SIZES).inputs["latent"]
    assert latent.shape == (3, 4, 5)
    assert np.array_equal(latent, reference.case("encoder", SIZES).outputs["latent"])


def test_linked_sources_may_have_modules_of_the_same_names(tmp_path):
    for folder, factor in (("a", 2), ("b", 5)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "factor.py").write_text(f"FACTOR = {factor}")
        (tmp_path / folder / "net.py").write_text(
            "import torch\nfrom factor import FACTOR\n"
            "class Net(torch.nn.Module):\n    def forward(self, x): return x * FACTOR\n"
        )
    spec = {
        "sources": {name: {"factory": f"{name}/net.py:Net"} for name in "ab"},
        "models": {
            "first": {
                "source": "a",
                "format": "onnx",
                "inputs": {"x": {"dtype": "int64", "shape": [1], "range": [1, 1]}},
            },
            "m": {"source": "b", "format": "onnx", "inputs": {"x": {"from": "first.output"}}},
        },
    }
    (tmp_path / "builder.yaml").write_text(yaml.safe_dump(spec))
    assert reference_of(tmp_path / "builder.yaml").case("m", {}).outputs["output"].tolist() == [10]


@pytest.mark.parametrize(
    ("model", "complaint"),
    [
        ({"module": "fcc"}, "did you mean 'fc'"),
        ({"module": "forward"}, "not a torch.nn.Module"),
        ({"method": "forwards"}, "did you mean 'forward'"),
        ({"inputs": {"x": X, "z": X}}, "no parameter left for the input 'z'"),
        ({"inputs": {"x": X | {"shape": ["batch", 9]}}}, r"PyTorch itself fails at batch=1: .*model.py:\d+"),
        ({"outputs": ["x"]}, "both an input and an output"),
        ({"outputs": ["y__1"]}, "for its index"),
    ],
)
def test_a_spec_that_does_not_fit_the_module(tmp_path, model, complaint):
    with pytest.raises(InputError, match=complaint):
        export(write_spec(tmp_path, "Plain", {"m": model}))


def test_a_factory_file_inside_a_package_may_import_relatively(tmp_path):
    spec = write_spec(tmp_path)
    (tmp_path / "src/my_package/nets").mkdir(parents=True)
    (tmp_path / "model.py").rename(tmp_path / "src/my_package/__init__.py")
    (tmp_path / "src/my_package/nets/__init__.py").touch()
    (tmp_path / "src/my_package/nets/small.py").write_text("from .. import Plain")
    spec.write_text(spec.read_text().replace("model.py", "src/my_package/nets/small.py"))
    assert reference_of(spec).case("m", SIZES).outputs["output"].shape == (3, 10, 8)
