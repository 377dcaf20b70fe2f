"""A simulated model on loopback that gives one answer to all, in three dialects, at almost no CPU.

python -m benchmarks.instant_model LATENCY_S   prints its port, and serves until its standard input closes
"""

import asyncio
import json
import re
import subprocess
import sys
from contextlib import contextmanager

ANSWER = "billing"


def response(body):
    text = json.dumps({"id": "1", "model": "instant", **body}).encode()
    return b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s" % (
        len(text),
        text,
    )


CHAT = response(
    {
        "object": "chat.completion",
        "created": 0,
        "choices": [
            {"index": 0, "message": {"role": "assistant", "content": ANSWER}, "finish_reason": "stop"}
        ],
        "usage": {"prompt_tokens": 500, "completion_tokens": 2, "total_tokens": 502},
    }
)
# DSPy speaks the Responses API, and wants each field in a tag.
TAGGED = {"type": "output_text", "text": f"<label>\n{ANSWER}\n</label>", "annotations": []}
RESPONSE = response(
    {
        "object": "response",
        "status": "completed",
        "output": [{"type": "message", "id": "1", "role": "assistant", "content": [TAGGED]}],
        "usage": {"input_tokens": 500, "output_tokens": 8, "total_tokens": 508},
    }
)
MESSAGE = response(
    {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "text", "text": ANSWER}],
        "stop_reason": "end_turn",
        "usage": {"input_tokens": 500, "output_tokens": 2},
    }
)


class Server(asyncio.Protocol):
    """One connection. Passes each whole request to `answer`."""

    received = b""

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.received += data
        head, gap, body = self.received.partition(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: *(\d+)", head)
        if gap and len(body) >= int(length[1] if length else 0):
            self.received = b""
            self.answer(head, body)


class Connection(Server):
    def __init__(self, latency_s):
        self.latency_s = latency_s

    def answer(self, head, body):
        reply = MESSAGE if b"/messages" in head else RESPONSE if b"/responses" in head else CHAT
        if self.latency_s:
            asyncio.get_running_loop().call_later(self.latency_s, self.transport.write, reply)
        else:
            self.transport.write(reply)


@contextmanager
def instant_model(latency_s=0.0):
    """Yields the server's process id and its URL."""
    command = [sys.executable, "-m", "benchmarks.instant_model", str(latency_s)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process.pid, f"http://127.0.0.1:{int(process.stdout.readline())}"


async def serve(latency_s):
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Connection(latency_s), "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await loop.run_in_executor(None, sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(serve(float(sys.argv[1])))
