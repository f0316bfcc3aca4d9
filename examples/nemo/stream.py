"""Streams an audio file through the served `streaming` model, chunk by chunk, and prints the text as it grows."""

import argparse
import itertools
import secrets
from collections.abc import Iterable, Iterator

import numpy as np
import torch
import tritonclient.grpc as triton
from nemo.collections.asr.models import ASRModel
from nemo.collections.asr.parts.utils.streaming_utils import CacheAwareStreamingAudioBuffer
from tritonclient.utils import np_to_triton_dtype

Chunk = tuple[torch.Tensor, torch.Tensor]  # features, and how many of their frames are real


def chunks_of(model: ASRModel, audio_file: str) -> Iterator[Chunk]:
    """NeMo cuts the features into overlapping chunks. The served model takes one size, so the last is padded."""
    buffer = CacheAwareStreamingAudioBuffer(model, pad_and_drop_preencoded=True)
    buffer.append_audio_file(audio_file)
    sizes = buffer.streaming_cfg.chunk_size, buffer.streaming_cfg.pre_encode_cache_size
    frames = sum(np.ravel(size)[-1].item() for size in sizes)  # of a pair, the first is for an unpadded first chunk
    return ((torch.nn.functional.pad(chunk, (0, frames - chunk.shape[-1])), length) for chunk, length in buffer)


def stream(url: str, name: str, chunks: Iterable[Chunk]) -> Iterator[np.ndarray]:
    """Yields each chunk's log-probabilities. The caches stay in the server, under the sequence's id."""
    sequence = secrets.randbits(52) + 1
    with triton.InferenceServerClient(url) as client:
        for step, ((features, length), following) in enumerate(itertools.pairwise([*chunks, None])):
            arrays = {"audio_signal": features.numpy(), "length": length[:, None].numpy()}
            inputs = [
                triton.InferInput(key, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
                for key, array in arrays.items()
            ]
            answer = client.infer(
                name, inputs, sequence_id=sequence, sequence_start=step == 0, sequence_end=not following
            )
            yield answer.as_numpy("logprobs")[0, : answer.as_numpy("encoded_lengths").item()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio")
    parser.add_argument("--nemo", default="models/streaming.nemo", help="for the features and the vocabulary")
    parser.add_argument("--url", default="127.0.0.1:8001", help="Triton's gRPC address")
    options = parser.parse_args()
    source = ASRModel.restore_from(options.nemo).eval()
    letters, tokens = [*source.decoder.vocabulary, ""], []  # the last is CTC's blank
    for logprobs in stream(options.url, "streaming", chunks_of(source, options.audio)):
        tokens += logprobs.argmax(-1).tolist()
        print("".join(letters[token] for token, _ in itertools.groupby(tokens)))
