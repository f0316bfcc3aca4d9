"""Transcribe up to 30 seconds of a WAV file through the served Whisper models."""

import argparse
import wave

import numpy as np
import tritonclient.grpc as triton
from speech import RATE, read_wav
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

MODEL = "openai/whisper-tiny"
MOST_TOKENS = 448


def infer(client: triton.InferenceServerClient, model: str, output: str, **inputs: np.ndarray) -> np.ndarray:
    tensors = [triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)) for name, array in inputs.items()]
    for tensor, array in zip(tensors, inputs.values(), strict=True):
        tensor.set_data_from_numpy(array)
    return client.infer(model, tensors).as_numpy(output)


def transcribe(samples: np.ndarray, url: str, encoder: str, language: str) -> str:
    """The decoding loop runs here, with a request for each token."""
    from transformers import WhisperFeatureExtractor, WhisperTokenizer

    features = WhisperFeatureExtractor.from_pretrained(MODEL)(samples, sampling_rate=RATE, return_tensors="np")
    tokenizer = WhisperTokenizer.from_pretrained(MODEL, language=language, task="transcribe")
    tokens, end = list(tokenizer.prefix_tokens), tokenizer.eos_token_id
    with triton.InferenceServerClient(url) as client:
        audio = infer(client, encoder, "last_hidden_state", input_features=features.input_features)
        while tokens[-1] != end and len(tokens) < MOST_TOKENS:
            logits = infer(
                client, "whisper_decoder", "logits", decoder_input_ids=np.array([tokens]), encoder_hidden_states=audio
            )
            tokens.append(int(logits[0, : end + 1].argmax()))  # the ids above `end` are control tokens
    return tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()


def transcribe_on_server(samples: np.ndarray, url: str, language: str) -> str:
    with triton.InferenceServerClient(url) as client:
        return infer(client, "speech_to_text", "text", audio=samples, language=np.array([language], object))[0].decode()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wav")
    parser.add_argument("--url", default="127.0.0.1:8001", help="Triton's gRPC address")
    parser.add_argument("--encoder", default="whisper_encoder_fp16", help="or whisper_encoder")
    parser.add_argument("--language", default="en")
    parser.add_argument("--one-request", action="store_true", help="leave it all to the speech_to_text model")
    options = parser.parse_args()
    try:
        samples = read_wav(options.wav)
        if options.one_request:
            print(transcribe_on_server(samples, options.url, options.language))
        else:
            print(transcribe(samples, options.url, options.encoder, options.language))
    except (OSError, EOFError, wave.Error) as error:
        parser.exit(2, f"{options.wav}: {str(error) or 'not a WAV file'}\n")
    except InferenceServerException as error:
        parser.exit(1, f"{options.url}: {error.message()}\n")
