"""The peers, each in an environment of its own."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from platformdirs import user_cache_path

PACKAGES = {
    "dspy": ["dspy==3.5.1"],
    "gepa": ["gepa==0.1.4", "litellm==1.108.22"],
    "inspect": ["inspect-ai==0.3.299", "openai", "pandas", "pyarrow"],
    "litellm": ["litellm[proxy]==1.108.22"],
}
QUIET = {
    "DO_NOT_TRACK": "1",
    "HARBOR_TELEMETRY": "0",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_TELEMETRY": "False",
    "LOOPBACK_API_KEY": "none",
}


def peer_command(peer, script):
    """Installs the peer on first use."""
    folder = user_cache_path("meta-harness") / "peers" / peer
    python, uv = folder / "bin" / "python", [sys.executable, "-m", "uv", "--quiet"]
    if not python.exists():
        subprocess.run([*uv, "venv", "--python", sys.executable, folder], check=True)
    subprocess.run([*uv, "pip", "install", "--compile-bytecode", "-p", python, *PACKAGES[peer]], check=True)
    return [python, Path(__file__).with_name(script)]


@asynccontextmanager
async def harbor_trials(scratch, *arguments):
    """Starts run_harbor.py, and gives a function from a list of (task folder, agent) to their results."""
    process = await asyncio.create_subprocess_exec(
        *[os.environ["META_HARNESS_HARBOR_PYTHON"], "-I", Path(__file__).with_name("run_harbor.py")],
        *[scratch, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, **QUIET, "XDG_CACHE_HOME": str(scratch)},
        limit=2**24,
    )

    async def run(trials):
        process.stdin.write(f"{json.dumps(trials, default=str)}\n".encode())
        answer = await process.stdout.readline()
        assert answer, "Harbor ended without an answer"
        return json.loads(answer)

    try:
        yield run
    finally:
        # Not killed, since it must remove the containers of any trial under way.
        process.stdin.close()
        await process.communicate()
