"""The tasks `generate` and `transcribe` on Triton, against transformers in process and, if installed, CTranslate2."""

import contextlib
import importlib.util
import itertools
import math
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import soundfile
import transformers

import triton_builder
from common import interleaved, judge, parse_options, workspace
from triton_builder.core.cases import as_bytes
from triton_builder.serving.client import Endpoint, GrpcClient, Request
from triton_builder.system.event_loop import wait_for

GPT, WHISPER = "distilbert/distilgpt2", "openai/whisper-tiny"
PROMPT = (
    "The old lighthouse keeper climbed the stairs one last time, and looked out over the harbour where he had been born"
)
SPEECH = Path(triton_builder.__path__[0], "tasks/speech.flac")
TOKENS, CLIENTS, SPEECH_SECONDS = 96, 8, 17
SPAN = 17  # tokens around the 20th and the 400th, so that each span has one gathering of the cache


@contextlib.contextmanager
def served(model: str, folder: Path, target: str) -> Iterator[GrpcClient]:
    spec = triton_builder.init(model, folder / model / "builder.yaml").spec
    with (
        triton_builder.serve(triton_builder.build(spec, target=target).repository) as server,
        contextlib.closing(GrpcClient(Endpoint(server.grpc_url, 600))) as client,
    ):
        yield client


def peer(model: str, folder: Path, kind: str) -> object:
    """Returns the model in CTranslate2, in fp32, or None if that is not installed."""
    if not importlib.util.find_spec("ctranslate2"):
        print("     CTranslate2 was not run; pip install ctranslate2 adds it")
        return None
    import ctranslate2

    converted = ctranslate2.converters.TransformersConverter(model).convert(str(folder / kind))
    return (ctranslate2.Generator if kind == "generator" else ctranslate2.models.Whisper)(
        converted, compute_type="float32"
    )


def seconds(run: Callable[[], object]) -> Callable[[], float]:
    def timed() -> float:
        time.sleep(0.5)  # the idle threads of the runtime before it spin for a while
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    run()
    return timed


def generate(client: GrpcClient, prompt: str, count: int, *, stream: bool = False) -> list[tuple[float, int]]:
    """Returns each response's time and its number of tokens."""
    numbers = {name: np.int32([[count]]) for name in ("max_tokens", "min_tokens")}
    inputs = {"text_input": as_bytes([[prompt]]), "stream": np.array([[stream]]), **numbers}
    encoded = client.request("generate", 1, inputs | {"return_num_output_tokens": np.array([[True]])}, [], {})

    async def receive() -> list[tuple[float, int]]:
        responses = client.responses(Request(encoded.model, encoded.version, encoded.inputs, [], decoupled=True))
        return [(time.perf_counter(), one.as_numpy("num_output_tokens").item()) async for one in responses]

    return wait_for(receive())


def token_times(client: GrpcClient) -> tuple[float, float]:
    times, counts = zip(*generate(client, "Once", 400 + SPAN, stream=True), strict=True)
    places = list(itertools.accumulate(counts))
    edges = np.interp([[place - SPAN // 2, place - SPAN // 2 + SPAN] for place in (20, 400)], places, times)
    early, late = 1000 * (edges[:, 1] - edges[:, 0]) / SPAN
    return early, late


def measure_text(folder: Path, target: str, repeats: int) -> list[bool]:
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(GPT),
        transformers.AutoModelForCausalLM.from_pretrained(GPT),
    )
    model.to("cuda" if target == "gpu" else "cpu")
    rng, words, lengths = random.Random(0), PROMPT.split(), {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS}
    mixed = [(" ".join(words[: rng.randint(3, len(words))]), rng.randint(32, 128)) for _ in range(3 * CLIENTS)]
    with served(GPT, folder, target) as client, ThreadPoolExecutor(CLIENTS) as pool:
        runs = {
            "triton": lambda: generate(client, PROMPT, TOKENS),
            "transformers": lambda: model.generate(
                **tokenizer(PROMPT, return_tensors="pt").to(model.device), **lengths
            ),
            "mixed, one client": lambda: [generate(client, *request) for request in mixed[:CLIENTS]],
            "mixed": lambda: list(pool.map(lambda request: generate(client, *request), mixed)),
        }
        if other := peer(GPT, folder, "generator"):
            options = {"max_length": TOKENS, "min_length": TOKENS, "include_prompt_in_result": False}
            runs["ctranslate2"] = lambda: other.generate_batch([tokenizer.tokenize(PROMPT)], **options)
        tokens = {
            "mixed": sum(count for _, count in mixed),
            "mixed, one client": sum(count for _, count in mixed[:CLIENTS]),
        }
        taken = interleaved({name: seconds(run) for name, run in runs.items()}, repeats)
        rates = {name: [tokens.get(name, TOKENS) / one for one in each] for name, each in taken.items()}
        early, late = zip(*(token_times(client) for _ in range(repeats)), strict=True)
    if other:
        print(f"     distilgpt2 in CTranslate2: {statistics.median(rates['ctranslate2']):.4g} tokens/s")
    return [
        judge(
            "distilgpt2, one client against transformers",
            rates["triton"],
            rates["transformers"],
            "tokens/s",
            1,
            math.inf,
        ),
        judge(
            "distilgpt2, eight clients against one",
            rates["mixed"],
            rates["mixed, one client"],
            "tokens/s",
            2.5,
            math.inf,
        ),
        judge("distilgpt2, token 400 against token 20", late, early, "ms", 0, 1.5),
    ]


def measure_speech(folder: Path, target: str, repeats: int) -> list[bool]:
    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER).to("cuda" if target == "gpu" else "cpu")
    samples, rate = soundfile.read(SPEECH, dtype="float32")
    soundfile.write(file := folder / "speech.wav", np.resize(samples, SPEECH_SECONDS * rate), rate)
    inputs = {"audio": as_bytes([[file.read_bytes()]]), "language": as_bytes([["en"]])}

    def features() -> object:
        return processor(
            soundfile.read(file, dtype="float32")[0], sampling_rate=rate, return_tensors="pt"
        ).input_features

    with served(WHISPER, folder, target) as client:
        runs = {
            "triton": lambda: client.infer("transcribe", 1, inputs, ["text"]),
            "transformers": lambda: model.generate(features().to(model.device), language="en"),
        }
        if other := peer(WHISPER, folder, "whisper"):
            from ctranslate2 import StorageView

            start = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
            runs["ctranslate2"] = lambda: other.generate(
                StorageView.from_array(features().numpy()), [start], beam_size=1
            )
        taken = interleaved({name: seconds(run) for name, run in runs.items()}, repeats)
    speeds = {name: [SPEECH_SECONDS / one for one in each] for name, each in taken.items()}
    if other:
        print(f"     whisper-tiny in CTranslate2: {statistics.median(speeds['ctranslate2']):.4g} times real time")
    what = "whisper-tiny, one client against transformers"
    return [judge(what, speeds["triton"], speeds["transformers"], "times real time", 1, math.inf)]


def main() -> None:
    options = parse_options(__doc__)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with workspace() as folder:
        held = [
            one
            for measure in (measure_text, measure_speech)
            for one in measure(folder, options.target, options.repeats)
        ]
    sys.exit(not all(held))


if __name__ == "__main__":
    main()
