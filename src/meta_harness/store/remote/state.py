"""What a workspace and its remote last had in common, and finishing a pull that was killed."""

import os
import shutil
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from meta_harness.store.files import atomic, write_text, writing
from meta_harness.store.layout import Layout
from meta_harness.store.remote import paths
from meta_harness.store.remote.manifest import Content
from meta_harness.store.remote.transfer import sha256_of


class Base(BaseModel):
    """The remote as of one push. Files outside `part` are as of an earlier one."""

    serial: int = 0
    push: str = ""
    part: paths.Part = paths.Part.ALL
    marks: dict[str, int] = {}
    files: dict[str, Content] = {}


class State(BaseModel):
    url: str | None = None
    workspace: str | None = None
    base: Base = Base()
    sending: Base | None = None
    """The base, if the push under way lands."""
    erased: str | None = None
    """The digest of the record of applied erasures, at the last push."""
    untidy: bool = False
    """Whether the objects that the last push replaced may still be on the remote."""

    @classmethod
    def read(cls, layout: Layout) -> Self:
        """Empty if it is damaged. The next pull then has to `join`."""
        try:
            return cls.model_validate_json((layout.remote / "state.json").read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValidationError):
            return cls()

    def save(self, layout: Layout) -> None:
        write_text(layout.remote / "state.json", self.model_dump_json())


def synced_names(layout: Layout, table: str) -> set[str]:
    """The table's files that the remote has. One that is neither there nor on record as merged is lost."""
    state, folder = State.read(layout), f"{paths.TABLES}{table}/"
    bases = [state.base, *filter(None, [state.sending])]
    if layout.pull_plan.exists():
        bases.append(Plan.model_validate_json(layout.pull_plan.read_bytes()).state.base)
    return {path.removeprefix(folder) for base in bases for path in base.files if path.startswith(folder)}


class Step(BaseModel):
    file: str
    """Relative to the workspace."""
    before: str | None
    after: Content | None
    """The SHA-256 that it must still have, and what it becomes. None is no file."""
    instead: str | None = None
    """Where that goes if the file was edited meanwhile, or cannot be replaced."""


class Plan(BaseModel):
    """The files that a pull has yet to change. Once its tables are current, it must be carried out."""

    steps: list[Step]
    state: State

    def carry_out(self, layout: Layout) -> None:
        for step in self.steps:
            file = layout.root / step.file
            with writing(file):
                now = sha256_of(file) if file.is_file() else None
                if now == step.before and (not step.instead or _can_replace(file)):
                    install(layout, file, step.after)
                elif step.instead and step.after and now != step.after.sha256:
                    install(layout, layout.root / step.instead, step.after)
        self.state.save(layout)
        layout.pull_plan.unlink()


def _can_replace(file: Path) -> bool:
    folder = next(folder for folder in file.parents if folder.exists())
    return not file.is_dir() and folder.is_dir() and os.access(folder, os.W_OK)


def incoming(layout: Layout) -> Path:
    """Holds downloads under their SHA-256 until the pull is done."""
    return layout.remote / "incoming"


def draft(layout: Layout) -> Path:
    """A pull's generation of the tables, until it is current."""
    return layout.remote / "draft"


def install(layout: Layout, file: Path, content: Content | None) -> None:
    if content is None:
        file.unlink(missing_ok=True)
        for folder in file.parents:
            if folder in (layout.root, layout.store) or not folder.is_dir() or any(folder.iterdir()):
                break
            folder.rmdir()
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    with atomic(file) as temporary:
        shutil.copyfile(incoming(layout) / content.sha256, temporary)
        mode = (file if file.exists() else temporary).stat().st_mode & 0o666
        temporary.chmod(mode | (mode >> 2 & 0o111 if content.executable else 0))


def sync_lock(layout: Layout, wait_s: float) -> FileLock:
    """One push or pull at a time."""
    return FileLock(layout.remote / "sync.lock", timeout=wait_s)


def finish_pull(layout: Layout) -> None:
    """Finishes a killed pull, or undoes it if its tables never became current. Needs `sync_lock`."""
    if layout.pull_plan.exists():
        if draft(layout).exists():
            layout.pull_plan.unlink()
        else:
            Plan.model_validate_json(layout.pull_plan.read_bytes()).carry_out(layout)
    shutil.rmtree(draft(layout), ignore_errors=True)


def finish_killed_pull(layout: Layout) -> None:
    """For any writer. One that still runs finishes by itself."""
    try:
        with sync_lock(layout, 0):
            finish_pull(layout)
            shutil.rmtree(incoming(layout), ignore_errors=True)
    except Timeout:
        return
