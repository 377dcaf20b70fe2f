"""Where a provider's calls go, and which key and proxy go with them."""

import ipaddress
import os
from urllib.parse import urlsplit

from meta_harness.errors import InputError
from meta_harness.models.providers import provider_spec

_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".lan", ".home.arpa")


def host_of(url: str) -> str:
    return urlsplit(url).hostname or ""


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach the host. Judged by its text, with no look-up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_private(url: str) -> bool:
    """Whether the URL names this machine or a private network. Judged by its text, with no look-up."""
    host = host_of(url)
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith(_PRIVATE_SUFFIXES)


def find_proxy(url: str) -> str | None:
    """The environment's proxy for the URL. Loopback has none, since a proxy could not reach it."""
    from urllib.request import getproxies, proxy_bypass

    parts = urlsplit(url)
    if is_loopback(host_of(url)) or proxy_bypass(parts.netloc):
        return None
    proxies = getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def find_key(
    provider: str, base_url: str | None, api_key_env: str | None, table: str = "model"
) -> str | None:
    """The key for this endpoint, or None where it takes none. Raises InputError if one is needed and absent.

    The provider's usual variable serves its own endpoint alone; any other gets only what `api_key_env` names.
    """
    spec = provider_spec(provider)
    prefix, default_url = spec.env_prefix, spec.url
    elsewhere = os.environ.get(f"{prefix}_BASE_URL", "").rstrip("/") not in ("", default_url)
    if base_url is None and elsewhere:
        raise InputError(
            f"{prefix}_BASE_URL is set, so your key may be meant for another endpoint than {default_url}. "
            f"Set `[{table}] base_url` and `api_key_env`, or unset the variable."
        )
    own = base_url is None or (base_url + "/").startswith(f"https://{host_of(default_url)}/")
    variable = api_key_env or (f"{prefix}_API_KEY" if own else None)
    if variable is None:
        return None
    key = os.environ.get(variable, "").strip()
    # A name in mixed case may be a key pasted in by mistake.
    shown = variable if variable.isupper() else f"The variable that `[{table}] api_key_env` names"
    if not key:
        raise InputError(
            f"{shown} is not set. Export the key in it, or name another in `[{table}] api_key_env`."
        )
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{shown} holds characters that no key has. Export the key again.")
    return key
