"""A pull or a build of an image that can be given up. The client puts no time limit on either."""

import os
import queue
import socket
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import docker
from docker.errors import DockerException, ImageNotFound

from meta_harness.sandbox.engine import DockerEngine, explain, failing_as

PULL_STALL_S = 30.0

Event = dict[str, Any]
Request = Callable[[docker.APIClient], Iterable[Event]]


def pull(image: str) -> Request:
    return lambda api: api.pull(image, stream=True, decode=True)


def require_image(engine: DockerEngine, image: str) -> str:
    """Its id. Pulls it unless the engine holds it. Raises SandboxError, also if the pull stalls."""
    with failing_as(f"the image {image} could not be had"):
        with suppress(ImageNotFound):
            return str(engine.api.inspect_image(image)["Id"])  # type: ignore[no-untyped-call]
        news: queue.SimpleQueue[Event | str] = queue.SimpleQueue()
        with ImageJob(engine, pull(image), news.put, news.put):
            try:
                while not isinstance(problem := news.get(timeout=PULL_STALL_S), str):
                    pass
            except queue.Empty:
                problem = f"the pull made no progress for {PULL_STALL_S:g} s"
        if problem:
            raise DockerException(problem)
        return str(engine.api.inspect_image(image)["Id"])  # type: ignore[no-untyped-call]


class ImageJob:
    """Runs while its block lasts, on a connection of its own, since only hanging up cancels it.

    Its thread hands each event to `on_event`, and then the engine's complaint, or "", to `on_end`.
    """

    def __init__(
        self,
        engine: DockerEngine,
        request: Request,
        on_event: Callable[[Event], None],
        on_end: Callable[[str], None],
    ) -> None:
        self._engine, self._request = engine, request
        self._on_event, self._on_end = on_event, on_end
        self._connection: socket.socket | None = None
        self._abandoned = False

    def __enter__(self) -> None:
        # Long builds must not use up the threads that every other request shares.
        threading.Thread(target=lambda: self._on_end(self._follow()), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self._abandoned = True
        self._hang_up()

    def _follow(self) -> str:
        try:
            with docker.APIClient(f"unix://{self._engine.address}", self._engine.api.api_version) as api:
                api.hooks["response"].append(self._connected)
                for event in self._request(api):
                    if "error" in event:
                        return str(event["error"])
                    self._on_event(event)
        except Exception as error:
            return explain(error)
        return ""

    def _connected(self, response: Any, **_: object) -> None:
        self._connection = socket.socket(fileno=os.dup(response.raw.fileno()))
        if self._abandoned:
            self._hang_up()

    def _hang_up(self) -> None:
        if connection := self._connection:
            with suppress(OSError), connection:
                connection.shutdown(socket.SHUT_RDWR)
