"""The ways in which a gateway may frame, end or break an HTTP answer."""

import asyncio

import pytest

from triton_builder.performance.measurement.connections import senders
from triton_builder.serving.client import Endpoint, HttpClient, HttpRequest, RequestFailed

OK = b"HTTP/1.1 200 OK\r\nInference-Header-Content-Length: 1\r\n"
SIZED = OK + b"Content-Length: 2\r\n\r\nab"


def twice(answer, hangs_up):
    """What two requests give, and how many connections they take."""
    connections = []

    async def serve(reader, writer):
        connections.append(writer)
        while await reader.read(1000):
            for byte in answer:
                writer.write(bytes([byte]))
                await asyncio.sleep(0)
            if hangs_up:
                break
        writer.close()

    async def ask(send):
        try:
            return await send(HttpRequest("POST", "host", "/", b"body", {}))
        except RequestFailed as error:
            return str(error)

    async def main():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
            endpoint = Endpoint(f"127.0.0.1:{server.sockets[0].getsockname()[1]}", 60 if answer or hangs_up else 0.05)
            async with senders(HttpClient(endpoint), 1) as (send,):
                return [await ask(send), await ask(send)]

    return asyncio.run(main()), len(connections)


@pytest.mark.parametrize(
    ("answer", "hangs_up"),
    [
        (SIZED, False),
        (b"HTTP/1.1 100 Continue\r\n\r\n" + SIZED, False),
        (OK + b"Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n1\r\nb\r\n0\r\n\r\n", False),
        (OK + b"Connection: close\r\nContent-Length: 2\r\n\r\nab", True),
        (OK + b"\r\nab", True),
    ],
)
def test_whole_answers(answer, hangs_up):
    assert twice(answer, hangs_up) == ([(b"ab", "1")] * 2, 1 + hangs_up)


@pytest.mark.parametrize(
    ("answer", "hangs_up", "said"),
    [
        (b"HTTP/1.1 503 Busy\r\nContent-Length: 5\r\n\r\nlater", False, "503 later"),
        (SIZED[:-1], True, "closed the connection"),
        (b"", True, "closed the connection"),
        (b"", False, "timed out"),
        (b"?", False, "HttpParser"),
    ],
)
def test_failed_requests(answer, hangs_up, said):
    assert [said in result for result in twice(answer, hangs_up)[0]] == [True, True]
