"""The task `embed` on Triton, against its own tensor model, transformers and sentence-transformers."""

import asyncio
import contextlib
import math
import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from sentence_transformers import SentenceTransformer

import triton_builder
from common import MINILM, interleaved, judge, parse_options, workspace
from triton_builder.core.cases import as_bytes
from triton_builder.serving.client import Endpoint, GrpcClient
from triton_builder.system.event_loop import wait_for
from triton_builder.tasks.samples import WORDS

CLIENTS, TEXTS, MOST_ADDED_MS, MOST_ADDED_SHARE = 8, 400, 3, 0.25
MODEL = "all_minilm_l6_v2"


def rate(run: Callable[[], object]) -> Callable[[], float]:
    def timed() -> float:
        time.sleep(0.5)  # the idle threads of the runtime before it spin for a while
        start = time.perf_counter()
        run()
        return TEXTS / (time.perf_counter() - start)

    return timed


def in_process(texts: list[str], device: str) -> dict[str, Callable[[], object]]:
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(MINILM),
        transformers.AutoModel.from_pretrained(MINILM).to(device),
    )

    @torch.inference_mode()
    def embed(text: str) -> object:
        return torch.nn.functional.normalize(model(**tokenizer(text, return_tensors="pt").to(device))[0].mean(1)).cpu()

    peer = SentenceTransformer(MINILM, device=device)
    return {"transformers": lambda: list(map(embed, texts)), "ceiling": lambda: peer.encode(texts)}


def measure(folder: Path, target: str, repeats: int) -> list[bool]:
    rng = random.Random(0)
    texts = [" ".join(rng.choices(WORDS, k=rng.randint(4, 40))) for _ in range(TEXTS)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    built = triton_builder.build(triton_builder.init(MINILM, folder / "builder.yaml").spec, target=target)
    with (
        triton_builder.serve(built.repository) as server,
        contextlib.closing(GrpcClient(Endpoint(server.grpc_url, 600))) as client,
    ):
        raw = [client.request("embed", 1, {"text": as_bytes([[text]])}, [], {}) for text in texts]
        tensors = [client.request(MODEL, 1, dict(tokenizer([text], return_tensors="np")), [], {}) for text in texts]
        batches = []

        async def send(requests: list[object], clients: int) -> None:
            async def one_client() -> None:
                for request in waiting:
                    await client.send(request)

            waiting = iter(requests)
            await asyncio.gather(*(one_client() for _ in range(clients)))

        def many() -> None:
            before = sum(client.executions(MODEL, 1).values())
            wait_for(send(raw, CLIENTS))
            batches.append(TEXTS / (sum(client.executions(MODEL, 1).values()) - before))

        runs = {"many": many, "task": lambda: wait_for(send(raw, 1)), "tensors": lambda: wait_for(send(tensors, 1))}
        runs |= in_process(texts, "cuda" if target == "gpu" else "cpu")
        rates = interleaved({name: rate(run) for name, run in runs.items()}, repeats)
    print(f"     sentence-transformers' batched encode: {statistics.median(rates['ceiling']):.4g} texts/s")
    task, tensor = ([1000 / one for one in rates[name]] for name in ("task", "tensors"))
    most = round(1 + max(MOST_ADDED_SHARE, MOST_ADDED_MS / statistics.median(tensor)), 2)
    return [
        judge("embed, eight clients: the mean batch", batches, [1], "rows", 3, math.inf),
        judge(
            "embed, eight clients against transformers", rates["many"], rates["transformers"], "texts/s", 1.3, math.inf
        ),
        judge("embed, one client against the tensor model", task, tensor, "ms", 0, most),
    ]


def main() -> None:
    options = parse_options(__doc__)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with workspace() as folder:
        held = measure(folder, options.target, options.repeats)
    sys.exit(not all(held))


if __name__ == "__main__":
    main()
