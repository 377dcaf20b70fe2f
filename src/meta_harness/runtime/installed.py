"""What this machine has installed for an app, outside its files. Results are stale once that changes."""

import hashlib
import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from meta_harness.core.config.task import AppConfig
from meta_harness.errors import InputError
from meta_harness.inputs.app import app_root
from meta_harness.records import digest
from meta_harness.runtime.interpreter import (
    Interpreter,
    find_python,
    on_host,
)
from meta_harness.store.layout import Layout

PYTHON_NAME = re.compile(r"python[\d.]*")


def environment_identity(app: AppConfig, workspace: Path) -> str:
    """Changes with what this machine has installed for the app. What its own files name is in its tree."""
    root = app_root(app, workspace)
    found: list[object] = []
    # An interpreter that is missing is reported when a trial needs it.
    with suppress(InputError):
        if (name := named_python(app, workspace)) and (path := find_python(name, workspace)):
            python = on_host(path)
            found += [python.release, python.installed, digests(editable_files(python, root, workspace))]
    if app.command:
        # Where npm, pnpm and Yarn record what they have installed.
        names = (".package-lock.json", ".pnpm/lock.yaml", ".yarn-state.yml", ".yarn-integrity")
        found.append(
            digests({name: path for name in names if (path := root / "node_modules" / name).is_file()})
        )
    return digest(found)


def named_python(app: AppConfig, workspace: Path) -> str | None:
    """`[app] python`, or the interpreter of the environment that `command` is a program of.

    None for an environment of another machine, such as the `.venv` that a pulled app lacks.
    """
    if app.python and Layout(workspace).remote.exists() and not find_python(app.python, workspace):
        # A bare or absolute name may be the image's.
        return app.python if "/" not in app.python or posixpath.isabs(app.python) else None
    if app.python or not app.command or "/" not in app.command[0]:
        return app.python
    program = app_root(app, workspace) / os.path.expanduser(app.command[0])
    if PYTHON_NAME.fullmatch(program.name):
        return str(program)
    return str(program.with_name("python")) if (program.parent.parent / "pyvenv.cfg").exists() else None


def editable_files(python: Interpreter, root: Path, workspace: Path) -> dict[str, Path]:
    """The modules of editable installs other than the app, without any hidden files among them."""

    def walk(name: str, path: Path) -> Iterator[tuple[str, Path]]:
        if (
            path.name.startswith(".")
            or path.name == "__pycache__"
            or path.is_symlink()
            or path in (root, workspace)
        ):
            return
        if path.is_file():
            yield name, path
        elif path.is_dir():
            for child in sorted(path.iterdir()):
                yield from walk(f"{name}/{child.name}", child)

    modules = {}
    for name, place in python.modules.items():
        suffix = "" if os.path.isdir(place) else ".py"
        modules[name.replace(".", "/") + suffix] = Path(place + suffix).resolve()
    for folder in python.folders:
        for path in sorted(Path(folder).resolve().iterdir()):
            if path.suffix == ".py" or (
                path.name.isidentifier() and ((path / "__init__.py").exists() or path.parent.name == "src")
            ):
                modules.setdefault(path.name, path)
    return dict(
        found for name, path in modules.items() if not path.is_relative_to(root) for found in walk(name, path)
    )


def digests(files: Mapping[str, Path]) -> dict[str, str]:
    return {name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in files.items()}
