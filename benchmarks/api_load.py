"""What the API adds to `embed`'s latency, and how the server holds ten times the load that it can carry."""

import asyncio
import collections
import contextlib
import itertools
import random
import statistics
import sys
import time

import aiohttp

import triton_builder
from common import MINILM, judge, parse_options, sampling_memory, workspace
from triton_builder.core.cases import as_bytes
from triton_builder.serving.client import Endpoint, GrpcClient
from triton_builder.serving.launchers.base import Server
from triton_builder.system.event_loop import wait_for
from triton_builder.tasks.samples import WORDS

MOST_ADDED_MS, MOST_ADDED_SHARE = 2, 0.15
REQUESTS_PER_TURN = 10
CLIENTS, REQUESTS_PER_CLIENT = 8, 10  # to find the load that it can carry
OVERLOAD, SECONDS = 10, 60
TEXTS_PER_REQUEST = 8  # under overload; the load generator shares the cores, and must be able to keep up
RANDOM = random.Random(0)
TEXTS = [" ".join(RANDOM.choices(WORDS, k=RANDOM.randint(4, 40))) for _ in range(200)]


def session(server: Server) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(f"http://{server.api_url}", connector=aiohttp.TCPConnector(limit=0))


async def embed(http: aiohttp.ClientSession, texts: list[str]) -> int | str:
    """Returns the status. It asks as OpenAI's clients do."""
    body = {"model": "embed", "input": texts, "encoding_format": "base64"}
    try:
        async with http.post("/v1/embeddings", json=body) as response:
            await response.read()
            return response.status
    except (aiohttp.ClientError, TimeoutError) as error:
        return type(error).__name__


def latency(server: Server, repeats: int) -> bool:
    """The two ways take turns every few requests, since the machine drifts by more than the API adds."""

    async def milliseconds() -> dict[str, float]:
        totals = {"api": 0.0, "grpc": 0.0}
        async with session(server) as http:

            async def through_api(index: int) -> None:
                assert await embed(http, [TEXTS[index]]) == 200

            ways = {"api": through_api, "grpc": lambda index: client.send(requests[index])}
            for first, way in itertools.product(range(0, len(TEXTS), REQUESTS_PER_TURN), ways):
                start = time.perf_counter()
                for index in range(first, first + REQUESTS_PER_TURN):
                    await ways[way](index)
                totals[way] += 1000 * (time.perf_counter() - start)
        return {way: total / len(TEXTS) for way, total in totals.items()}

    with contextlib.closing(GrpcClient(Endpoint(server.grpc_url, 600))) as client:
        requests = [client.request("embed", 1, {"text": as_bytes([[text]])}, [], {}) for text in TEXTS]
        _warm_up, *runs = (wait_for(milliseconds()) for _ in range(1 + repeats))
    api, direct = ([run[way] for run in runs] for way in ("api", "grpc"))
    print("     the API adds, in each repeat:", *(f"{run['api'] - run['grpc']:.2f}" for run in runs), "ms")
    # Whichever of the two allowances is larger.
    most = round(1 + max(MOST_ADDED_SHARE, MOST_ADDED_MS / statistics.median(direct)), 3)
    return judge("embed, the API against Triton's gRPC", api, direct, "ms", 0, most)


async def capacity(server: Server) -> float:
    """Returns the requests a second that some clients get, of which each waits for its answer."""

    async def one_client() -> None:
        for _ in range(REQUESTS_PER_CLIENT):
            await embed(http, RANDOM.sample(TEXTS, TEXTS_PER_REQUEST))

    async with session(server) as http:
        start = time.perf_counter()
        await asyncio.gather(*(one_client() for _ in range(CLIENTS)))
        return CLIENTS * REQUESTS_PER_CLIENT / (time.perf_counter() - start)


async def flood(server: Server, rate: float) -> list[tuple[int | str, float]]:
    """Sends at this rate without waiting for answers, and returns each request's status and seconds."""

    async def timed() -> tuple[int | str, float]:
        sent_at = time.perf_counter()
        return await embed(http, RANDOM.sample(TEXTS, TEXTS_PER_REQUEST)), time.perf_counter() - sent_at

    async with session(server) as http:
        start, sent = time.perf_counter(), []
        for number in range(round(rate * SECONDS)):
            await asyncio.sleep(start + number / rate - time.perf_counter())
            sent.append(asyncio.create_task(timed()))
        return await asyncio.gather(*sent)


def overload(server: Server) -> list[bool]:
    carried = wait_for(capacity(server))
    with sampling_memory(every=1) as samples:
        results = wait_for(flood(server, OVERLOAD * carried))
    statuses = collections.Counter(status for status, _ in results)
    print(f"     it carries {carried:.3g} requests/s; of {len(results)} in {SECONDS} s, by status: {dict(statuses)}")
    for status in statuses:
        print(f"     status {status}: median {statistics.median(s for one, s in results if one == status):.3g} s")
    megabytes = [size / 1e6 for size in samples[:SECONDS]]
    third = len(megabytes) // 3
    early, late = max(megabytes[:third]), max(megabytes[-third:])
    return [
        judge("overload: answered or refused", [statuses[200] + statuses[503]], [len(results)], "requests", 1, 1),
        judge("overload: peak memory, the last third against the first", [late], [early], "MB", 0, 1.05),
    ]


def main() -> None:
    options = parse_options(__doc__)
    with workspace() as folder:
        built = triton_builder.build(triton_builder.init(MINILM, folder / "builder.yaml").spec, target=options.target)
        with triton_builder.serve(built.repository) as server:
            held = [latency(server, options.repeats), *overload(server)]
    sys.exit(not all(held))


if __name__ == "__main__":
    main()
