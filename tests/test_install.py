"""The package works away from its checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig

import pytest

from helpers import ROOT, write_readme_example

pytestmark = pytest.mark.slow


def call(*command, cwd=None):
    return subprocess.check_output(command, cwd=cwd, text=True)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_builds_and_validates_a_users_spec(tmp_path, origin):
    source, environment, work = tmp_path / "source", tmp_path / "environment", tmp_path / "work"
    shutil.copytree(ROOT / "builder", source / "builder", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    if origin == "wheel":
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        for step in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test"]):
            call("git", *step, cwd=source)
        requirement = f"git+{source.as_uri()}"
    call(sys.executable, "-m", "venv", environment)
    call(environment / "bin/pip", "install", "--no-deps", requirement)
    shutil.rmtree(source)
    # The dependencies are borrowed: torch alone can be gigabytes.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert str(packages) in call(environment / "bin/python", "-c", "import triton_builder; print(triton_builder)")
    work.mkdir()
    write_readme_example(work)
    for arguments in (["build", "--target", "cpu"], ["validate", "model_repository"]):
        report = json.loads(
            call(environment / "bin/triton-builder", *arguments, "--server=embedded", "--json", cwd=work)
        )
        assert [model["level"] for model in report["models"]] == ["served"]
