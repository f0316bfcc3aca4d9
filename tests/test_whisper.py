"""The default job, on the real weights."""

import base64
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import numpy as np
import openai
import pytest
import requests
import soundfile

import triton_builder
from helpers import ROOT, run, statuses, write_spec
from triton_builder import InputError
from triton_builder.system.cache.store import cache_folder

pytestmark = pytest.mark.slow

SENTENCE = "Good morning. How are you today?"
MODELS = ["whisper_encoder", "whisper_decoder", "whisper_encoder_fp16", "whisper_step", "transcribe"]


def build(repository):
    """It uses the user's own cache, so that the minutes of `make build-repo` are not spent again."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_BUILDER_CACHE", str((cache_folder() / "server").readlink().parent))
        return triton_builder.build(ROOT / "builder.yaml", repository=repository, target="cpu", server="embedded")


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """What `make build-repo` has validated is not validated again. If it is out of date, it is built as usual."""
    repository = tmp_path_factory.mktemp("whisper") / "repository"
    if (ROOT / "model_repository/transcribe").exists():
        shutil.copytree(ROOT / "model_repository", repository)
    return build(repository)


def test_its_models_are_validated_and_a_second_build_has_nothing_to_do(report):
    assert {model.name: model.level for model in report.models} == dict.fromkeys(MODELS, "served")
    assert [model.notes for model in report.models] == [[]] * len(MODELS)  # nothing to act on
    assert [model.name for model in report.models if model.has_stand_in] == ["whisper_encoder_fp16"]
    assert 0 < report.models[2].lowering.fp32_share < 0.52  # the convolutions and two of the four layers
    assert statuses(build(report.repository)) == dict.fromkeys(MODELS, "unchanged")


@pytest.fixture(scope="module")
def server(report):
    with triton_builder.serve(report.repository, server="embedded") as running:
        yield running


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    file = tmp_path_factory.mktemp("speech") / "speech.wav"
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "150", "-w", file, SENTENCE], check=True)
    return file


def transcribed(report, server, audio, **more):
    inputs = {"audio": audio, **more}
    return [
        text
        for (text,) in triton_builder.infer(report.repository, "transcribe", inputs, url=server.http_url).outputs[
            "text"
        ]
    ]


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


def test_speech_comes_back_as_its_words(report, server, speech):
    client = [sys.executable, ROOT / "examples/whisper/transcribe.py", speech, "--url", server.grpc_url]
    for encoder in ("whisper_encoder", "whisper_encoder_fp16"):
        assert subprocess.check_output([*client, "--encoder", encoder], text=True).strip() == SENTENCE
    assert (
        run("infer", report.repository, "transcribe", f"audio=@{speech}", "--url", server.grpc_url).stdout
        == f"{SENTENCE}\n"
    )
    body = {"audio": f"data:audio/wav;base64,{base64.b64encode(speech.read_bytes()).decode()}", "language": "English"}
    answer = requests.post(f"http://{server.http_url}/v2/models/transcribe/generate", json=body, timeout=120)
    assert answer.json()["text"] == SENTENCE


def test_openais_client_gets_subtitles(server, speech):
    audio = openai.OpenAI(base_url=f"http://{server.api_url}/v1", api_key="unused", max_retries=0).audio

    def ask(response_format, **more):
        return audio.transcriptions.create(model="transcribe", file=speech, response_format=response_format, **more)

    assert (ask("json").text, ask("text", language="en")) == (SENTENCE, f"{SENTENCE}\n")
    verbose = ask("verbose_json", timestamp_granularities=["segment"])
    assert (verbose.language, verbose.duration) == ("en", pytest.approx(soundfile.info(speech).duration, abs=0.01))
    assert "".join(segment.text for segment in verbose.segments).strip() == verbose.text
    (first, *_), end = verbose.segments, f"00:00:{verbose.segments[0].end:06.3f}"
    assert ask("vtt").startswith(f"WEBVTT\n\n00:00:00.000 --> {end}\n{first.text.strip()}\n\n")
    assert ask("srt").startswith(f"1\n00:00:00,000 --> {end.replace('.', ',')}\n{first.text.strip()}\n\n")
    with pytest.raises(openai.BadRequestError, match="timestamp_granularities"):
        ask("verbose_json", timestamp_granularities=["word"])
    assert (
        huggingface_hub.InferenceClient(f"http://{server.api_url}/models/transcribe")
        .automatic_speech_recognition(speech)
        .text
        == SENTENCE
    )


def test_six_channels_and_speech_after_the_first_window(report, server, speech, tmp_path):
    samples, rate = soundfile.read(speech)
    soundfile.write(tmp_path / "six.flac", np.stack([samples] * 6, 1), rate, subtype="PCM_24")
    soundfile.write(tmp_path / "long.wav", np.concatenate([samples, np.zeros(29 * rate), samples]), rate)
    six, long = transcribed(report, server, [tmp_path / "six.flac", tmp_path / "long.wav"], language="en")
    assert (six, long.count("How are you today")) == (SENTENCE, 2)


@pytest.mark.parametrize(
    ("audio", "language", "said"),
    [
        (b"", "", "not a whole file"),
        (b"RIFF, but no more", "", "not a whole file"),
        (None, "elvish", "not among"),
    ],
)
def test_bad_audio_fails_alone(report, server, speech, audio, language, said):
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(transcribed, report, server, speech)
        with pytest.raises(InputError, match=said):
            transcribed(report, server, speech if audio is None else audio, language=language)
    assert other.result() == [SENTENCE]


def test_bench_measures_every_model(report, server):
    results = triton_builder.bench(report.repository, url=server.grpc_url, window=0.1, max_seconds=0.5).results
    assert {one.model: one.errors + one.wrong for one in results} == dict.fromkeys(MODELS, 0)
