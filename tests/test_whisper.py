"""The default job, on the real weights."""

import json
import subprocess
import sys

import huggingface_hub
import pytest

import triton_builder
from helpers import ROOT, statuses, write_spec

pytestmark = pytest.mark.slow

SENTENCE = "Good morning. How are you today?"
MODELS = ["whisper_encoder", "whisper_decoder", "whisper_encoder_fp16"]


def build(repository):
    return triton_builder.build(ROOT / "builder.yaml", repository=repository, target="cpu", server="embedded")


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return build(tmp_path_factory.mktemp("whisper") / "repository")


def test_three_models_are_validated_and_a_second_build_has_nothing_to_do(report):
    assert {model.name: model.level for model in report.models} == dict.fromkeys(MODELS, "served")
    assert [len(model.notes) for model in report.models] == [0, 0, 2]
    assert any(note.startswith("fp16 rounding takes") for note in report.models[2].notes)
    assert statuses(build(report.repository)) == dict.fromkeys(MODELS, "unchanged")


def test_the_hub_revision_is_recorded(report):
    (weights,) = json.loads((report.repository / "whisper_encoder/manifest.json").read_text())["weights"]
    assert (
        weights["huggingface"] == f"hf://openai/whisper-tiny@{weights['hub']['openai/whisper-tiny']}/model.safetensors"
    )


def test_the_hub_revision_that_a_factory_reads_is_watched(tmp_path, cache):
    spec = write_spec(tmp_path)
    with (tmp_path / "model.py").open("a") as code:
        code.write(
            "import huggingface_hub; open(huggingface_hub.hf_hub_download('openai/whisper-tiny', 'config.json'))"
        )
    triton_builder.build(spec, server="none")
    facts = [json.loads(path.read_text()) for path in cache.glob("models/*/*/facts.json")]
    commit = huggingface_hub.model_info("openai/whisper-tiny").sha
    assert commit in [seen.get("hub:models/openai/whisper-tiny@main") for seen in facts]


def test_speech_comes_back_as_its_words(report, tmp_path):
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "150", "-w", tmp_path / "speech.wav", SENTENCE], check=True)
    client = [sys.executable, ROOT / "examples/whisper/transcribe.py", tmp_path / "speech.wav"]
    with triton_builder.serve(report.repository, server="embedded") as server:
        for encoder in ("whisper_encoder", "whisper_encoder_fp16"):
            heard = subprocess.check_output([*client, "--url", server.grpc_url, "--encoder", encoder], text=True)
            assert heard.strip() == SENTENCE
