"""What `image` refuses before it needs an engine. tests/containers has the rest."""

import pytest

import triton_builder
from triton_builder import CheckError, InputError, MachineError
from triton_builder.serving.repository.manifest_file import read_manifest


@pytest.fixture(autouse=True)
def _no_engine(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")


def test_files_that_differ_from_the_manifest(repository):
    (repository / "m/config.pbtxt").write_text("")
    with pytest.raises(CheckError, match=r"changed or missing.*config.pbtxt"):
        triton_builder.image(repository, "models:1")


def test_a_plan_that_fell_back_to_the_cpu_needs_that_target_to_be_asked_for(spec, repository, monkeypatch):
    monkeypatch.setattr("triton_builder.system.hardware.find_gpu", lambda: None)
    triton_builder.build(spec, ["models.m.format=tensorrt"], target="auto", server="none")
    with pytest.raises(InputError, match="no GPU was found when it was built"):
        triton_builder.image(repository, "models:1")
    with pytest.raises(MachineError, match="no container engine answers"):
        triton_builder.image(repository, "models:1", target="cpu")
    triton_builder.build(spec, ["models.m.format=tensorrt"], target="cpu", server="none")
    assert not read_manifest(repository / "m").fell_back


@pytest.mark.parametrize(
    ("tag", "options", "complaint"),
    [
        ("Models", {}, "not a name"),
        ("models:1\nRUN evil", {}, "not a name"),
        ("models@sha256:" + "0" * 64, {}, "not a name"),
        ("models", {"target": "gpu"}, "was built for the cpu"),
    ],
)
def test_bad_arguments(repository, tag, options, complaint):
    with pytest.raises(InputError, match=complaint):
        triton_builder.image(repository, tag, **options)


def test_without_an_engine_docker_is_an_error_and_auto_is_embedded(repository):
    with pytest.raises(MachineError, match=r"no container engine answers at unix://.*absent.sock"):
        triton_builder.validate(repository, server="docker")
    assert triton_builder.validate(repository).models[0].served.server == "embedded"
