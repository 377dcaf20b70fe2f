"""The workspace's secret: the password of `up`'s Prefect server and, by default, the token of `serve`."""

import hmac
import os
import secrets

from filelock import FileLock

from meta_harness.core.config.search import ServeConfig
from meta_harness.store.files import atomic, write_text, writing
from meta_harness.store.layout import Layout

USER = "admin"
COOKIE_S = 30 * 86_400
VIEWER_COOKIE = "META_HARNESS_VIEWER_COOKIE"
"""The variable in which `up` gives its Prefect server the viewer's cookie, as `NAME=VALUE`."""


def password(layout: Layout) -> str:
    """Made at first use and then kept, so that links and clients outlive a restart."""
    folder, path = layout.prefect, layout.prefect / "password"
    layout.ensure()
    with writing(path):
        folder.mkdir(mode=0o700, exist_ok=True)
        with FileLock(folder / "password.lock"):
            if not (folder / ".gitignore").exists():
                write_text(folder / ".gitignore", "*\n")
            if not (path.exists() and path.read_bytes().strip()):
                with atomic(path) as temporary:
                    temporary.touch(mode=0o600)
                    temporary.write_text(secrets.token_hex(24))
            # A copy of the workspace may have lost its modes.
            folder.chmod(0o700)
            path.chmod(0o600)
            return path.read_text().strip()


def own_token(config: ServeConfig) -> str:
    """The token that the user has chosen for `serve` in place of the password. Empty if there is none."""
    return os.environ.get(config.token_env, "").strip()


def serve_token(layout: Layout, config: ServeConfig) -> str:
    return own_token(config) or password(layout)


def viewer_cookie(token: str) -> tuple[str, str]:
    """The name and value of the cookie that opens the viewer.

    A browser sends a host's cookies to all its ports. So the cookie is not the token, it only opens the
    viewer, and each workspace's has its own name.
    """
    name, value = (hmac.digest(os.fsencode(token), part, "sha256").hex() for part in (b"name", b"viewer"))
    return f"meta-harness-{name[:12]}", value


def viewer_link(url: str, layout: Layout, config: ServeConfig) -> str:
    """Logs a browser in. A token of the user's own is never printed, so the browser asks for that."""
    return f"{url}/" if own_token(config) else f"{url}/?token={password(layout)}"
