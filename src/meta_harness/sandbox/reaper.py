"""`reaper.py SOCKET TOKEN` cleans up in a Docker engine once its input, a pipe from the host, closes.

It removes each container, network and volume that has TOKEN in its name, and prints what it could not.
If the last line of input is a number, it first kills that process group, which is Compose at work.
If it is `stop`, the host is alive and has nothing under way.
Most reapers are killed unused, so the slow imports wait until they are needed.
"""

import os
import signal
import sys
import time
from contextlib import closing, suppress
from typing import Any

# Podman keeps a container until those that joined its namespaces, which have reapers of their own, are gone.
_TRIES = 25
# Containers come first, since they use the others.
_LISTINGS = {"containers": "/containers/json?all=1&", "networks": "/networks?", "volumes": "/volumes?"}


def _ask(engine: str, method: str, path: str) -> Any:
    import json
    import socket
    from http.client import HTTPConnection, HTTPException

    with closing(HTTPConnection("docker")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(120)
        connection.sock.connect(engine)
        connection.request(method, path)
        reply = connection.getresponse()
        if method == "GET" and reply.status != 200:
            raise HTTPException(f"the engine answered {reply.status}")
        return json.load(reply) if method == "GET" else None


def _sweep(engine: str, token: str) -> list[str]:
    """Returns the names of what it found."""
    import json
    from urllib.parse import quote

    named, found = "filters=" + quote(json.dumps({"name": [token]})), []
    for kind, listing in _LISTINGS.items():
        listed = _ask(engine, "GET", f"{listing}{named}")
        for each in (listed["Volumes"] or ()) if kind == "volumes" else listed:
            name = each["Names"][0][1:] if kind == "containers" else each["Name"]
            # An engine that ignored the filter must not cost the user everything.
            if token in name:
                _ask(engine, "DELETE", f"/{kind}/{quote(name)}?force=1&v=1")
                found.append(name)
    return found


def _remove(engine: str, token: str) -> str:
    from http.client import HTTPException

    for attempt in range(_TRIES):
        try:
            if not (left := _sweep(engine, token)):
                return ""
        except (OSError, HTTPException, ValueError) as error:
            return str(error)
        time.sleep(0.1 * attempt)
    return ", ".join(left)


if __name__ == "__main__":
    last = ["", *sys.stdin.read().splitlines()][-1]
    if last.isdigit():
        with suppress(OSError):
            os.killpg(int(last), signal.SIGKILL)
    problem = _remove(*sys.argv[1:])
    if last != "stop":
        # The engine may have been creating something just then.
        time.sleep(2)
        problem = _remove(*sys.argv[1:])
    print(problem, end="")
