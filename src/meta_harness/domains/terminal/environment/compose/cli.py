"""Runs the Compose program, with no variable of this machine that a task's file could read."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from meta_harness.core.excerpt import Excerpt
from meta_harness.domains.terminal.environment.container import ANSWER_TIMEOUT_S
from meta_harness.errors import InputError

Document = dict[str, Any]
"""A Compose file, or a part of one, with its variables already filled in."""


@cache
def program() -> str:
    """The plugin itself, since `docker compose` needs PATH and HOME to find it. Raises InputError."""
    with suppress(OSError, ValueError, subprocess.TimeoutExpired):
        asked = ["docker", "info", "--format", "{{json .ClientInfo.Plugins}}"]
        answer = subprocess.run(asked, capture_output=True, timeout=ANSWER_TIMEOUT_S).stdout
        for plugin in json.loads(answer) or ():
            if plugin["Name"] == "compose" and not plugin.get("Err"):
                return str(plugin["Path"])
    if found := shutil.which("docker-compose"):
        return found
    raise InputError("it needs Docker Compose. Install it, so that `docker compose version` answers")


def encode(document: Document) -> bytes:
    """So that Compose finds no variable in it. It looks for them in values, and not in keys."""

    def literal(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: literal(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [literal(each) for each in value]
        return value.replace("$", "$$") if isinstance(value, str) else value

    return json.dumps(literal(document), ensure_ascii=False).translate(_YAML_ESCAPES).encode()


# Compose reads JSON as YAML, which takes no surrogate pair, and none of these characters unescaped.
_YAML_ESCAPES = {n: f"\\u{n:04x}" for n in (*range(0x7F, 0xA0), 0x2028, 0x2029, 0xFEFF, 0xFFFE, 0xFFFF)}


def decode(printed: bytes) -> Document:
    """What `config` printed, where every `$` is doubled."""
    return dict(json.loads(printed.replace(b"$$", b"$")))


def env_file(variables: Mapping[str, str]) -> str:
    escapes = str.maketrans({"\\": r"\\", '"': r"\"", "$": "$$", "\n": r"\n", "\r": r"\r"})
    return "".join(f'{name}="{value.translate(escapes)}"\n' for name, value in variables.items())


async def run(
    name: str,
    document: Document,
    arguments: Sequence[str],
    env: Mapping[str, str],
    output: Excerpt,
    on_start: Callable[[int], None] = lambda pid: None,
) -> bool:
    """Runs a command on the project `name`, and returns whether it succeeded. Cancelling kills it."""
    process = await asyncio.create_subprocess_exec(
        await asyncio.to_thread(program),
        *("--project-name", name, "--env-file", os.devnull, "--file", "-"),
        *("--ansi", "never", "--progress", "plain", *arguments),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd=Path("/"),
        env=env,
        start_new_session=True,
    )
    assert process.stdin and process.stdout
    try:
        on_start(process.pid)
        process.stdin.write(encode(document))
        process.stdin.close()
        while chunk := await process.stdout.read(2**16):
            output.add(chunk)
        return await process.wait() == 0
    except BaseException:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
        raise
