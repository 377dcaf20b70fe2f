"""Which container images have been rebuilt under their names since the workspace first saw them.

An image may be pulled only when a trial needs it, so the first one seen under a name is no change.
"""

import json
import socket
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from urllib.parse import quote

from meta_harness.errors import SandboxError
from meta_harness.sandbox.endpoint import engine_socket
from meta_harness.store.files import read_index, write_text
from meta_harness.store.layout import Layout


def rebuilt_images(layout: Layout, names: Sequence[str], wait_s: float) -> dict[str, str]:
    """The id of each that is no longer the first. If no engine answers in time, the last one seen counts."""
    if not names:
        return {}
    before = read_index(layout.images)
    is_whole = bool(before) and all(isinstance(ids, list) and len(ids) == 2 for ids in before.values())
    seen = dict(before) if is_whole else {}
    if layout.images.exists() and not is_whole:
        # Nobody knows any more which images the stored trials ran in.
        seen = {name: [None, "unknown"] for name in names}
    with suppress(SandboxError, OSError):
        for name, found in _image_ids(names, wait_s):
            seen[name] = [seen.get(name, [found])[0], found]
    if seen != before:
        write_text(layout.images, json.dumps(seen))
    return {name: last for name, (first, last) in seen.items() if name in names and last != first}


def _image_ids(names: Sequence[str], wait_s: float) -> Iterator[tuple[str, str]]:
    """Of those that the engine holds. Docker's own client takes longer to import than `status` may."""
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
