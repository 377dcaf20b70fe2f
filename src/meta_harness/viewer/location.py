"""Where a workspace's viewer can be reached, for links from elsewhere. No link holds a secret."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from secrets import token_hex

from filelock import FileLock

from meta_harness.evaluation.project import Project
from meta_harness.store.files import is_locked, write_text
from meta_harness.store.layout import Layout
from meta_harness.viewer.rendering import address


@contextmanager
def listed_viewer(layout: Layout, url: str) -> Iterator[None]:
    """Makes `viewer_url` lead to this server, for as long as the block and the process last."""
    path = layout.servers / f"{token_hex(4)}.url"
    path.parent.mkdir(exist_ok=True)
    lock = path.with_suffix(".listed")
    with FileLock(lock):
        try:
            write_text(path, url)
            yield
        finally:
            path.unlink(missing_ok=True)
            lock.unlink(missing_ok=True)


def viewer_url(workspace: Project, page: str = "overview", /, **parameters: object) -> str | None:
    """A page under `[serve] url`, or else on a running server. None if there is neither."""
    base = workspace.config.serve.url or _running(workspace.layout)
    return base and base.rstrip("/") + address(page, **parameters).removeprefix(".")


def _running(layout: Layout) -> str | None:
    for path in layout.servers.glob("*.url"):
        with suppress(OSError):
            if is_locked(path.with_suffix(".listed")):
                return path.read_text()
    return None
