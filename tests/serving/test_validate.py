import shutil
import socket

import pytest

import triton_builder
from triton_builder import CheckError, InputError, MachineError
from triton_builder.serving.repository.manifest_file import read_manifest
from triton_builder.system.case_files import read_cases, write_cases
from triton_builder.system.digests import digest_file


@pytest.fixture(scope="module")
def server(_masked):
    with triton_builder.serve(_masked.parent / "model_repository", server="embedded") as server:
        yield server


def test_it_needs_neither_code_nor_checkpoint(repository, tmp_path):
    alone = shutil.move(repository, tmp_path / "alone")
    shutil.rmtree(repository.parent)
    (model,) = triton_builder.validate(alone, server="embedded").models
    assert (model.status, model.level, model.served.server_version) == ("validated", "served", "2.51.0")
    assert model.served.largest_merged_batch > 1


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_a_running_server_whose_protocol_is_found_out(repository, server, protocol):
    (model,) = triton_builder.validate(repository, url=getattr(server, f"{protocol}_url")).models
    assert (model.served.server, model.served.protocols) == ("remote", [protocol])


def test_other_answers_than_the_recorded_ones(repository, server):
    path, manifest = repository / "m/cases.safetensors", read_manifest(repository / "m")
    cases = read_cases(path)
    cases[2].outputs["y"] *= 1.01
    write_cases(path, cases)
    manifest.model_copy(update={"files": {path.name: digest_file(path)}}).write(path.parent)
    with pytest.raises(CheckError, match=r"m: at batch=4, seq=64: .*output 'y' is off by 0.0099"):
        triton_builder.validate(repository, url=server.grpc_url)


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_a_model_that_the_server_lacks(repository, server, protocol):
    manifest = read_manifest(repository / "m").model_copy(update={"name": "other"})
    manifest.write((repository / "m").rename(repository / "other"))
    with pytest.raises(CheckError, match="unknown model"):
        triton_builder.validate(repository, url=getattr(server, f"{protocol}_url"), protocol=protocol)


def test_a_missing_file(repository):
    (repository / "m/1/model.onnx").unlink()
    with pytest.raises(CheckError, match=r"changed or missing.*1/model.onnx"):
        triton_builder.validate(repository)


def test_a_server_that_never_answers(repository):
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(MachineError, match="no Triton answers"):
        triton_builder.validate(repository, url=f"127.0.0.1:{silent.getsockname()[1]}", timeout=0.2)


@pytest.mark.parametrize(
    ("folder", "options", "complaint"),
    [
        ("absent", {}, "not a folder"),
        ("model_repository/m", {}, "one model, not a repository"),
        (".", {}, "holds no model"),
        ("model_repository", {"url": "no port"}, "HOST:PORT"),
        ("model_repository", {"server": "embeded"}, "did you mean 'embedded'"),
        ("model_repository", {"protocol": "http"}, "--url"),
    ],
)
def test_bad_arguments(spec, folder, options, complaint):
    with pytest.raises(InputError, match=complaint):
        triton_builder.validate(spec.parent / folder, **options)
