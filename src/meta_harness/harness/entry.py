"""Calls an app's entry function. As a script it does so in a new process, on Python 3.8 or later."""

from __future__ import annotations

import enum
import importlib
import inspect
import json
import os
import random
import re
import site
import socket
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

_MODEL_HOSTS = re.compile(
    r"(^|\.)(api\.openai\.com|openai\.azure\.com|api\.anthropic\.com|openrouter\.ai|api\.groq\.com"
    r"|api\.mistral\.ai|api\.deepseek\.com|api\.together\.xyz|generativelanguage\.googleapis\.com)$"
)


class UnreachableError(Exception):
    """The app asked for an address that the sandbox does not give it."""


class Entry:
    """`hosts` are the `HOST:PORT` that the app may reach. `packages` are searched after `roots`."""

    def __init__(
        self, name: str, roots: Sequence[str], packages: Sequence[str], hosts: Sequence[str]
    ) -> None:
        self._refused: list[str] = []
        self._watch_addresses(hosts)
        site.setquit()
        for folder in packages:
            site.addsitedir(folder)
        # First, so that these files run even where the app is installed too.
        sys.path[:0] = roots
        os.environ["PYTHONPATH"] = os.pathsep.join([*roots, *packages])
        module, _, attributes = name.partition(":")
        sys.argv = [module]
        found: Any = self._guarded(importlib.import_module, module)
        for attribute in attributes.split("."):
            found = getattr(found, attribute)
        if not callable(found):
            raise TypeError(f"{name} is not a function")
        self._function = found

    def __call__(self, given: Any) -> Any:
        """The function's result, in the types of JSON."""
        return json.loads(json.dumps(self._guarded(self._call, given), default=_plain))

    def _call(self, given: Any) -> Any:
        by_name = isinstance(given, dict) and _takes_columns(self._function, given)
        result = self._function(**given) if by_name else self._function(given)
        if inspect.isawaitable(result) or inspect.isasyncgen(result):
            import asyncio

            result = asyncio.run(_awaited(result))
        return _joined(list(result)) if inspect.isgenerator(result) else result

    def _guarded(self, function: Callable[[Any], Any], argument: Any) -> Any:
        """An app that catches a failure to reach its model would otherwise be scored on its fallback."""
        self._refused.clear()
        try:
            result = function(argument)
        except Exception as error:
            if self._refused and not isinstance(error, (ImportError, SyntaxError)):
                raise UnreachableError(self._refused[-1]) from error
            raise
        for address in self._refused:
            if _MODEL_HOSTS.search(address.rpartition(":")[0]):
                raise UnreachableError(address)
        return result

    def _watch_addresses(self, hosts: Sequence[str]) -> None:
        resolve = socket.getaddrinfo

        def getaddrinfo(host: Any, port: Any, *arguments: Any, **options: Any) -> Any:
            address = f"{host.decode() if isinstance(host, bytes) else host}:{port}"
            if host and port and address.replace("localhost", "127.0.0.1") not in allowed:
                self._refused.append(address)
                raise socket.gaierror(socket.EAI_NONAME, f"the sandbox does not allow {address}")
            found = resolve(host, port, *arguments, **options)
            allowed.update(f"{each[4][0]}:{port}" for each in found)
            return found

        allowed = {host.replace("localhost", "127.0.0.1") for host in hosts}
        socket.getaddrinfo = getaddrinfo


def _takes_columns(function: Callable[..., Any], row: dict[str, Any]) -> bool:
    """Whether it has a parameter for each of several columns, and not one for the whole row."""
    try:
        names = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False
    return len(row) > 1 and all(column in names for column in row)


async def _awaited(result: Any) -> Any:
    return _joined([piece async for piece in result]) if inspect.isasyncgen(result) else await result


def _joined(pieces: list[Any]) -> Any:
    """A streamed answer as one text."""
    return "".join(pieces) if all(isinstance(piece, str) for piece in pieces) else pieces


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if hasattr(value, "__dataclass_fields__"):
        return {name: getattr(value, name) for name in value.__dataclass_fields__}
    if isinstance(value, (set, frozenset)):
        return sorted(value, key=str)
    # Pydantic, DSPy, NumPy, and dates.
    for method in ("model_dump", "toDict", "tolist", "isoformat"):
        if callable(getattr(value, method, None)):
            return getattr(value, method)()
    if type(value).__name__ in ("Decimal", "UUID", "PosixPath"):
        return str(value)
    raise TypeError(f"the result holds a {type(value).__name__}, which is not JSON")


def _main() -> None:
    """Reads a job on standard input, and writes its result or failure to the file that the job names."""
    job = json.load(sys.stdin)
    random.seed(job["seed"])
    try:
        outcome = {"result": Entry(*job["entry"])(job["input"])}
    except BaseException as error:
        root = os.getcwd() + os.sep
        own = [
            frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(root)
        ]
        outcome = {
            "error": f"{type(error).__name__}: {error}",
            "site": own and f"{own[-1].filename[len(root) :]}:{own[-1].name}:{own[-1].lineno}",
            "stack": traceback.format_exc().replace(root, ""),
        }
    with open(job["outcome"], "w") as file:
        json.dump(outcome, file)
    sys.stdout.flush()
    os._exit(0)  # Without waiting for the app's threads.


if __name__ == "__main__":
    _main()
