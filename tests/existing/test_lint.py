"""Each fault that makes Triton refuse a model, crash, or answer wrongly without a word."""

import json
import shutil

import onnx
import pytest
import torch

import triton_builder
from hand_written import CPU, Function, add_model, edit, save_encoder, save_onnx, step, tensor, write_repository
from helpers import contents, run

X, Y = tensor("input", "x"), tensor("output", "y")
SCRIPTED = 'platform: "pytorch_libtorch"\nmax_batch_size: 8\n'
PLAN = 'platform: "tensorrt_plan"\n'
AOTI = 'platform: "torch_aoti"\nbackend: "pytorch"\n'
ZEROS = 'initial_state { name: "zeros" data_type: TYPE_FP32 dims: [4] zero_data: true }'


def warmup(entry="data_type: TYPE_FP32 dims: [5, 4] zero_data: true", size=1, name="frames"):
    return f'model_warmup {{ name: "w" batch_size: {size} inputs {{ key: "{name}" value {{ {entry} }} }} }}\n'


def state(dims="4", initial=ZEROS, output="next__1"):
    fields = f'input_name: "state__1" output_name: "{output}" data_type: TYPE_FP32 dims: [{dims}] {initial}'
    return f"sequence_batching {{ oldest {{ max_candidate_sequences: 4 }} state {{ {fields} }} }}\n"


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return write_repository(tmp_path_factory.mktemp("sound"))


@pytest.fixture
def root(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "models")


def problems(root, **options):
    return " | ".join(f"{one.file}: {one.problem}" for one in triton_builder.lint(root, **options).findings)


def test_a_sound_repository_has_no_finding_and_is_left_as_it_was(root):
    before = contents(root)
    report = triton_builder.lint(root)
    assert (report.findings, report.not_examined, contents(root)) == ([], {}, before)


def test_what_a_build_and_a_deployment_write_has_no_finding(codec, tmp_path):
    triton_builder.deploy(codec[1].repository, tmp_path, target="cpu")
    assert (problems(codec[1].repository), problems(tmp_path)) == ("", "")


@pytest.mark.parametrize(
    ("model", "old", "new", "said"),
    [
        ("encoder", 'name: "encoder"', 'name: "other"', "its folder's is 'encoder'"),
        ("encoder", "onnxruntime_onnx", "onnx", "no platform 'onnx'"),
        ("encoder", "", 'backend: "pytorch"', "does not go with"),
        ("encoder", "", 'default_model_name: "a"', "does not parse"),
        ("encoder", "", "version_policy { specific { versions: 2 } }", "version 2"),
        ("encoder", "dims: [4]", "dims: []", "has no dims"),
        ("encoder", "dims: [4]", "dims: [0]", "neither positive"),
        ("encoder", "dims: [4]", "dims: [4] reshape { shape: [3] }", "cannot be reshaped"),
        ("encoder", "dims: [4]", "dims: [-1]", "expects shape"),
        ("encoder", "dims: [-1, 4]", "dims: [-1, -1]", "expects shape"),
        ("encoder", "dims: [-1, 4]", "dims: [-1, -1, 4]", "expects shape"),
        ("encoder", "TYPE_FP32", "TYPE_FP16", "FP16"),
        ("encoder", "TYPE_FP32", "TYPE_BF16", "BF16"),
        ("encoder", '"frames"', '"input"', "unexpected input 'input'"),
        ("encoder", "", tensor("input", "unused"), "expects 2 inputs"),
        ("encoder", "dims: [-1, 4]", "dims: [-1, 4] optional: true", "optional"),
        ("encoder", "dims: [4]", 'dims: [4] label_filename: "labels.txt"', "labels.txt"),
        ("encoder", "max_queue", "preferred_batch_size: 16 max_queue", "preferred batch size is 16"),
        ("classifier", "KIND_CPU", "KIND_CPU gpus: [0]", "lists GPUs"),
        ("encoder", "", warmup(size=9), "crashes Triton"),
        ("encoder", "", warmup(name="other"), "lacks the input 'frames'"),
        ("encoder", "", warmup("data_type: TYPE_FP32 dims: [-1, 4] zero_data: true"), "has the dims"),
        ("encoder", "", warmup("data_type: TYPE_FP32 dims: [1, 5, 4] zero_data: true"), "has the dims"),
        ("encoder", "", warmup('data_type: TYPE_FP32 dims: [5, 4] input_data_file: "a"'), "warmup/a"),
        ("classifier", "TYPE_FP32", "TYPE_BF16", "unsupported datatype"),
        ("classifier", "TYPE_FP32 dims: [3]", "TYPE_FP16 dims: [3]", "comes out as TYPE_FP32"),
        ("classifier", "dims: [3]", "dims: [5]", "the config says [5]"),
        ("classifier", "LOGITS__0", "LOGITS__1", "the model returns 1"),
        ("classifier", "IN__0", "IN__1", "gap"),
        ("classifier", "TYPE_FP32", "TYPE_STRING", "only with one axis"),
        ("classifier", tensor("input", "IN__0"), "", "cannot fill in"),
        ("classifier", "", 'parameters { key: "INFERENCE_MODE" value { string_value: "sure" } }', "not a boolean"),
        ("classifier", "max_batch_size: 8", "max_batch_size: 4", "its step classifier only 4"),
        ("pipeline", "", CPU, "may not have 'instance_group'"),
        ("pipeline", "", "optimization { priority: PRIORITY_MAX }", "may not have 'optimization'"),
        ("pipeline", "", warmup(name="SOUND"), "may not have 'model_warmup'"),
        (
            "pipeline",
            "dims: [-1, 4]",
            "dims: [-1, 4] reshape { shape: [-1, 2, 2] }",
            "is [-1, -1, 2, 2] as the ensemble's input",
        ),
        ("pipeline", "", 'backend: "python"', "may not have 'backend'"),
        ("pipeline", '"encoder"', '"encodr"', "not in the repository"),
        ("pipeline", "model_version: -1", "model_version: 2", "version 2 of encoder"),
        ("pipeline", 'key: "frames"', 'key: "frame"', "'frames' of encoder is not mapped"),
        ("pipeline", 'value: "between"', 'value: "SOUND"', "more than one source"),
        ("pipeline", "", tensor("input", "SPARE"), "nothing uses the tensor 'SPARE'"),
        ("pipeline", "", tensor("output", "SPARE"), "nothing produces the tensor 'SPARE'"),
        ("pipeline", "TYPE_FP32", "TYPE_INT32", "'SOUND' is TYPE_INT32"),
        ("pipeline", "dims: [3]", "dims: [4]", "'CLASSES' is [-1, 4]"),
        ("pipeline", "  step", step("classifier", {"IN__0": "a"}, {"LOGITS__0": "a"}) + "  step", "wait for each"),
    ],
)
def test_a_fault_in_a_config(root, model, old, new, said):
    edit(root, model, old, new)
    assert said in problems(root)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda root: (root / ".git").mkdir(), ".git: it has no config.pbtxt"),
        (lambda root: (root / "gone").symlink_to("nowhere"), "link to nothing"),
        (lambda root: (root / "encoder/2.tmp").mkdir(), "as version 2"),
        (lambda root: (root / "encoder/1").rename(root / "encoder/01"), "no version folder"),
        (lambda root: shutil.rmtree(root / "pipeline/1"), "no version folder"),
        (lambda root: (root / "encoder/1/model.onnx").unlink(), "model.onnx: this file is missing"),
        (lambda root: cut_short(root / "encoder/1/model.onnx"), "model.onnx: "),
        (lambda root: cut_short(root / "classifier/1/model.pt"), "cut short"),
        (lambda root: torch.save({}, root / "classifier/1/model.pt"), "not TorchScript"),
    ],
)
def test_a_fault_in_the_layout(root, change, said):
    change(root)
    assert said in problems(root)


def test_a_warm_up_file_that_holds_less_than_a_row(root):
    (root / "encoder/warmup").mkdir()
    (root / "encoder/warmup/a").write_bytes(bytes(16))
    edit(root, "encoder", "", warmup('data_type: TYPE_FP32 dims: [5, 4] input_data_file: "a"'))
    assert "one row of [5, 4] has 80" in problems(root)


def cut_short(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


class Scripted:
    """Modules whose source TorchScript can read."""

    class Two(torch.nn.Module):
        def forward(self, a, b):
            return a - b, a + b

    class WithInt(torch.nn.Module):
        def forward(self, x, times: int):
            return x * times

    class WithList(torch.nn.Module):
        def forward(self, x: list[torch.Tensor]):
            return x[0]

    class WithOptional(torch.nn.Module):
        def forward(self, x: torch.Tensor | None):
            return torch.ones(1, 4) if x is None else x

    class GivesList(torch.nn.Module):
        def forward(self, x):
            return [x, x]

    class GivesNested(torch.nn.Module):
        def forward(self, x):
            return (x, x), x

    class GivesDict(torch.nn.Module):
        def forward(self, x):
            return {"y": x}

    class GivesNone(torch.nn.Module):
        def forward(self, x):
            return x, None

    class GivesStrings(torch.nn.Module):
        def forward(self, x) -> list[str]:
            return ["a" for _ in range(x.shape[0])]

    class OnGpu(torch.nn.Module):
        def forward(self, x):
            return x.to(torch.device("cuda:0"))


A, B = tensor("input", "a"), tensor("input", "b")
STREAM = tensor("input", "x__0") + tensor("output", "y__0")
STRING = tensor("output", "y", "STRING", "1", "reshape {}")


@pytest.mark.parametrize(
    ("module", "config", "said"),
    [
        (Scripted.Two, B + tensor("input", "c") + Y, "'b' silently becomes the argument 'a'"),
        (Scripted.Two, A + B + Y + tensor("output", "z__0"), "only some outputs"),
        (Scripted.Two, A + Y, "expects 1 inputs"),
        (Scripted.WithInt, X + tensor("input", "times") + Y, "only tensors"),
        (Scripted.WithList, X + Y, "list of tensors"),
        (Scripted.GivesDict, X + Y, "it returns Dict"),
        (Scripted.WithOptional, X + Y, "only tensors"),
        (Scripted.GivesList, X + Y, "it returns List"),
        (Scripted.GivesNested, X + Y, "it returns Tuple"),
        (Scripted.Two, A + tensor("input", "b", more="optional: true") + Y, "needs every input"),
        (Scripted.GivesNone, X + Y, "it returns None"),
        (Scripted.GivesStrings, X + STRING + "dynamic_batching {}", "silently get the first one's"),
        (Scripted.OnGpu, X + Y + CPU, "names the device cuda:0"),
        (torch.nn.Dropout, tensor("input", "input") + Y, "training mode"),
        (Scripted.Two, STREAM + state(initial=""), "uninitialised"),
        (Scripted.Two, STREAM + state(dims="-1"), "grows"),
        (Scripted.Two, STREAM + state(dims="-1", initial=ZEROS.replace("[4]", "[0]")), "starts at length 1"),
        (Scripted.Two, STREAM + state(output="next"), "naming convention"),
        (Scripted.Two, STREAM + state() + tensor("output", "next__1"), "both a state and an output"),
        (Scripted.Two, STREAM + state() + warmup(name="x__0"), "cannot be warmed up"),
    ],
)
def test_a_fault_of_a_scripted_model(tmp_path, module, config, said):
    torch.jit.script(module()).save(add_model(tmp_path, "m", SCRIPTED + config) / "model.pt")
    assert said in problems(tmp_path)


@pytest.mark.parametrize(
    ("function", "more", "said"),
    [
        (lambda x: x - x.mean(0), CPU + "dynamic_batching {}", "other clients' rows"),
        (lambda x: x.T, CPU, "wrong parts"),
        (lambda x: x.sum(), CPU, "has the shape []"),
        (lambda x: x.view(2, 4), CPU, "fails on 1"),
        (lambda x: x + torch.ones(4, device=x.device), "", "frozen the device cpu"),
    ],
)
def test_a_fault_that_only_a_run_shows(tmp_path, function, more, said):
    version = add_model(tmp_path, "m", SCRIPTED + X + Y + more)
    torch.jit.trace(Function(function), torch.ones(2, 4)).save(version / "model.pt")
    assert said in problems(tmp_path)


def test_a_graph_that_takes_one_length_only(root):
    save_encoder(Function(lambda x: x.reshape(x.shape[0], 6, 4).mean(1)), root / "encoder/1/model.onnx")
    assert "only 6 runs" in problems(root)


def test_a_graph_without_a_batch_axis(root):
    save_onnx(torch.nn.Identity(), root / "encoder/1/model.onnx", {"frames": torch.ones(1, 6, 4)}, "embedding", {})
    assert "encoder/config.pbtxt" in problems(root)


def test_a_scalar_in_a_batch(tmp_path):
    config = 'backend: "onnxruntime"\nmax_batch_size: 8\n' + X + tensor("input", "gain", dims="1") + Y
    inputs, axes = {"x": torch.ones(2, 4), "gain": torch.tensor(2.0)}, {"x": {0: "rows"}, "y": {0: "rows"}}
    save_onnx(Function(torch.mul), add_model(tmp_path, "m", config) / "model.onnx", inputs, "y", axes)
    assert "first row's value" in problems(tmp_path)


def test_a_graph_that_is_too_new_for_the_release(root):
    graph = onnx.load(file := root / "encoder/1/model.onnx")
    graph.ir_version = 11
    onnx.save(graph, file)
    assert ("loads up to 10" in problems(root, triton="25.01"), problems(root, triton="25.12")) == (True, "")


def test_an_opset_and_a_dtype_that_the_release_lacks(root):
    graph = onnx.load(file := root / "encoder/1/model.onnx")
    graph.opset_import[0].version = 23
    onnx.save(graph, file)
    edit(root, "encoder", "TYPE_FP32", "TYPE_BF16")
    found = problems(root, triton="25.01")
    assert ("its opset is 23" in found, "needs Triton 26.03" in found) == (True, True)


def test_a_package_on_a_release_without_that_platform(tmp_path):
    (add_model(tmp_path, "m", AOTI + X + Y) / "model.pt2").touch()
    assert "has no platform torch_aoti" in problems(tmp_path, triton="26.02")


def test_weights_behind_a_link_or_missing(root, tmp_path):
    file, weights = root / "encoder/1/model.onnx", root / "encoder/1/weights"
    onnx.save(onnx.load(file), file, save_as_external_data=True, location=weights.name, size_threshold=0)
    assert problems(root) == ""
    moved = weights.rename(tmp_path / "moved")
    assert "weights, which is missing" in problems(root)
    weights.symlink_to(moved)
    assert "symbolic link" in problems(root)


@pytest.mark.parametrize(
    ("config", "said"),
    [
        (PLAN + X + Y + CPU, "only on a GPU"),
        (PLAN + X + Y + 'instance_group { profile: "large" }', "not a number"),
        (PLAN + X + Y + 'cc_model_filenames { key: "sm90" value: "model.plan" }', "never chosen"),
        (PLAN + tensor("input", "x", "FP64") + Y, "a plan cannot have"),
        (PLAN + tensor("input", "x", more="is_shape_tensor: true") + Y, "shape tensor"),
        (PLAN + tensor("input", "x", more="optional: true") + Y, "needs every input"),
        (PLAN + tensor("input", "x", dims="1", more="reshape {}") + Y, "only with batching"),
        (PLAN + X + Y + "optimization { cuda { graphs: true } }", "CUDA graphs"),
        (
            PLAN
            + tensor("input", "ids", "INT32")
            + Y
            + warmup("data_type: TYPE_INT32 dims: 4 random_data: true", name="ids"),
            "random bytes",
        ),
        (AOTI + "max_batch_size: 8\n" + X + Y, "each other's rows"),
        (AOTI + X + Y, "cannot bind the name 'x'"),
        (AOTI + tensor("input", "x", "STRING") + Y, "this back end lacks"),
        (AOTI + tensor("input", "x", "BF16") + Y, "this back end lacks"),
    ],
)
def test_a_fault_of_a_model_that_cannot_be_opened_here(tmp_path, config, said):
    version = add_model(tmp_path, "m", config)
    for name in ("model.plan", "model.pt2"):
        (version / name).write_bytes(bytes(2048))
    report = triton_builder.lint(tmp_path, triton="26.05")
    assert any(said in finding.problem for finding in report.findings)
    assert report.not_examined["m"]


CENTRING = """import pathlib
import triton_python_backend_utils as utils

pathlib.Path({marker!r}).touch()

class TritonPythonModel:
    def execute(self, requests):
        arrays = [utils.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        return [utils.InferenceResponse([utils.Tensor("y", x - x.mean(0))]) for x in arrays]
"""


def test_a_python_models_code_runs_only_on_request(tmp_path):
    marker, root = tmp_path / "ran", tmp_path / "models"
    version = add_model(root, "m", 'backend: "python"\nmax_batch_size: 8\ndynamic_batching {}\n' + X + Y)
    (version / "model.py").write_text(CENTRING.format(marker=str(marker)))
    before = contents(root)
    assert (problems(root), marker.exists()) == ("", False)
    assert ("other clients' rows" in problems(root, run_python=True), contents(root)) == (True, before)


@pytest.mark.parametrize(
    ("code", "more", "said"),
    [
        ("def (", "", "it is not Python"),
        ("class Model: ...", "", "no class TritonPythonModel"),
        (CENTRING.format(marker="unused"), state(), "initial state at every step"),
        (CENTRING.format(marker="unused"), 'batch_input { target_name: "n" source_input: "x" }', "no batch_input"),
    ],
)
def test_a_fault_of_a_python_model(tmp_path, code, more, said):
    (add_model(tmp_path, "m", 'backend: "python"\n' + X + Y + more) / "model.py").write_text(code)
    assert said in problems(tmp_path)


def test_an_unknown_back_end_is_no_fault(tmp_path):
    add_model(tmp_path, "m", 'backend: "fil"\n' + X + Y)
    report = triton_builder.lint(tmp_path)
    assert (report.findings, list(report.not_examined)) == ([], ["m"])


def test_the_command_reports_all_at_once_with_lines(root):
    edit(root, "classifier", "max_batch_size: 8", "max_batch_size 8")
    edit(root, "encoder", "dims: [4]", "dims: [5]")
    done = run("lint", root, "--json")
    places = [(one["file"], one["line"], one["code"]) for one in json.loads(done.stdout)["findings"]]
    assert (done.returncode, places) == (
        1,
        [("classifier/config.pbtxt", 2, "syntax"), ("encoder/config.pbtxt", 5, "graph")],
    )
