"""Has a TLS context read the usual authorities when it is first used, and not when it is made.

Reading them takes longer than all else in a trial that makes a client, and the gateway needs none.
"""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any


def defer_loading() -> None:
    """Applies to the contexts that are made from now on."""
    import ssl

    kind: Any = ssl.SSLContext
    lock, paths = threading.RLock(), ssl.get_default_verify_paths()

    def is_usual(cafile: Any = None, capath: Any = None, cadata: Any = None) -> bool:
        """Any other may be missing or garbled, which the app must learn at once."""
        is_known = cafile in (paths.cafile, paths.openssl_cafile) or str(cafile).endswith(
            "/certifi/cacert.pem"
        )
        return bool(cafile) and is_known and not cadata and os.access(cafile, os.R_OK)

    def deferred(load: Callable[..., None], applies: Callable[..., bool]) -> Callable[..., None]:
        def method(context: Any, *arguments: Any, **options: Any) -> None:
            if not applies(*arguments, **options):
                return load(context, *arguments, **options)
            vars(context).setdefault("_unread", []).append((load, arguments, options))
            return None

        return method

    def after_reading(use: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(use)
        def method(context: Any, *arguments: Any, **options: Any) -> Any:
            with lock:
                for load, given, named in vars(context).pop("_unread", ()):
                    load(context, *given, **named)
            return use(context, *arguments, **options)

        return method

    kind.load_verify_locations = deferred(kind.load_verify_locations, is_usual)
    kind.set_default_verify_paths = deferred(kind.set_default_verify_paths, lambda: True)
    for name in ("wrap_socket", "wrap_bio", "get_ca_certs", "cert_store_stats"):
        setattr(kind, name, after_reading(getattr(kind, name)))
