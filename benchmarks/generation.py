"""The tasks `generate` and `transcribe` on Triton in fp32, against transformers in process."""

import itertools
import math
import random
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import transformers

from common import built, judge, parse_options, rates, served, workspace
from decoding import CLIENTS, GPT, PROMPT, SPEECH_SECONDS, TOKENS, WHISPER, generate, speech
from triton_builder.core.cases import as_bytes
from triton_builder.serving.client import GrpcClient

SPAN = 17  # tokens around the 20th and the 400th, so that each span has one gathering of the cache


def token_times(client: GrpcClient) -> tuple[float, float]:
    times, counts = zip(*generate(client, "Once", 400 + SPAN, stream=True), strict=True)
    places = list(itertools.accumulate(counts))
    edges = np.interp([[place - SPAN // 2, place - SPAN // 2 + SPAN] for place in (20, 400)], places, times)
    early, late = 1000 * (edges[:, 1] - edges[:, 0]) / SPAN
    return early, late


def measure_text(folder: Path, target: str, repeats: int) -> Iterator[bool]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT)
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT).to("cuda" if target == "gpu" else "cpu")
    inputs = tokenizer(PROMPT, return_tensors="pt").to(model.device)
    rng, words = random.Random(0), PROMPT.split()
    mixed = [(" ".join(words[: rng.randint(3, len(words))]), rng.randint(32, 128)) for _ in range(3 * CLIENTS)]
    with served(built(GPT, folder, target)) as client, ThreadPoolExecutor(CLIENTS) as pool:
        runs = {
            "triton": lambda: generate(client, PROMPT, TOKENS),
            "transformers": lambda: model.generate(**inputs, max_new_tokens=TOKENS, min_new_tokens=TOKENS),
        }
        one = rates(runs, TOKENS, repeats)
        runs = {"eight": lambda: list(pool.map(lambda request: generate(client, *request), mixed))}
        many = rates(runs, sum(count for _, count in mixed), repeats)
        early, late = zip(*(token_times(client) for _ in range(repeats)), strict=True)
    yield judge("distilgpt2 against transformers", one["triton"], one["transformers"], "tokens/s", 1, math.inf)
    yield judge("distilgpt2, eight clients against one", many["eight"], one["triton"], "tokens/s", 2.5, math.inf)
    yield judge("distilgpt2, token 400 against token 20", late, early, "ms", 0, 1.5)


def measure_speech(folder: Path, target: str, repeats: int) -> Iterator[bool]:
    content, features = speech(folder, transformers.AutoProcessor.from_pretrained(WHISPER))
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER).to("cuda" if target == "gpu" else "cpu")
    inputs = {"audio": as_bytes([[content]]), "language": as_bytes([["en"]])}
    with served(built(WHISPER, folder, target)) as client:
        runs = {
            "triton": lambda: client.infer("transcribe", 1, inputs, ["text"]),
            "transformers": lambda: model.generate(features().to(model.device), language="en"),
        }
        found = rates(runs, SPEECH_SECONDS, repeats)
    what = "whisper-tiny against transformers"
    yield judge(what, found["triton"], found["transformers"], "times real time", 1, math.inf)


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
