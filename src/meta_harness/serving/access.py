"""Who may talk to the server: its own host names, its own pages, and holders of the token."""

import hmac
import ipaddress
import os
from base64 import b64decode
from contextlib import suppress
from urllib.parse import urlsplit

from aiohttp import web

from meta_harness.config.serve import ServeConfig
from meta_harness.errors import InputError
from meta_harness.models.endpoint import is_loopback
from meta_harness.serving.callers import Callers
from meta_harness.store.layout import Layout

_SHORTEST_TOKEN = 16


class Access:
    """Raises InputError where `host` would be open to others with no token."""

    def __init__(self, config: ServeConfig, host: str, layout: Layout) -> None:
        self._callers = Callers(layout)
        self._token = os.fsencode(os.environ.get(config.token_env, "").strip())
        self._open = not is_loopback(host)
        self._names = {name.lower() for name in (host, *config.hosts)}
        if self._open and len(self._token) < _SHORTEST_TOKEN:
            raise InputError(
                f"Serving on {host or 'every address'} lets other machines in, so it needs a token. "
                f"Set the variable {config.token_env} to {_SHORTEST_TOKEN} or more random characters."
            )

    async def refusal(self, request: web.Request) -> tuple[int, str] | None:
        """A status and its reason."""
        host = request.headers.get("Host", "").lower()
        if not self._is_ours(host):
            return 403, "This server does not answer to that host name. Add it to `[serve] hosts`."
        origin = request.headers.get("Origin")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            return 403, "Requests from the pages of another origin are refused."
        if request.path == "/healthz":
            return None
        if not self._token and await self._callers.may_be_proposer(request.transport):
            return 403, (
                "A `command` proposer is at work, and this request may be its own. "
                "To let in proxies and other users meanwhile, start `serve` with a token."
            )
        if not self.is_trusted(request):
            return 401, "Send the token as `Authorization: Bearer TOKEN`, or in a browser as the password."
        return None

    def is_trusted(self, request: web.Request) -> bool:
        scheme, _, value = request.headers.get("Authorization", "").partition(" ")
        given = os.fsencode(value.strip())
        if scheme.lower() == "basic":
            with suppress(ValueError):
                given = b64decode(given).partition(b":")[2]
        return not self._token or hmac.compare_digest(given, self._token)

    def _is_ours(self, host: str) -> bool:
        """A stranger's page can point a name of its own at this machine, but not an address."""
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            return (
                name in self._names or is_loopback(name) or (self._open and bool(ipaddress.ip_address(name)))
            )
        return False
