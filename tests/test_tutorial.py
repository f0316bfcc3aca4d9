"""Follows docs/tutorial.md: its files and its commands, in order."""

import os
import re
import subprocess
import sysconfig

import triton_builder
from helpers import ROOT, write_files_of


def test_the_tutorial_leads_from_a_checkpoint_to_a_right_answer(tmp_path):
    page = (ROOT / "docs/tutorial.md").read_text()
    write_files_of("docs/tutorial.md", tmp_path)
    *before, serve, client = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines()
    env = os.environ | {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])}

    def output_of(command):
        return subprocess.check_output(command, shell=True, cwd=tmp_path, env=env, text=True)

    *_, built, more_instances, other_format = map(output_of, before)
    assert re.search(r"waves +onnx fp32 +16 +built +served", built)
    assert "publish" in more_instances
    assert "export" not in more_instances
    assert "export, check" in other_format

    with triton_builder.serve(tmp_path / serve.split()[-1]) as server:  # on free ports
        answer = output_of(client.replace("127.0.0.1:8001", server.grpc_url))
    assert answer == "['sine', 'square']\n"
    assert f"```\n{answer}```" in page
