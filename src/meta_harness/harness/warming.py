"""Does once, before trials are forked, what the providers' SDKs would do on first use in each.

They import modules, build schemas and probe the platform lazily, which takes many times as long as a call.
So clients of our own make some calls, which the gateway answers with placeholders, and are closed again.
"""

import contextlib
import functools
import gc
import importlib
import json
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from meta_harness.harness import certificates, processes

_TRY_S = 5
_MOST_SOURCE_BYTES = 2**20
_LITELLM_HOOKS = re.compile(r"cache|callbacks|\w+_callback")
_ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]


class _Api(NamedTuple):
    package: str
    client: str
    path: str
    arguments: dict[str, Any]


# The first of a package is taken to be used if no other is, as through a framework.
_APIS = (
    _Api("openai", "OpenAI", "chat.completions", {"messages": _ASKED}),
    _Api("openai", "OpenAI", "responses", {"input": _ASKED}),
    _Api("openai", "OpenAI", "embeddings", {"input": ["Hello"]}),
    _Api("anthropic", "Anthropic", "messages", {"messages": _ASKED[1:], "max_tokens": 16}),
    _Api("anthropic", "Anthropic", "beta.messages", {"messages": _ASKED[1:], "max_tokens": 16}),
)


def warm(folder: str, url: str, key: str, is_forkable: Callable[[], bool]) -> None:
    """`folder` holds the app, which is imported. `key` gets the placeholders from the gateway at `url`.

    A copy of this process tries first. Nothing is done here if there it fails, runs the app's code, its
    tracing or a library's wrapper around the SDK, or leaves the process unfit to fork.
    """
    has_sdk = any(api.package in sys.modules for api in _APIS)
    if has_sdk or "ssl" in sys.modules:
        certificates.defer_loading()
    if not has_sdk:
        return
    source, needs = _source_of(folder), None
    if "litellm" in sys.modules:
        needs = _in_copy(folder, functools.partial(_needs_of_litellm, url, key))

    def prepare() -> None:
        _rehearse(source, url, key)
        if needs:
            _load(*needs)

    def attempt(_: list[str]) -> bool:
        prepare()
        # A thread is still listed for a moment after it is joined.
        for _try in range(50):
            if is_forkable():
                return True
            time.sleep(0.002)
        return False

    if _in_copy(folder, attempt):
        with contextlib.suppress(Exception):
            prepare()


def _in_copy(folder: str, work: Callable[[list[str]], Any]) -> Any:
    """The result of the work in a fork, or None. It is given a list that grows by each module imported."""
    imported: list[str] = []

    def watch(frame: FrameType, *_: object) -> None:
        if _is_foreign(frame, folder):
            os._exit(1)
        if frame.f_code.co_name == "<module>" and (spec := frame.f_globals.get("__spec__")):
            imported.append(spec.name)

    def run() -> int:
        os.dup2(silent := os.open(os.devnull, os.O_WRONLY), 1)
        os.dup2(silent, 2)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_TRY_S)
        # Out of sight of the check for what the work leaves open.
        os.dup2(writing, 0, inheritable=False)
        os.close(writing)
        os.close(reading)
        threading.settrace(watch)
        sys.settrace(watch)
        os.write(0, json.dumps(work(imported)).encode())
        return 0

    reading, writing = os.pipe()
    # An app that ignores SIGCHLD leaves no status to wait for.
    with contextlib.suppress(OSError, ValueError), open(reading, "rb") as answer:
        try:
            copy = processes.fork(run)
        finally:
            os.close(writing)
        written = answer.read()
        os.waitpid(copy, 0)
        return json.loads(written)
    return None


def _is_foreign(frame: FrameType, folder: str) -> bool:
    module = frame.f_globals.get("__name__", "")
    if frame.f_code.co_filename.startswith(f"{folder}/") or module.startswith("opentelemetry.sdk."):
        return True
    if not (frame.f_back and frame.f_back.f_code is _create.__code__):
        return False
    package = module.partition(".")[0]
    return package not in sys.stdlib_module_names and all(package != api.package for api in _APIS)


def _needs_of_litellm(url: str, key: str, imported: list[str]) -> tuple[list[str], list[Any]] | None:
    """The modules and schemas that a call loads. The call itself leaves state, so only a copy makes it."""
    litellm, pydantic = sys.modules["litellm"], sys.modules["pydantic"]
    # These would report or store the call.
    if any(value for name, value in vars(litellm).items() if _LITELLM_HOOKS.fullmatch(name)):
        return None
    built = _built(pydantic.BaseModel)
    litellm.completion("openai/gpt-4o-mini", _ASKED, api_base=url, api_key=key)
    return imported.copy(), sorted(_built(pydantic.BaseModel) - built)


def _built(kind: type) -> set[tuple[str, str]]:
    own = {(kind.__module__, kind.__qualname__)} if vars(kind).get("__pydantic_complete__") else set()
    return own.union(*map(_built, kind.__subclasses__()))


def _load(modules: list[str], schemas: list[tuple[str, str]]) -> None:
    for module in modules:
        # The call may have tried it, and done without.
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    for module, name in schemas:
        if kind := vars(sys.modules[module]).get(name):
            # Any use of its validator builds it.
            getattr(kind.__pydantic_validator__, "title", None)


def _source_of(folder: str) -> str:
    """That of the app's modules which are imported. It only tells which calls are worth making."""
    texts = []
    for module in list(sys.modules.values()):
        with contextlib.suppress(Exception):
            # Not by `getattr`, which would make a lazy module load.
            path = object.__getattribute__(module, "__dict__")["__file__"]
            if path.startswith(f"{folder}/"):
                with open(path, errors="replace") as file:
                    texts.append(file.read(_MOST_SOURCE_BYTES))
    return "\n".join(texts)


def _rehearse(source: str, url: str, key: str) -> None:
    import asyncio

    with _quiet():
        for package in dict.fromkeys(api.package for api in _APIS if api.package in sys.modules):
            apis = [api for api in _APIS if api.package == package]
            used = [api for api in apis if f".{api.path}." in source] or apis[:1]
            calls = [(api, False) for api in used]
            if "stream" in source:
                calls += [(api, True) for api in used if api.path != "embeddings"]
            options = {"api_key": key, "base_url": url, "max_retries": 0}
            with getattr(sys.modules[package], apis[0].client)(**options) as client:
                for api, stream in calls:
                    reply = _create(client, api, stream)
                    if stream:
                        list(reply)
            if re.search(r"\basync def\b|\basyncio\b|_sync\(", source):
                client = getattr(sys.modules[package], f"Async{apis[0].client}")(**options)
                asyncio.run(_call_all(client, calls))
                _share_platform(client)


async def _call_all(client: Any, calls: list[tuple[_Api, bool]]) -> None:
    async with client:
        for api, stream in calls:
            reply = await _create(client, api, stream)
            if stream:
                [event async for event in reply]


def _share_platform(ours: Any) -> None:
    """An asynchronous client would start a thread to learn the name of the system, for a header."""
    if platform := vars(ours).get("_platform"):
        for client in gc.get_referrers(type(ours)):
            if type(client) is type(ours) and vars(client).get("_platform", "") is None:
                client._platform = platform


def _create(client: Any, api: _Api, stream: bool) -> Any:
    resource = functools.reduce(getattr, api.path.split("."), client)
    return resource.create(model="placeholder", **api.arguments, **({"stream": True} if stream else {}))


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The app's log gets no line for a call that it did not make."""
    import logging

    level = logging.root.manager.disable
    logging.disable()
    try:
        yield
    finally:
        logging.disable(level)
