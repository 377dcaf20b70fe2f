"""The gateway beside LiteLLM's proxy and a direct call, on a simulated model that streams 100 tokens.

    python -m benchmarks.streaming [--seconds 3] [--alone]

Ours is a real `eval` of the client as an app: it is sandboxed, and each call is reserved, charged, cached and
traced. LiteLLM has a worker for each core, and no database, cache or callback.
"""

import argparse
import asyncio
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks import stream_client
from benchmarks.apps import app_workspace, evaluate
from benchmarks.instant_model import Server
from benchmarks.peers import peer_command
from benchmarks.stream_client import CONCURRENCY, TOKENS
from benchmarks.throughput import ENVIRONMENT
from meta_harness.workspace import Workspace

KEY = "sk-made-up-for-loopback"
# What LiteLLM would fetch, besides its prices.
FETCHED = ("ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
BANNER_END = "╚══════╝╚═╝   ╚═╝"
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
USAGE = {"prompt_tokens": 500, "completion_tokens": len(TOKENS), "total_tokens": 500 + len(TOKENS)}


def framed(data):
    event = f"data: {data}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(event), event)


def chunk(delta=None, finish=None, usage=None):
    choices = [] if usage else [{"index": 0, "delta": delta or {}, "logprobs": None, "finish_reason": finish}]
    common = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "instant"}
    return framed(json.dumps(common | {"choices": choices, "usage": usage}))


OPENING = HEAD + chunk({"role": "assistant", "content": ""})
WRITTEN = [chunk({"content": token}) for token in TOKENS]
PLAIN = json.dumps({"choices": [{"message": {"content": "yes"}, "finish_reason": "stop"}], "usage": USAGE})


class Model(Server):
    """Writes each token by itself, at the pace that the prompt names."""

    def answer(self, head, body):
        # Our test call, or LiteLLM's look at the list of models.
        if not (pace := re.search(rb"pace=([\d.]+),([\d.]+)", body)):
            self.transport.write(f"HTTP/1.1 200 OK\r\ncontent-length: {len(PLAIN)}\r\n\r\n{PLAIN}".encode())
            return
        usage = chunk(usage=USAGE) if b"include_usage" in body else b""
        self.events = iter([OPENING + WRITTEN[0], *WRITTEN[1:]])
        self.ending = chunk(finish="stop") + usage + framed("[DONE]") + b"0\r\n\r\n"
        asyncio.get_running_loop().call_later(float(pace[1]), self.write, float(pace[2]))

    def write(self, gap_s):
        for event in self.events:
            self.transport.write(event)
            if gap_s:
                asyncio.get_running_loop().call_later(gap_s, self.write, gap_s)
                return
        self.transport.write(self.ending)


async def serve_model():
    loop = asyncio.get_running_loop()
    server = await loop.create_server(Model, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await loop.run_in_executor(None, sys.stdin.read)


@contextmanager
def litellm(scratch, url):
    """With the settings of its guide to production."""
    model = {"model": "openai/instant", "api_base": f"{url}/v1", "api_key": KEY}
    settings = {
        "model_list": [{"model_name": "instant", "litellm_params": model}],
        "litellm_settings": {"callbacks": [], "num_retries": 0},
        "general_settings": {"master_key": KEY},
    }
    (config := Path(scratch, "litellm.yaml")).write_text(json.dumps(settings))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    workers = len(os.sched_getaffinity(0))
    command = [peer_command("litellm", "none")[0].with_name("litellm"), "--config", config]
    command += ["--host", "127.0.0.1", "--port", str(port), "--num_workers", str(workers)]
    command += ["--keepalive_timeout", "120", "--timeout_worker_healthcheck", "120"]
    variables = ENVIRONMENT | {"LITELLM_LOG": "ERROR", "LITELLM_MODE": "PRODUCTION"}
    variables |= {f"LITELLM_LOCAL_{name}": "True" for name in FETCHED}
    with (log := Path(scratch, "litellm.log")).open("w") as output:
        process = subprocess.Popen(command, cwd=scratch, env=variables, stdout=output, stderr=output)
    try:
        # Each worker prints the banner as it starts. A late one would get none of the connections.
        deadline = time.monotonic() + 180
        while log.read_text().count(BANNER_END) < workers:
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
            time.sleep(0.2)
        time.sleep(3)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.terminate()
        process.wait()


def measure(url, seconds):
    variables = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": KEY, "SECONDS_EACH": seconds}
    return json.loads(subprocess.check_output([sys.executable, stream_client.__file__], env=variables))


def measure_ours(scratch, url, server, seconds):
    root = app_workspace(
        scratch,
        url,
        1,
        Path(stream_client.__file__).read_text(),
        app={"env": {"SECONDS_EACH": seconds}},
        model={"price": {"input": 0.01, "output": 0.01}},
        sandbox={"max_requests": 10**6, "timeout_s": 600},
    )
    _, result = evaluate(root, server)
    with Workspace(root).analysis() as analysis:
        printed = analysis.rows("select output from steps where kind in ('stdout', 'traceback')")
        [traced] = analysis.rows(
            "select count(*) as calls from steps"
            f" where kind = 'model' and output_tokens = {len(TOKENS)} and cost_usd > 0 and not cached"
        )
    assert result["score"] == 1, printed
    measured = json.loads(printed[0]["output"])
    assert traced["calls"] == sum(part["calls"] for part in measured.values()), traced
    return measured


def report(name, measured, direct):
    added = [
        f"{measured[part]['median_ms'] - direct[part]['median_ms']:.2f} ms at {count}"
        f" (p95 {measured[part]['p95_ms'] - direct[part]['p95_ms']:.1f})"
        for part, count in (("one", 1), ("many", CONCURRENCY))
    ]
    print(f"{name:8} {measured['instant']['rate']:7.0f} calls/s; adds to the first token {', '.join(added)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", default="3", help="of each measurement")
    parser.add_argument("--alone", action="store_true", help="without LiteLLM")
    options = parser.parse_args()
    script = "import asyncio, benchmarks.streaming as streaming; asyncio.run(streaming.serve_model())"
    with (
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen(
            [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as model,
    ):
        url = f"http://127.0.0.1:{int(model.stdout.readline())}"
        direct = measure(url, options.seconds)
        print(f"direct   {direct['instant']['rate']:7.0f} calls/s")
        report("ours", ours := measure_ours(scratch, url, model.pid, options.seconds), direct)
        if not options.alone:
            with litellm(scratch, url) as proxy:
                report("litellm", theirs := measure(proxy, options.seconds), direct)
            print(f"{ours['instant']['rate'] / theirs['instant']['rate']:.1f}x LiteLLM's calls a second")


if __name__ == "__main__":
    main()
