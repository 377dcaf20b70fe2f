"""Folders in the user's cache, each built once for all workspaces: packages, environments and bundles."""

import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from meta_harness.errors import InputError
from meta_harness.store.generations import in_use

_FORMAT = 1
_HELD: dict[Path, ExitStack] = {}


def cached_folder(name: str, build: Callable[[Path], None]) -> Path:
    """A folder that is built once, and is whole if it exists. `prune` leaves it while this process lives."""
    folder = environments_folder() / name
    while not _hold(folder):
        _build_folder(folder, build)
    return folder


def environments_folder() -> Path:
    return user_cache_path("meta-harness").resolve() / f"environments-v{_FORMAT}"


def _hold(folder: Path) -> bool:
    """Whether it exists. If so, its time becomes that of this use."""
    with ExitStack() as stack:
        stack.enter_context(in_use(folder))
        if not folder.exists():
            return False
        with suppress(OSError):
            os.utime(folder)
        if folder not in _HELD:
            _HELD[folder] = stack.pop_all()
    return True


def _build_folder(folder: Path, build: Callable[[Path], None]) -> None:
    staging = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                shutil.rmtree(staging, ignore_errors=True)
                staging.mkdir()
                try:
                    build(staging)
                    staging.rename(folder)
                finally:
                    shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise InputError(
            f"The app's environment could not be written: {error}. Make room, or set XDG_CACHE_HOME."
        ) from error
