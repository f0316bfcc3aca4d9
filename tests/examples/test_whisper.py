"""Speech to text in one request, on the real weights."""

import subprocess
import sys

import numpy as np
import pytest

import triton_builder
from helpers import ask, levels
from triton_builder import CheckError

pytestmark = pytest.mark.examples


def test_speech_comes_back_as_its_words(example):
    report = triton_builder.build(example / "builder.yaml", target="cpu", server="embedded")
    assert levels(report) == dict.fromkeys(["whisper_encoder", "whisper_decoder", "speech_to_text"], "served")
    with triton_builder.serve(report.repository, server="embedded") as server:
        client = [sys.executable, "transcribe.py", "speech.wav", "--one-request", "--url", server.grpc_url]
        assert subprocess.check_output(client, cwd=example, text=True) == "Good morning. How are you today?\n"
        with pytest.raises(CheckError, match="no language 'xx'"):
            ask(server, "speech_to_text", audio=np.zeros(8000, np.float32), language=np.array([b"xx"], object))
