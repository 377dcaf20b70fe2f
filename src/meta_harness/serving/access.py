"""Who may call the server of `serve`: its token, its host names and a browser's cookie."""

import hmac
import ipaddress
import os
from base64 import b64decode
from contextlib import suppress
from urllib.parse import urlsplit

from aiohttp import web

from meta_harness.core.config.search import ServeConfig
from meta_harness.errors import InputError
from meta_harness.models.endpoint import is_loopback
from meta_harness.store.layout import Layout
from meta_harness.store.login import COOKIE_S, serve_token, viewer_cookie

_SHORTEST_TOKEN = 16


class Access:
    """Raises InputError where `host` would be open to other machines behind a short token."""

    def __init__(self, config: ServeConfig, host: str, layout: Layout) -> None:
        self._token = os.fsencode(serve_token(layout, config))
        self._open = not is_loopback(host)
        self._names = {name.lower() for name in (host, *config.hosts)}
        if self._open and len(self._token) < _SHORTEST_TOKEN:
            raise InputError(
                f"Serving on {host or 'every address'} lets other machines in, and the token is short. "
                f"Set the variable {config.token_env} to {_SHORTEST_TOKEN} or more random characters, "
                "or unset it to use the workspace's own."
            )
        self._cookie_name, self._cookie = viewer_cookie(os.fsdecode(self._token))

    def refusal(self, request: web.Request) -> tuple[int, str] | None:
        """The status and reason with which to refuse the request, or None to serve it."""
        host = request.headers.get("Host", "").lower()
        if not self._is_allowed_host(host):
            return 403, "This server does not answer to that host name. Add it to `[serve] hosts`."
        origin = request.headers.get("Origin")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            return 403, "Requests from the pages of another origin are refused."
        if request.path != "/healthz" and not self.is_trusted(request):
            return 401, (
                "Send the token that `meta-harness token` prints, as `Authorization: Bearer TOKEN`. "
                "In a browser, open the link that the server printed, or give the token as the password."
            )
        return None

    def is_trusted(self, request: web.Request) -> bool:
        scheme, _, value = request.headers.get("Authorization", "").partition(" ")
        given = os.fsencode(value.strip())
        if scheme.lower() == "basic":
            with suppress(ValueError):
                given = b64decode(given).partition(b":")[2]
        if hmac.compare_digest(given, self._token):
            return True
        return request.method in ("GET", "HEAD") and (
            self._has_token_in_url(request)
            or hmac.compare_digest(
                os.fsencode(request.cookies.get(self._cookie_name, "")), self._cookie.encode()
            )
        )

    def log_in(self, request: web.Request) -> web.Response | None:
        """For a browser that follows the link: sets the cookie, and takes the token out of the address."""
        if "text/html" not in request.headers.get("Accept", "") or not self._has_token_in_url(request):
            return None
        rest = request.rel_url.without_query_params("token")
        # Relative, so that it holds behind a proxy.
        location = f"./{rest.raw_name}?{rest.raw_query_string}".removesuffix("?")
        response = web.Response(status=303, headers={"Location": location, "Cache-Control": "no-store"})
        response.set_cookie(self._cookie_name, self._cookie, max_age=COOKIE_S, httponly=True, samesite="Lax")
        return response

    def _has_token_in_url(self, request: web.Request) -> bool:
        return hmac.compare_digest(os.fsencode(request.query.get("token", "")), self._token)

    def _is_allowed_host(self, host: str) -> bool:
        """Stops DNS rebinding: another site can point its own host name here, but not an IP address."""
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            return (
                name in self._names or is_loopback(name) or (self._open and bool(ipaddress.ip_address(name)))
            )
        return False
