"""What the benchmarks of `generate` and `transcribe` share."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

import triton_builder
from triton_builder.core.cases import as_bytes
from triton_builder.serving.client import GrpcClient, Request
from triton_builder.system.event_loop import wait_for

GPT, WHISPER = "distilbert/distilgpt2", "openai/whisper-tiny"
PROMPT = (
    "The old lighthouse keeper climbed the stairs one last time, and looked out over the harbour where he had been born"
)
SPEECH = Path(triton_builder.__path__[0], "tasks/speech.flac")
TOKENS, CLIENTS, SPEECH_SECONDS = 96, 8, 17


def speech(folder: Path, processor: Any) -> tuple[bytes, Callable[[], Any]]:
    """Returns a WAV file, and a function that reads it into Whisper's features."""
    samples, rate = soundfile.read(SPEECH, dtype="float32")
    soundfile.write(file := folder / "speech.wav", np.resize(samples, SPEECH_SECONDS * rate), rate)

    def features() -> Any:
        samples, _ = soundfile.read(file, dtype="float32")
        return processor(samples, sampling_rate=rate, return_tensors="pt").input_features

    return file.read_bytes(), features


def generate(client: GrpcClient, prompt: str, count: int, *, stream: bool = False) -> list[tuple[float, int]]:
    """Returns each response's time and its number of tokens."""
    numbers = {name: np.int32([[count]]) for name in ("max_tokens", "min_tokens")}
    inputs = {"text_input": as_bytes([[prompt]]), "stream": np.array([[stream]]), **numbers}
    encoded = client.request("generate", 1, inputs | {"return_num_output_tokens": np.array([[True]])}, [], {})

    async def receive() -> list[tuple[float, int]]:
        responses = client.responses(Request(encoded.model, encoded.version, encoded.inputs, [], decoupled=True))
        return [(time.perf_counter(), one.as_numpy("num_output_tokens").item()) async for one in responses]

    return wait_for(receive())
