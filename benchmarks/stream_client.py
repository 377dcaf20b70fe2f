"""An app that streams many chat completions and times them, with a client that costs almost no CPU.

It finds its endpoint by the usual variables. Each prompt tells the simulated model at which pace to write.
"""

import asyncio
import itertools
import json
import os
import re
import statistics
import time
from urllib.parse import urlsplit

TOKENS = [f" w{number}" for number in range(100)]
CONCURRENCY = 64
_PADDING = "word " * 400
_CONTENT = re.compile(rb'"content": ?"([^"]*)"')
_numbers = itertools.count()


class Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport = transport

    async def call(self, wait_s, gap_s):
        """The seconds until the first token."""
        messages = [{"role": "user", "content": f"{next(_numbers)} pace={wait_s},{gap_s} {_PADDING}"}]
        body = json.dumps({"model": "instant", "stream": True, "max_tokens": 200, "messages": messages})
        head = (
            "POST /v1/chat/completions HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-type: application/json\r\n"
            f"authorization: Bearer {os.environ['OPENAI_API_KEY']}\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        self.received, self.first, self.done = bytearray(), None, asyncio.Event()
        started = time.perf_counter()
        self.transport.write((head + body).encode())
        await asyncio.wait_for(self.done.wait(), 120)
        assert b"".join(_CONTENT.findall(self.received)).decode() == "".join(TOKENS), self.received[:2000]
        return self.first - started

    def data_received(self, data):
        self.received += data
        if self.first is None and TOKENS[0].encode() in self.received:
            self.first = time.perf_counter()
        if self.received.endswith(b"\r\n0\r\n\r\n") or not self.received.startswith(b"HTTP/1.1 200"):
            self.done.set()


async def run(connections, seconds, wait_s=0, gap_s=0):
    """Keeps each connection busy. Their starts are spread over one call's length, as in a steady load."""
    length_s, firsts, started = wait_s + gap_s * len(TOKENS), [], time.perf_counter()

    async def keep_busy(number, connection):
        await asyncio.sleep(length_s * number / len(connections))
        firsts.append(await connection.call(wait_s, gap_s))
        while time.perf_counter() < started + seconds:
            firsts.append(await connection.call(wait_s, gap_s))

    await asyncio.gather(*itertools.starmap(keep_busy, enumerate(connections)))
    return {
        "calls": len(firsts),
        "rate": len(firsts) / (time.perf_counter() - started),
        "median_ms": 1000 * statistics.median(firsts),
        "p95_ms": 1000 * sorted(firsts)[int(0.95 * len(firsts))],
    }


async def measure(seconds):
    url, loop = urlsplit(os.environ["OPENAI_BASE_URL"]), asyncio.get_running_loop()
    pairs = [await loop.create_connection(Connection, url.hostname, url.port) for _ in range(CONCURRENCY)]
    connections = [connection for _, connection in pairs]
    return {
        "warming": await run(connections, 0),
        "instant": await run(connections, seconds),
        "many": await run(connections, seconds, 0.2, 0.01),
        "one": await run(connections[:1], seconds, 0.02, 0.001),
    }


def classify(_):
    print(json.dumps(asyncio.run(measure(float(os.environ["SECONDS_EACH"])))))
    return "billing"


if __name__ == "__main__":
    classify("")
