"""Finds the Docker engine and its images' ids without importing its client, which is slow to load."""

import hashlib
import json
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import quote

from meta_harness.errors import SandboxError
from meta_harness.store.files import read_index, write_text
from meta_harness.store.layout import Layout
from meta_harness.store.machine import installed_elsewhere

_USUAL_SOCKETS = ("/var/run/docker.sock", "$XDG_RUNTIME_DIR/podman/podman.sock", "/run/podman/podman.sock")


def engine_socket() -> Path:
    """The socket that the `docker` command would use, or Podman's. Raises SandboxError unless it listens."""
    address = os.environ.get("DOCKER_HOST") or _context_address() or _usual_address()
    if sys.platform == "win32":
        raise SandboxError("Docker on Windows is supported only from inside WSL 2")
    if not address.startswith("unix://"):
        raise SandboxError(
            "the Docker engine is not on a Unix socket, so it may not share this machine's files"
        )
    path = address.removeprefix("unix://")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(path)
        except OSError as error:
            raise SandboxError(f"no Docker engine answers at {path} ({error.strerror or error})") from error
    return Path(path)


def _usual_address() -> str:
    paths = [os.path.expandvars(path) for path in _USUAL_SOCKETS]
    return f"unix://{next(filter(os.path.exists, paths), paths[0])}"


def _context_address() -> str | None:
    """Docker Desktop, Colima and rootless engines announce themselves as the current context."""
    folder = Path(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"))
    try:
        name = os.environ.get("DOCKER_CONTEXT")
        name = name or json.loads((folder / "config.json").read_bytes())["currentContext"]
        meta = folder / "contexts" / "meta" / hashlib.sha256(name.encode()).hexdigest() / "meta.json"
        return str(json.loads(meta.read_bytes())["Endpoints"]["docker"]["Host"])
    except (OSError, ValueError, KeyError):
        return None


def rebuilt_images(layout: Layout, names: Sequence[str], wait_s: float) -> dict[str, str]:
    """The id of each image that has been rebuilt since the workspace first saw it under that name.

    An image may be pulled only when a trial needs it, so the first one seen is no change. If no engine
    answers in time, or the last run was on another machine, the last one seen counts.
    """
    if not names:
        return {}
    before = read_index(layout.images)
    is_whole = bool(before) and all(isinstance(ids, list) and len(ids) == 2 for ids in before.values())
    seen = dict(before) if is_whole else {}
    if layout.images.exists() and not is_whole:
        # The index is damaged, so the images that the stored trials ran in are unknown.
        seen = {name: [None, "unknown"] for name in names}
    with suppress(SandboxError, OSError):
        for name, found in () if installed_elsewhere(layout.root) else _image_ids(names, wait_s):
            seen[name] = [seen.get(name, [found])[0], found]
    if seen != before:
        write_text(layout.images, json.dumps(seen))
    return {name: last for name, (first, last) in seen.items() if name in names and last != first}


def _image_ids(names: Sequence[str], wait_s: float) -> Iterator[tuple[str, str]]:
    """The name and id of each that the engine holds."""
    address = engine_socket()
    from http.client import HTTPConnection, HTTPException

    for name in names:
        with closing(HTTPConnection("docker")) as connection, suppress(HTTPException):
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(wait_s)
            connection.sock.connect(str(address))
            connection.request("GET", f"/images/{quote(name, safe='/:')}/json")
            reply = connection.getresponse()
            if reply.status == 200:
                yield name, json.load(reply)["Id"]
