"""Calls an app's entry function. As a script it does so in a new process, on Python 3.8 or later."""

from __future__ import annotations

import contextlib
import datetime
import decimal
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
import typing
from collections.abc import Callable, Sequence
from typing import Any

_MODEL_HOSTS = re.compile(
    r"(^|\.)(api\.openai\.com|openai\.azure\.com|api\.anthropic\.com|openrouter\.ai|api\.groq\.com"
    r"|api\.mistral\.ai|api\.deepseek\.com|api\.together\.xyz|generativelanguage\.googleapis\.com"
    r"|bedrock-runtime\.[\w-]+\.amazonaws\.com|[\w-]*aiplatform[\w.]*\.googleapis\.com)$"
)
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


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
        self._function, self._kinds = found, _parameters(found)
        if inspect.iscoroutinefunction(found) or inspect.isasyncgenfunction(found):
            importlib.import_module("asyncio")  # Once, and not in each trial.

    def __call__(self, given: Any) -> Any:
        """The function's result, in the types of JSON."""
        return json.loads(json.dumps(self._guarded(self._call, given), default=_plain))

    def _call(self, given: Any) -> Any:
        kinds = self._kinds
        if isinstance(given, dict) and len(given) > 1 and given.keys() <= kinds.keys():
            result = self._function(**_fields(given, kinds))
        else:
            result = self._function(_converted(given, next(iter(kinds.values()), None)))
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


def _parameters(function: Callable[..., Any]) -> dict[str, Any]:
    """The annotation of each, or None where it cannot be evaluated."""
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return {}
    module = sys.modules.get(getattr(function, "__module__", ""))
    kinds: dict[str, Any] = dict.fromkeys(parameters)
    for name, parameter in parameters.items():
        # One by one, since another may name what only a type checker imports.
        with contextlib.suppress(Exception):
            kind = parameter.annotation
            kinds[name] = eval(kind, vars(module)) if isinstance(kind, str) else kind
    return kinds


def _fields(row: dict[str, Any], kinds: dict[str, Any]) -> dict[str, Any]:
    return {name: _converted(value, kinds.get(name)) for name, value in row.items()}


def _converted(value: Any, kind: Any) -> Any:
    """As the app's own callers would pass it, where a file has only text and objects. Else as it is."""
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if hasattr(kind, "__metadata__"):
        return _converted(value, kind.__origin__)
    if origin is typing.Union or type(kind).__name__ == "UnionType":
        others = [member for member in members if member is not type(None)]
        if len(others) > 1:
            return value
        return None if value == "" and others != [str] else _converted(value, others[0])
    if isinstance(value, str):
        with contextlib.suppress(ValueError, KeyError, ArithmeticError):
            value = _parsed(value, origin or kind)
    if isinstance(value, list) and origin is list and members:
        return [_converted(item, members[0]) for item in value]
    if isinstance(value, dict) and hasattr(kind, "model_validate"):
        kinds = {name: field.annotation for name, field in kind.model_fields.items()}
        return kind.model_validate(_fields(value, kinds))
    if isinstance(value, dict) and hasattr(kind, "__dataclass_fields__"):
        kinds = _parameters(kind)
        return kind(**_fields({name: value[name] for name in kinds if name in value}, kinds))
    return value


def _parsed(text: str, kind: Any) -> Any:
    if kind is bool:
        return _FLAGS[text.strip().lower()]
    if kind in (datetime.date, datetime.datetime):
        return kind.fromisoformat(text)
    if kind in (int, float, decimal.Decimal) or isinstance(kind, enum.EnumMeta):
        return kind(text)
    if kind in (list, dict) or hasattr(kind, "model_validate") or hasattr(kind, "__dataclass_fields__"):
        return json.loads(text)
    return text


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
