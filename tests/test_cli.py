import json
import re
import subprocess

import pytest

from helpers import COMMAND, ROOT, run, write_readme_example, write_spec


def test_json_is_alone_on_stdout_whatever_the_model_prints(spec):
    with (spec.parent / "model.py").open("a") as code:
        code.write("import os\nprint('chatter')\nos.write(1, b'native chatter')\n")
    done = run("build", "--server", "none", "--json", "--verbose", cwd=spec.parent)
    (model,) = json.loads(done.stdout)["models"]
    assert (model["name"], model["status"], model["level"]) == ("m", "built", "checked")
    assert "chatter" in done.stderr


def test_the_summary_and_overrides_without_a_spec_argument(spec):
    done = run("build", "models.m.batching=false", "--server", "none", "--repository", "[out]", cwd=spec.parent)
    assert re.search(r"m +onnx fp32 +off +cached +checked", done.stdout)
    assert "m: Not run on Triton" in done.stdout
    assert f"{spec.parent}/[out] (target cpu)" in done.stdout


def test_a_first_build_counts_its_steps_and_says_that_a_plan_never_ran(tmp_path):
    write_spec(tmp_path, models={"a": {"format": "tensorrt"}, "b": {"precision": "bf16", "keep_fp32": "auto"}})
    done = run("build", "--server", "embedded", cwd=tmp_path)
    assert re.search(r"\[1/3] a: exporting.*\[2/3] b: exporting.*\[3/3] starting Triton", done.stderr, re.DOTALL)
    assert "the cache has no" not in done.stderr
    assert re.search(r"a +tensorrt fp32 +4 +built +served as ONNX; plan not run", done.stdout)
    assert not re.search("^[ab](, b)?: ", done.stdout, re.MULTILINE)
    assert "b: keep_fp32: auto kept" in run("build", "--server", "embedded", "--verbose", cwd=tmp_path).stdout


@pytest.mark.parametrize(
    ("arguments", "status", "complaint"),
    [
        (["absent.yaml"], 2, "absent.yaml: No such file"),
        (["sources.Masked.checkpoint=gone.pt"], 2, "gone.pt does not exist"),
        (["sources.Masked.args.colour=red"], 2, "unexpected keyword argument 'colour'"),
        (["--repository", "model.py"], 2, "is a file"),
        (["--repository", "."], 2, "holds the spec"),
        (["--target", "gpu"], 3, "no NVIDIA GPU"),
        (["models.m.tolerance=1e-12", "models.m.opset=17"], 1, "fix: Raise 'tolerance'"),
    ],
)
def test_a_failure_has_a_status_and_a_message_but_no_traceback(spec, arguments, status, complaint):
    done = run("build", *arguments, "--server", "none", "--json", cwd=spec.parent)
    assert done.returncode == json.loads(done.stdout)["error"]["exit_status"] == status
    assert complaint in done.stderr
    assert "Traceback" not in done.stderr


def test_verbose_shows_the_users_traceback(spec):
    (spec.parent / "model.py").write_text("def deep(): raise KeyError('oops')\ndeep()")
    done = run("build", spec, "--server", "none", "--verbose")
    assert "in deep" in done.stderr
    assert "error: sources.Masked.factory: importing model.py failed: KeyError: 'oops' (model.py:1)" in done.stderr


def test_two_builds_at_once_take_turns(spec):
    command = [*COMMAND, "build", spec, "models.m.version=2", "--server=none", "--json"]
    builds = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    assert {json.loads(build.communicate()[0])["models"][0]["status"] for build in builds} == {"cached", "unchanged"}


def test_doctor():
    done = run("doctor", "--json")
    findings = {finding["name"]: finding for finding in json.loads(done.stdout)["findings"]}
    assert all(
        findings[name]["ok"] for name in ("torchscript", "onnx", "tensorrt on a CPU", "embedded server", "cache")
    )
    assert not findings["gpu"]["ok"]
    assert all(finding["fix"] for finding in findings.values() if not finding["ok"])


def test_the_readmes_example_builds_and_is_served(tmp_path):
    write_readme_example(tmp_path)
    done = run("build", "--server", "embedded", "--target", "cpu", "--json", cwd=tmp_path)
    assert [model["level"] for model in json.loads(done.stdout)["models"]] == ["served"]


def test_the_manual_names_every_key_of_the_spec():
    schema, manual = (
        json.loads(run("schema").stdout),
        "".join(
            (ROOT / "docs" / page).read_text()
            for page in ("spec.md", "sources.md", "pipelines.md", "state.md", "tasks.md", "precision.md")
        ),
    )
    keys = {key for section in (schema, *schema["$defs"].values()) for key in section["properties"]}
    assert {key for key in keys if not re.search(rf"[`.]{key}`", manual)} == set()
