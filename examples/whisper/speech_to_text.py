"""A Triton Python model: samples in, text out. It needs only NumPy, which NVIDIA's image has."""

from __future__ import annotations  # Triton adds its classes to pb_utils only after this import

import json
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils


def read(name: str) -> dict:
    return json.loads(Path(__file__).with_name(name).read_bytes())


def spellings(vocabulary: dict[str, int]) -> dict[int, bytes]:
    """The vocabulary writes each byte as a letter: itself if it is visible, else the next one from U+0100 on."""
    hidden = [byte for byte in range(256) if chr(byte) == " " or not chr(byte).isprintable()]
    letters = {0x100 + index: byte for index, byte in enumerate(hidden)}
    return {token: text.translate(letters).encode("latin1") for text, token in vocabulary.items()}


def call(model: str, output: str, **inputs: np.ndarray) -> np.ndarray:
    response = pb_utils.InferenceRequest(
        model_name=model,
        inputs=[pb_utils.Tensor(name, array) for name, array in inputs.items()],
        requested_output_names=[output],
        preferred_memory=pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU),  # or it may answer on the GPU
    ).exec()
    if response.has_error():
        raise pb_utils.TritonModelException(response.error().message())
    return response.output_tensors()[0].as_numpy()


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        self.frontend, self.generation = read("preprocessor_config.json"), read("generation_config.json")
        self.filters, self.spellings = np.array(self.frontend["mel_filters"]), spellings(read("vocab.json"))

    def execute(self, requests: list) -> list:
        return [self.answer(request) for request in requests]

    def answer(self, request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse:
        audio, language = (
            pb_utils.get_input_tensor_by_name(request, name).as_numpy() for name in ("audio", "language")
        )
        try:
            text = self.transcribe(audio, language[0].decode(errors="replace"))
        except pb_utils.TritonModelException as error:
            return pb_utils.InferenceResponse(error=pb_utils.TritonError(str(error)))
        return pb_utils.InferenceResponse([pb_utils.Tensor("text", np.array([text], object))])

    def log_mel(self, audio: np.ndarray) -> np.ndarray:
        size, hop, length = (self.frontend[key] for key in ("n_fft", "hop_length", "n_samples"))
        if len(audio) > length:
            raise pb_utils.TritonModelException(f"expected at most {length} samples, got {len(audio)}")
        padded = np.pad(np.pad(audio, (0, length - len(audio))), size // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, size)[:length:hop] * np.hanning(size + 1)[:-1]
        levels = np.log10(np.maximum(self.filters @ np.abs(np.fft.rfft(frames)).T ** 2, 1e-10))
        return (np.maximum(levels, levels.max() - 8) / 4 + 1).astype(np.float32)

    def transcribe(self, audio: np.ndarray, language: str) -> bytes:
        settings, end = self.generation, self.generation["eos_token_id"]
        if (spoken := settings["lang_to_id"].get(f"<|{language}|>")) is None:
            raise pb_utils.TritonModelException(f"there is no language '{language}'")
        task, plain = settings["task_to_id"]["transcribe"], settings["no_timestamps_token_id"]
        tokens = [settings["decoder_start_token_id"], spoken, task, plain]
        states = call("whisper_encoder", "last_hidden_state", input_features=self.log_mel(audio)[None])
        while tokens[-1] != end and len(tokens) < settings["max_length"]:
            so_far = np.array([tokens], np.int64)
            logits = call("whisper_decoder", "logits", decoder_input_ids=so_far, encoder_hidden_states=states)
            tokens.append(int(logits[0, : end + 1].argmax()))  # the ids above `end` are control tokens
        text = b"".join(self.spellings[token] for token in tokens if token < end)
        return text.decode(errors="replace").strip().encode()
