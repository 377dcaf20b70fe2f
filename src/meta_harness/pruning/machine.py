"""What a workspace has made outside its folder: tasks' images, and apps' environments."""

import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from meta_harness.errors import SandboxError
from meta_harness.pruning.plan import Freed, Removal, discard, size_of
from meta_harness.runtime.cache import environments_folder
from meta_harness.sandbox.endpoint import engine_socket
from meta_harness.store.files import changed_before, read_index
from meta_harness.store.generations import unless_in_use
from meta_harness.store.layout import Layout

_ENGINE_WAIT_S = 120


def task_images(layout: Layout, since: float) -> Removal:
    """Those that it built from a folder that has changed or is gone. With no engine to ask, none."""
    nothing = Removal(Freed("task images", 0, 0), lambda: None)
    if not (records := _superseded(layout, since)):
        return nothing
    import docker
    from docker.errors import APIError, DockerException

    try:
        engine = docker.APIClient(f"unix://{engine_socket()}", timeout=_ENGINE_WAIT_S)
        with engine:
            held = {tag: image for image in engine.df()["Images"] or () for tag in image["RepoTags"] or ()}
    except (SandboxError, DockerException, OSError):
        return nothing
    unused = {tag: held[tag] for tag in records if tag in held and held[tag]["Containers"] <= 0}
    # Another name keeps an image's layers, and so does another image that shares them.
    size = sum(
        each["Size"] - max(0, each["SharedSize"]) for each in unused.values() if len(each["RepoTags"]) == 1
    )

    def apply() -> None:
        with engine:
            for tag in (tag for tag in records if tag in unused or tag not in held):
                # The engine refuses one that a container has begun to use.
                with suppress(APIError):
                    if tag in held:
                        engine.remove_image(tag)
                    records[tag].unlink()

    return Removal(Freed("task images", len(unused), size), apply)


def _superseded(layout: Layout, since: float) -> dict[str, Path]:
    """By its tag, the record of each."""
    builds = defaultdict(list)
    for path in sorted(layout.built_images.glob("*.json"), key=os.path.getmtime):
        if record := read_index(path):
            builds[record["folder"], record["recipe"]].append((record["tag"], path))
    return {
        tag: path
        for (folder, _), images in builds.items()
        for tag, path in (images[:-1] if (layout.root / folder).exists() else images)
        if changed_before(path, since)
    }


def environments(since: float) -> Removal:
    """Those that none of this user's workspaces has used since, or is using."""
    folders = []
    for folder in environments_folder().glob("*"):
        if folder.is_dir() and folder.suffix != ".partial" and changed_before(folder, since):
            with unless_in_use(folder) as is_free:
                folders += [folder] * is_free

    def apply() -> None:
        for folder in folders:
            with unless_in_use(folder) as is_free:
                if is_free and changed_before(folder, since):
                    discard(folder)

    return Removal(Freed("app environments", len(folders), size_of(folders)), apply)
