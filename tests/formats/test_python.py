"""A user's own Python models, written as Triton's documentation has them, on the real server."""

import json
import shutil

import numpy as np
import pytest
import torch
import yaml

import triton_builder
from helpers import ROW, X, ask, config_of, export, levels, run, save_weights, statuses, write_spec
from triton_builder import CheckError, InputError, MachineError
from triton_builder.formats import load_project
from triton_builder.system.case_files import read_cases

TOKENIZER = """
import json
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils
from letters import numbered


class TritonPythonModel:
    def initialize(self, args):
        output = pb_utils.get_output_config_by_name(json.loads(args["model_config"]), "ids")
        self.dtype = pb_utils.triton_string_to_numpy(output["data_type"])
        self.offset = int(Path(pb_utils.get_model_dir(), "offset.txt").read_text())

    def execute(self, requests):
        responses = []
        for request in requests:
            texts = [text.decode() for text in pb_utils.get_input_tensor_by_name(request, "text").as_numpy()]
            ids = np.array([numbered(text, self.offset) for text in texts], self.dtype)
            loud = np.array([text.upper().encode() for text in texts], object)
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor("ids", ids), pb_utils.Tensor("loud", loud)]))
        return responses
"""
LETTERS = "def numbered(text, offset): return [(ord(letter) + offset) % 50 for letter in text.ljust(6)[:6]]"
TWICE = """
import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request.inputs()[0].as_numpy()) for request in requests]

    def answer(self, x):
        for _ in range(2):
            inputs = [pb_utils.Tensor("x", x)]
            call = pb_utils.InferenceRequest(model_name="m", requested_output_names=["output"], inputs=inputs)
            x = call.exec().output_tensors()[0].as_numpy()
        return pb_utils.InferenceResponse([pb_utils.Tensor("y", x)])
"""
MODELS = {
    "tokenizer": {
        "format": "python",
        "code": "tokenizer",
        "files": ["offset.txt"],
        "inputs": {"text": {"dtype": "string", "shape": ["batch"], "values": ["héllo", "", "a longer\0one"]}},
        "outputs": {"ids": {"dtype": "int64"}, "loud": {"dtype": "string"}},
    },
    "twice": {
        "format": "python",
        "code": "twice.py",
        "calls": ["m"],
        "source": "Plain",
        "method": "twice",
        "inputs": {"x": X},
        "outputs": {"y": {"dtype": "float32"}},
    },
}


def write_project(folder, **changes):
    tagger = {"source": "Tied", "format": "onnx", "inputs": {"ids": {"from": "tokenizer.ids"}}}
    spec = write_spec(folder, models={"m": {}, "tagger": tagger}, ensembles={"pipeline": ["tokenizer", "tagger"]})
    document = yaml.safe_load(spec.read_text())
    document["models"] = {name: model | changes.get(name, {}) for name, model in MODELS.items()} | document["models"]
    spec.write_text(yaml.safe_dump(document, sort_keys=False))
    (folder / "tokenizer").mkdir()
    files = {"tokenizer/model.py": TOKENIZER, "tokenizer/letters.py": LETTERS, "tokenizer/.env": "SECRET=1"}
    for name, text in (files | {"twice.py": TWICE, "offset.txt": "3"}).items():
        (folder / name).write_text(text)
    with (folder / "model.py").open("a") as code:
        code.write("\nPlain.twice = lambda self, x: self(self(x))\n")
    return spec


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    spec = write_project(tmp_path_factory.mktemp("pipelines"))
    return spec, triton_builder.build(spec, server="embedded")


def test_as_an_ensembles_step_and_as_a_caller(built, tmp_path):
    report, x = built[1], torch.randn(3, 6, 8)
    assert levels(report) == dict.fromkeys(["tokenizer", "m", "twice", "tagger", "pipeline"], "served")
    assert config_of(report.repository / "tokenizer").backend == "python"
    with triton_builder.serve(report.repository, server="embedded") as server:
        logits, loud = ask(server, "pipeline", "output", "loud", text=np.array([["añb".encode()]], object))
        (y,) = ask(server, "twice", "y", x=x)
    assert loud.tolist() == [["AÑB".encode()]]
    assert torch.allclose(logits, save_weights(tmp_path, "Tied")(torch.tensor([[0, 44, 1, 35, 35, 35]])), atol=1e-5)
    plain = save_weights(tmp_path, "Plain")
    assert torch.allclose(y, plain(plain(x)), atol=1e-5)
    assert sorted(path.name for path in report.repository.glob("tokenizer/1/*")) == [
        "letters.py",
        "model.py",
        "offset.txt",
    ]


def test_a_change_to_a_data_file_reaches_all_that_follow_from_it(built, tmp_path):
    spec = shutil.copytree(built[0].parent, tmp_path / "copy") / "builder.yaml"
    (spec.parent / "offset.txt").write_text("4")
    rebuilt = [
        name for name, status in statuses(triton_builder.build(spec, server="none")).items() if status == "built"
    ]
    assert rebuilt == ["tokenizer", "tagger", "pipeline"]


def test_a_caller_is_built_with_what_it_calls_and_guards_its_signature(built, tmp_path):
    spec = shutil.copytree(built[0].parent, tmp_path / "copy") / "builder.yaml"
    assert statuses(triton_builder.build(spec, only="twice", server="none")) == {"m": "unchanged", "twice": "unchanged"}
    with pytest.raises(InputError, match="the published twice relies on the old one"):
        triton_builder.build(spec, "models.m.batching=false", only="m", server="none")


@pytest.mark.parametrize(
    ("old", "new", "kind", "said"),
    [
        ("range(2)", "range(3)", CheckError, "differs from its source in PyTorch"),
        ('name="m"', 'name="tagger"', InputError, "'calls' does not list"),
        ('"x", x)', '"x", np.concatenate([x] * 5))', InputError, r"is float32 \[5, 4, 8\], not .* batch 1 to 4"),
        ('"y", x)', '"y", x.astype(float))', InputError, "as float64, and 'outputs' declares float32"),
        ('"y", x)', '"z", x)', InputError, "returns no 'y'"),
        ('"y", x)', '"y", np.array(["é"]))', InputError, "pass dtype=object"),
        ("range(2)", "range(2 // 0)", InputError, r"ZeroDivisionError.*\(twice.py:11\)"),
    ],
)
def test_what_is_wrong_with_its_code_is_named(tmp_path, old, new, kind, said):
    spec = write_project(tmp_path)
    (tmp_path / "twice.py").write_text(TWICE.replace(old, new))
    with pytest.raises(kind, match=said):
        export(spec, "twice")


def padding_project(folder, ids):
    """Its tokenizer pads to the longest text."""
    values = ["a" * length for length in range(1, 11)]
    inputs = {"text": {"dtype": "string", "shape": ["batch"], "values": values}}
    spec = write_project(folder, tokenizer={"inputs": inputs})
    (folder / "tokenizer/model.py").write_text(
        TOKENIZER.replace("numbered(text, self.offset)", "[len(text)] * max(map(len, texts))")
    )
    document = yaml.safe_load(spec.read_text())
    document["models"]["tagger"] |= {"format": "tensorrt", "inputs": {"ids": {"from": "tokenizer.ids"} | ids}}
    spec.write_text(yaml.safe_dump(document, sort_keys=False))
    return spec


def test_a_folder_that_it_adds_to_the_import_path_serves_later_imports(tmp_path):
    spec = write_project(tmp_path)
    (tmp_path / "tokenizer/lib").mkdir()
    (tmp_path / "tokenizer/letters.py").rename(tmp_path / "tokenizer/lib/later.py")
    adding = "import sys\nsys.path.append(str(Path(__file__).with_name('lib')))"
    code = TOKENIZER.replace("from letters import numbered", adding)
    (tmp_path / "tokenizer/model.py").write_text(
        code.replace("responses = []", "from later import numbered; responses = []")
    )
    assert export(spec, "tokenizer").record.contract.outputs[0].shape == ("batch", 6)


def test_a_profile_spans_every_one_of_the_values_and_says_so(tmp_path):
    record = export(padding_project(tmp_path, {}), "tagger").record
    assert record.plans[0].profiles[0]["ids"][::2] == [[1, 1], [4, 10]]
    assert "[1, 1] to [4, 10]" in record.notes[0]


def test_a_shape_beside_from_sets_the_profile_and_keeps_the_wiring(tmp_path):
    spec = padding_project(tmp_path, {"dtype": "int64", "shape": ["batch", "seq"], "range": [0, 49]})
    assert export(spec, "tagger").record.plans[0].profiles[0]["ids"][::2] == [[1, 4], [4, 64]]
    ensemble = export(spec, "pipeline")
    assert [tensor.name for tensor in ensemble.record.contract.inputs] == ["text"]
    for case in read_cases(ensemble.folder / "cases.safetensors"):
        assert case.outputs["output"].shape[1] == max(map(len, case.inputs["text"]))


def test_a_declared_shape_keeps_an_axis_open(tmp_path):
    outputs = {"ids": {"dtype": "int64", "shape": ["batch", "tokens"]}}
    entry = export(write_project(tmp_path, tokenizer={"outputs": outputs}), "tokenizer")
    assert (entry.record.level, entry.record.contract.outputs[0].shape) == ("compiled", ("batch", "tokens"))


@pytest.mark.parametrize(
    ("key", "value", "said"),
    [
        ("twice.calls", ["twice"], "form a circle"),
        ("twice.calls", ["n"], "no model 'n'"),
        ("twice.outputs", ["y"], "declares each output's dtype"),
        ("twice.precision", "fp16", "is not exported"),
        ("twice.code", None, "needs its file or folder"),
        ("twice.requirements", ["--index-url=x"], "an option of pip"),
        ("tokenizer.inputs.text.values", [], "needs 'values'"),
        ("m.code", "twice.py", "goes with format: python"),
        ("m.source", None, "source: this is required"),
        ("m.inputs.x", ROW | {"dtype": "string"}, "only format: python takes"),
    ],
)
def test_wrong_specs(tmp_path, key, value, said):
    with pytest.raises(InputError, match=said):
        load_project(write_project(tmp_path), [f"models.{key}={json.dumps(value)}"])


def test_a_package_on_pythonpath_reaches_the_server_and_is_pointed_out(tmp_path):
    spec = write_project(tmp_path / "project")
    (spec.parent / "tokenizer/letters.py").rename(tmp_path / "letters.py")
    done = run("build", spec, "--only=tokenizer", "--server=embedded", "--json", PYTHONPATH=str(tmp_path))
    (model,) = json.loads(done.stdout)["models"]
    assert model["level"] == "served"
    assert "It imports letters from PYTHONPATH" in model["notes"][1]


def test_a_module_of_the_project_is_refused_even_if_a_factory_has_imported_it(tmp_path):
    spec = write_project(tmp_path)
    (tmp_path / "nearby.py").touch()
    for file in ("model.py", "twice.py"):
        (tmp_path / file).write_text((tmp_path / file).read_text() + "\nimport nearby\n")
    with pytest.raises(InputError, match="it imports nearby, which Triton would not find"):
        export(spec, "twice")


@pytest.mark.parametrize(("line", "said"), [("absent-package", "which is not installed"), ("pyyaml<1", "is installed")])
def test_requirements_are_checked_before_anything_is_exported(tmp_path, caplog, line, said):
    caplog.set_level("INFO")
    with pytest.raises(MachineError, match=f"twice requires {line}, .*{said}\npip install '?{line}"):
        triton_builder.build(write_project(tmp_path, twice={"requirements": [line]}), server="none", cache=False)
    assert "exporting" not in caplog.text


def test_a_change_to_its_code_exports_nothing_that_has_shapes_of_its_own(tmp_path):
    spec = padding_project(tmp_path, {"dtype": "int64", "shape": ["batch", "seq"], "range": [0, 49]})
    triton_builder.build(spec, server="none")
    for file in ("tokenizer/model.py", "twice.py"):
        (tmp_path / file).write_text((tmp_path / file).read_text() + "# one word\n")
    report = triton_builder.build(spec, server="none")
    assert {name for name, status in statuses(report).items() if status == "unchanged"} == {"m", "tagger"}


def test_lint_finds_nothing(built):
    assert triton_builder.lint(built[1].repository).findings == []
