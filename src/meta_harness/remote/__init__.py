"""Shares a workspace through S3-compatible storage: `push`, `pull`, and a lease to take turns by."""

import os
import tomllib
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from meta_harness.core.config import CONFIG_NAME, load_config
from meta_harness.core.observer import Observer
from meta_harness.errors import InputError
from meta_harness.remote.files import user_files
from meta_harness.store.layout import Layout
from meta_harness.store.remote.bucket import S3Bucket
from meta_harness.store.remote.lease import Lease, hold_lease
from meta_harness.store.remote.manifest import read_head
from meta_harness.store.remote.paths import Part
from meta_harness.store.remote.state import State
from meta_harness.store.remote.sync import Synced, nothing_pushed, open_sync

__all__ = ["Synced", "lease", "pull", "push", "remote_of"]

Root = str | os.PathLike[str]


def remote_of(root: Root) -> str | None:
    """`[store] remote`, or else the one that the workspace last pushed to or pulled from."""
    # Not validated, since a pull may be what mends the settings.
    with suppress(OSError, ValueError, KeyError, TypeError):
        return str(tomllib.loads(Path(root, CONFIG_NAME).read_text("utf-8-sig"))["store"]["remote"])
    return State.read(Layout(Path(root))).url


def push(
    root: Root = ".",
    url: str | None = None,
    *,
    files: bool = True,
    only_cache: bool = False,
    observer: Observer | None = None,
) -> Synced:
    """Merges what the remote has, then sends what it lacks. The arguments are as in `pull`."""
    layout = Layout(Path(root).resolve())
    load_config(layout.root)
    bucket, part = _bucket(root, url), _part(files, only_cache)
    with open_sync(layout, bucket, part, user_files(layout), observer or Observer()) as sync:
        return sync.push()


def pull(
    root: Root = ".",
    url: str | None = None,
    *,
    files: bool = True,
    only_cache: bool = False,
    join: bool = False,
    observer: Observer | None = None,
) -> Synced:
    """Merges what the remote has into the workspace, or into a folder that is empty or absent.

    Without `files`, the settings, data and app stay as they are. `only_cache` takes only the cached replies,
    the charges and an app's versions. `join` merges with the remote of another workspace.
    Raises BusyError if a command is writing here and the remote has changes that cannot be merged beside it.
    """
    layout, bucket = Layout(Path(root).resolve()), _bucket(root, url)
    layout.check_path()
    if not layout.store.exists():
        # A wrong address leaves no folder behind.
        if read_head(bucket)[0] is None:
            raise nothing_pushed(bucket.url)
        layout.root.mkdir(parents=True, exist_ok=True)
    part = _part(files, only_cache)
    with open_sync(layout, bucket, part, user_files(layout), observer or Observer(), join=join) as sync:
        return sync.pull()


def lease(
    where: Root = ".", *, holder: str | None = None, wait_s: float = 0, observer: Observer | None = None
) -> AbstractContextManager[Lease]:
    """Holds the lease of a remote, or of a workspace's, and renews it until the block ends.

    Raises BusyError if another still has it after `wait_s`. The same `holder` takes it over at once.
    """
    bucket = _bucket(where, str(where) if "://" in str(where) else None)
    read_head(bucket)
    return hold_lease(bucket, holder, wait_s, observer or Observer())


def _bucket(root: Root, url: str | None) -> S3Bucket:
    if not (url := url or remote_of(root)):
        raise InputError(
            f'No remote is known. Give its address, or set `remote = "s3://BUCKET/PREFIX"` under [store] in '
            f"{CONFIG_NAME}."
        )
    return S3Bucket(url)


def _part(files: bool, only_cache: bool) -> Part:
    return Part.CACHE if only_cache else Part.ALL if files else Part.STORE
