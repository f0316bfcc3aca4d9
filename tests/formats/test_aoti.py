"""AOTInductor, on the real compiler and the real server. Compiling takes half a minute, so one package serves all."""

import json
import platform
import re
import shutil
import zipfile

import pytest
import torch

import triton_builder
from helpers import CODEC_MODELS, ROW, ask, config_of, levels, save_weights, statuses, write_spec
from triton_builder import CheckError, InputError, MachineError
from triton_builder.core.gpu import Gpu
from triton_builder.core.runtime import Runtime
from triton_builder.formats import find_conflicts, load_project
from triton_builder.formats.aoti.export import compile_package, load_package
from triton_builder.serving.backends import aoti as backend
from triton_builder.serving.backends.base import Refusal
from triton_builder.serving.repository.manifest_file import read_manifest

MODEL = {
    "format": "aoti",
    "inputs": {"ids": {"dtype": "int64", "shape": ["batch", "seq"], "range": [0, 49]}, "gain": ROW},
    "outputs": ["logits", "best"],
    "dims": {"seq": {"max": 4096}},
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    spec = write_spec(tmp_path_factory.mktemp("aoti"), "Scorer", {"m": MODEL})
    return spec, triton_builder.build(spec, server="embedded")


@pytest.fixture
def spec(built, tmp_path):
    return shutil.copytree(built[0].parent, tmp_path / "project") / "builder.yaml"


def test_the_back_end_gets_its_names_and_clients_keep_theirs(built):
    (model,), repository = built[1].models, built[1].repository
    assert (model.name, model.level, model.served.largest_merged_batch > 1) == ("m", "served", True)
    assert "it needs torch" in model.details[0]
    inner, front = config_of(repository / "m.aoti"), config_of(repository / "m")
    assert (inner.backend, inner.platform, inner.instance_group[0].kind) == ("pytorch", "torch_aoti", 2)
    assert [tensor.name for tensor in (*inner.input, *inner.output)] == [
        "INPUT__0",
        "INPUT__1",
        "OUTPUT__0",
        "OUTPUT__1",
    ]
    assert [tensor.name for tensor in (*front.input, *front.output)] == ["ids", "gain", "logits", "best"]
    assert built[1].notes == ["A Triton that you start yourself needs AOTI_RUNTIME_CHECK_INPUTS=1."]


def test_the_package_is_not_tuned_to_the_processor_that_built_it(built):
    with zipfile.ZipFile(built[1].repository / "m.aoti/1/model.pt2") as package:  # its sources record the commands
        sources = b"".join(package.read(name) for name in package.namelist() if name.endswith(".cpp"))
    baseline = {"x86_64": b"x86-64-v3", "aarch64": b"armv8-a"}[platform.machine()]
    assert set(re.findall(rb"-march=(\S+)", sources)) == {baseline}


def test_a_bad_request_fails_alone(built, tmp_path):
    ids, gain = torch.randint(50, [3, 6]), torch.rand(3)
    with triton_builder.serve(built[1].repository, server="embedded") as server:
        for bad, said in (
            (torch.full([4, 4096], 99), "'ids' gives an index"),
            (torch.zeros(1, 5000).long(), "size of 'seq'"),
        ):
            with pytest.raises(CheckError, match=said):
                ask(server, "m", "best", ids=bad, gain=torch.ones(len(bad), 1))
        (best,) = ask(server, "m", "best", ids=ids, gain=gain[:, None])
    torch.testing.assert_close(best[:, 0], save_weights(tmp_path, "Scorer")(ids, gain)[1].detach())


def test_the_other_commands_see_one_model(spec, repository, tmp_path):
    assert statuses(triton_builder.build(spec, server="embedded")) == {"m": "unchanged"}
    (result,) = triton_builder.bench(
        repository, concurrency=[4], window=0.1, max_seconds=0.5, server="embedded"
    ).results
    assert (result.model, result.wrong, bool(result.server.batch_sizes)) == ("m", 0, True)
    assert statuses(triton_builder.deploy(repository, tmp_path / "served")) == {"m.aoti": "added", "m": "added"}


def test_a_lost_part_is_put_back_and_an_unused_one_is_removed(spec, repository):
    (repository / "m.aoti/1/model.pt2").unlink()
    assert statuses(triton_builder.build(spec, server="none")) == {"m": "cached"}
    assert (repository / "m.aoti/1/model.pt2").exists()
    report = triton_builder.build(spec, ["models.m.format=torchscript", "models.m.dims.seq.max=8"], server="none")
    assert ([path.name for path in repository.iterdir()], report.notes) == (["m"], [])


def test_releases_before_batching_and_before_the_platform(spec):
    (model,) = triton_builder.build(spec, ["triton='26.05'"], server="none").models
    assert (model.status, model.max_batch_size) == ("cached", 0)
    assert "Batching is off: Triton batches aoti packages from 26.07 on." in model.notes
    with pytest.raises(InputError, match=r"Triton 26\.02 cannot load aoti packages"):
        load_project(spec, ["triton='26.02'"])
    with pytest.raises(InputError, match="built for the cpu cannot run on a gpu"):
        triton_builder.build(spec, ["models.m.instances.kind=gpu"], server="none")


def test_it_is_tied_to_its_torch_and_its_gpu(repository):
    manifest = read_manifest(repository / "m").model_copy(update={"gpu": Gpu(name="L4", compute_capability="8.9")})
    server = Runtime("the server", torch="9.9", gpus=[Gpu(name="H100", compute_capability="9.0")])
    assert [conflict.certain for conflict in find_conflicts(manifest, server)] == [False, True]


@pytest.mark.parametrize(
    ("inputs", "said"),
    [(["ids", "gain"], "no input 'ids'"), (["INPUT__0"], "expects 1 inputs"), (["ARGS[1]", "INPUT__0"], None)],
)
def test_the_embedded_back_end_binds_as_the_native_one(repository, inputs, said):
    def load():
        tensors = [{"name": name, "data_type": "TYPE_FP32"} for name in (*inputs, "RESULT[1]")]
        config = json.dumps({"input": tensors[:-1], "output": tensors[-1:], "max_batch_size": 0})
        model = backend.TritonPythonModel()
        model.initialize({"model_config": config, "model_repository": str(repository / "m.aoti"), "model_version": "1"})
        return model

    if said:
        with pytest.raises(Refusal, match=said):
            load()
    else:
        feed = {"INPUT__0": torch.zeros(3, 4).long().numpy(), "ARGS[1]": torch.zeros(3).numpy()}
        assert load().run(feed)["RESULT[1]"].tolist() == [0, 0, 0]


def test_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "absent-compiler")
    with pytest.raises(MachineError, match=r"needs a C\+\+20 compiler"):
        triton_builder.build(write_spec(tmp_path, models={"m": {"format": "aoti"}}), server="none")


@pytest.mark.slow
def test_as_steps_of_an_ensemble_and_as_a_candidate_of_tune(tmp_path):
    models = {name: model | {"format": "aoti"} for name, model in CODEC_MODELS.items()}
    spec = write_spec(tmp_path, "Codec", models, ensembles={"both": ["encoder", "decoder"]})
    assert levels(triton_builder.build(spec, server="embedded")) == dict.fromkeys([*models, "both"], "served")
    options = {"formats": ["aoti"], "precisions": ["fp32"], "concurrency": 1, "window": 0.05, "server": "embedded"}
    (tuned,) = triton_builder.tune(spec, ["models.encoder.format=onnx"], models=["encoder"], **options).models
    assert tuned.candidates[tuned.winner].settings == {"format": "aoti"}


@pytest.mark.slow
def test_a_branch_on_a_size_is_refused(tmp_path):
    with pytest.raises(CheckError, match="seq"):
        triton_builder.build(write_spec(tmp_path, "LongBranch", {"m": {"format": "aoti"}}), server="none")


@pytest.mark.slow
def test_a_convolution_takes_every_batch_whichever_kernel_pytorch_picks(tmp_path):
    dims = {"batch": {"min": 1, "opt": 4, "max": 32}, "seq": {"min": 4, "opt": 16, "max": 4096, "step": 2}}
    spec = write_spec(tmp_path, "Codec", {"m": CODEC_MODELS["encoder"] | {"format": "aoti"}}, dims=dims)
    (model,) = triton_builder.build(spec, server="none").models
    assert (model.level, model.max_batch_size) == ("checked", 32)


class Rounding(torch.nn.Module):
    def forward(self, a, b):
        floors = [a // b, a // 0.1, 1.0 // b, a.div(b, rounding_mode="floor"), a.clone().floor_divide_(b)]
        remainders = [a % b, a % 0.1, 3e9 % b, a.clone().remainder_(b)]
        by_a_size = [a // a.shape[0], a % a.shape[0]]
        ends = [(0.25, 4), (-2.7, 2**25 + 1), (b[0], 4), (0, a.shape[0] - 1)]
        points = [torch.linspace(start, end, 11, dtype=torch.long) for start, end in ends]
        inductors_own = [a.div(b, rounding_mode="trunc"), a.long() // -3, a.long() % -3, torch.linspace(0, 2, 5)]
        return *floors, 1 / (a // b), *remainders, *by_a_size, *points, *inductors_own


@pytest.mark.slow
def test_division_and_linspace_round_as_in_pytorch(tmp_path):
    dividends = torch.cat([torch.tensor([1.0, -1.0, 0.5, 0.0, -7.0, 2e4, -3e6]), torch.linspace(4.2e5, 8.3e5, 99)])
    divisors = torch.tensor([0.1, -0.1, 0.0, 3.0, -7.0, 6.2831853])
    a, b = (column.contiguous() for column in torch.cartesian_prod(dividends, divisors).T)
    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(Rounding(), (torch.ones(20), torch.ones(20)), dynamic_shapes=(rows, rows))
    compile_package(program, tmp_path / "model.pt2")
    package = load_package(tmp_path / "model.pt2")
    want = list(Rounding()(a, b))
    torch.testing.assert_close(package.run([a, b]), want, rtol=0, atol=0, equal_nan=True)


def test_lint_finds_nothing(built):
    assert triton_builder.lint(built[1].repository).findings == []
