"""The task `embed` on Triton, against its own tensor model, transformers and sentence-transformers."""

import asyncio
import math
import random
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import onnxruntime
import torch
import transformers
from sentence_transformers import SentenceTransformer

from common import MINILM, built, judge, parse_options, rates, served, show_limit, workspace
from triton_builder.core.cases import Arrays, as_bytes
from triton_builder.serving.client import GrpcClient
from triton_builder.system.event_loop import wait_for
from triton_builder.tasks.samples import WORDS

CLIENTS, TEXTS, MOST_ADDED_MS, MOST_ADDED_SHARE = 8, 256, 3, 0.25
MODEL = "all_minilm_l6_v2"


def text_by_text(texts: list[str], device: str) -> Callable[[], object]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    model = transformers.AutoModel.from_pretrained(MINILM).to(device)

    @torch.inference_mode()
    def embed(text: str) -> object:
        return torch.nn.functional.normalize(model(**tokenizer(text, return_tensors="pt").to(device))[0].mean(1)).cpu()

    return lambda: list(map(embed, texts))


def sender(client: GrpcClient, model: str, inputs: list[Arrays], clients: int) -> Callable[[], object]:
    requests = [client.request(model, 1, one, [], {}) for one in inputs]

    async def send() -> None:
        async def one_client() -> None:
            for request in waiting:
                await client.send(request)

        waiting = iter(requests)
        await asyncio.gather(*(one_client() for _ in range(clients)))

    return lambda: wait_for(send())


def graph_alone(repository: Path, batches: list[Arrays]) -> Callable[[], object]:
    session = onnxruntime.InferenceSession(repository / MODEL / "1/model.onnx")
    return lambda: [session.run(None, batch) for batch in batches]


def measure(folder: Path, target: str, repeats: int) -> Iterator[bool]:
    rng, device = random.Random(0), "cuda" if target == "gpu" else "cpu"
    texts = [" ".join(rng.choices(WORDS, k=rng.randint(4, 40))) for _ in range(TEXTS)]
    tokenizer, peer = transformers.AutoTokenizer.from_pretrained(MINILM), SentenceTransformer(MINILM, device=device)
    each, whole = [{"text": as_bytes([[text]])} for text in texts], {"text": as_bytes(texts)[:, None]}
    repositories = built(MINILM, folder, target), built(MINILM, folder, target, "int8")
    # A good case for eight clients: each eight texts are at hand together, and run as a shorter and a longer half.
    eights = [sorted(texts[first : first + CLIENTS], key=len) for first in range(0, TEXTS, CLIENTS)]
    halves = [half for eight in eights for half in (eight[: CLIENTS // 2], eight[CLIENTS // 2 :])]
    batches = [dict(tokenizer(half, padding=True, return_tensors="np")) for half in halves]
    with served(repositories[0]) as client, served(repositories[1]) as int8:
        runs = {
            "eight": sender(client, "embed", each, CLIENTS),
            "bulk": sender(client, "embed", [whole], 1),
            "int8": sender(int8, "embed", each, CLIENTS),
            "task": sender(client, "embed", each, 1),
            "tensors": sender(client, MODEL, [dict(tokenizer([text], return_tensors="np")) for text in texts], 1),
            "transformers": text_by_text(texts, device),
            "eight alone": graph_alone(repositories[0], batches),
            "int8 alone": graph_alone(repositories[1], batches),
            "peer": lambda: peer.encode(texts),
        }
        found = rates(runs, TEXTS, repeats)
        before = sum(client.executions(MODEL, 1).values())
        runs["eight"]()
        mean_batch = TEXTS / (sum(client.executions(MODEL, 1).values()) - before)
        cosine = (int8.infer("embed", 1, whole, ["embedding"])["embedding"] * peer.encode(texts)).sum(1).min()
    for what, run, other, least in (
        ("eight clients against transformers", "eight", "transformers", 1.3),
        ("eight clients against sentence-transformers", "eight", "peer", 0.8),
        (f"one request of {TEXTS} against sentence-transformers", "bulk", "peer", 1.2),
        ("int8, eight clients against sentence-transformers", "int8", "peer", 1.3),
    ):
        yield judge(f"embed, {what}", found[run], found[other], "texts/s", least, math.inf)
        if other == "peer" and run != "bulk":
            show_limit(found[f"{run} alone"], found[other], "texts/s")
    yield judge("embed, int8: the least cosine", [cosine], [1], "", 0.99, math.inf)
    yield judge("embed, eight clients: the mean batch", [mean_batch], [1], "rows", 3, math.inf)
    task, tensor = ([1000 / one for one in found[name]] for name in ("task", "tensors"))
    most = round(1 + max(MOST_ADDED_SHARE, MOST_ADDED_MS / statistics.median(tensor)), 2)
    yield judge("embed, one client against the tensor model", task, tensor, "ms", 0, most)


def main() -> None:
    options = parse_options(__doc__)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with workspace() as folder:
        held = list(measure(folder, options.target, options.repeats))
    sys.exit(not all(held))


if __name__ == "__main__":
    main()
