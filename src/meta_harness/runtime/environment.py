"""What an app runs on: an interpreter, its dependencies, and the other programs that it starts.

Whatever their source, they are joined in a small virtual environment in the user's cache. So `python` and
the packages' programs work in either sandbox, and nothing else of the app's repository has to be readable.
"""

import json
import os
import posixpath
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from meta_harness.core.config.search import SandboxConfig
from meta_harness.core.config.task import AppConfig
from meta_harness.core.observer import Observer
from meta_harness.errors import InputError
from meta_harness.inputs.app import app_root
from meta_harness.records import Tree, digest
from meta_harness.runtime.cache import cached_folder
from meta_harness.runtime.dependencies import OTHER_WAY, Dependencies
from meta_harness.runtime.installed import PYTHON_NAME, digests, editable_files, named_python
from meta_harness.runtime.installer import run_uv
from meta_harness.runtime.interpreter import (
    Interpreter,
    console_scripts,
    find_python,
    in_image,
    on_host,
    output_of,
)
from meta_harness.sandbox import Command, Sandbox
from meta_harness.store.files import write_text
from meta_harness.store.layout import Layout

_FORKS_FROM = (3, 11)
_RUNNERS = ("uv", "poetry", "pdm", "pipenv", "hatch")
_SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"


@dataclass(frozen=True)
class Environment:
    python: tuple[str, ...]
    """The command that starts the app's interpreter in the sandbox."""
    host_python: str
    """The interpreter of the sandbox's supervisor, 3.11 or later."""
    can_fork: bool = True
    """Whether that is the app's too."""
    packages: tuple[Path, ...] = ()
    """Folders of installed packages."""
    links: Mapping[str, Path] = field(default_factory=dict)
    """What is linked into the app's folder, such as `node_modules`."""
    readable: tuple[Path, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    roots: tuple[str, ...] = ()
    """The folders of the app that hold packages."""
    command: tuple[str, ...] = ()
    """`[app] command`, or `check`, as it is run here."""
    description: str = "the model alone, since it is a prompt"
    interpreter: Interpreter | None = None
    sites: tuple[str, ...] = ()
    """The folders that `packages` leads to, as the sandbox sees them."""


def open_environment(
    app: AppConfig, workspace: Path, tree: Tree, sandbox: Sandbox, observer: Observer, testing: bool = False
) -> Environment:
    """With `testing`, the one for `check`. Blocks while dependencies are installed.

    Raises InputError if it cannot be had, which no change that a proposal may make can cause.
    """
    if app.prompt and not testing:
        return Environment((sandbox.python, "-B"), sandbox.python)
    builder = _Builder(app, workspace, tree, sandbox, testing)
    if named := named_python(app, workspace):
        builder.use(named)
    else:
        builder.install(observer)
    return builder.finish(app.check if testing else app.command)


def reason_for_local(app: AppConfig | None, config: SandboxConfig, workspace: Path) -> str | None:
    """Why the default image does not suit the app, if so."""
    if app is None or config.image != SandboxConfig().image:
        return None
    if named_python(app, workspace):
        return "the app runs on an interpreter of this machine"
    if app.command and not PYTHON_NAME.fullmatch(
        posixpath.basename(program := _without_runner(app.command)[0])
    ):
        return f"the app runs `{program}` from this machine"
    return None


class _Builder:
    _python: Interpreter
    _origin: str

    def __init__(self, app: AppConfig, workspace: Path, tree: Tree, sandbox: Sandbox, testing: bool) -> None:
        self._app, self._workspace, self._tree, self._sandbox = app, workspace, tree, sandbox
        self._root, self._is_local = app_root(app, workspace), sandbox.name == "local"
        self._dependencies = Dependencies(app, tree, testing)
        self._sites: list[str] = []
        self._installed: set[str] = set()
        self._entry_points: list[str] = []
        self._programs: dict[str, Path] = {}
        self._readable: list[Path] = []

    def use(self, name: str) -> None:
        """Takes the packages that an interpreter has."""
        path = find_python(name, self._workspace)
        is_command = "/" not in name and not (self._workspace / name).exists()
        if not self._is_local and (is_command or (path is None and posixpath.isabs(name))):
            self._python, self._origin = in_image(self._sandbox, name), "the image"
            self._take(self._python)
            return
        if path is None:
            raise InputError(
                f"There is no interpreter {name}. Mend `[app] python`, which is relative to the workspace, "
                "or remove it to have the dependencies installed from the app's files."
            )
        self._python = named = on_host(path)
        self._origin = str(path)
        if self._is_local:
            programs = Path(named.programs)
            # One by one, since people keep keys in `activate`, which is not executable.
            if programs.is_dir() and str(programs) not in _SYSTEM_PATH.split(":"):
                self._programs |= {p.name: p for p in programs.iterdir() if p.is_file() and shutil.which(p)}
        elif (image := in_image(self._sandbox, self._sandbox.python)).abi == named.abi:
            self._python = image
            # conda's packages link to libraries beside its Python.
            if (Path(named.library).parents[1] / "conda-meta").is_dir():
                self._readable.append(Path(named.library).parent)
        else:
            raise InputError(
                f"The packages of {path} are for {named.abi}, and the image's Python is {image.abi}. Remove "
                '`[app] python` to have them installed for the image, or set kind = "local" in [sandbox].'
            )
        self._take(named)
        self._readable += map(Path, named.sites)
        self._take_editable(named)

    def install(self, observer: Observer) -> None:
        """Installs what the app's files name, unless the image has it all."""
        dependencies = self._dependencies
        dependencies.read()
        self._python = python = self._suitable_python()
        self._origin = ", ".join(dependencies.sources)
        installed = {} if self._is_local else python.installed
        if dependencies.are_among(installed, python.markers):
            self._origin = self._origin and "the image"
        else:
            folder = self._packages(observer)
            self._sites.append(str(folder))
            self._readable.append(folder)
            self._entry_points += [
                path.read_text("utf-8") for path in sorted(folder.glob("*/entry_points.txt"))
            ]
            self._programs |= {path.name: path for path in folder.glob("bin/*")}
        if not self._is_local:
            self._take(python)

    def finish(self, given: Sequence[str]) -> Environment:
        python, dependencies = self._python, self._dependencies
        records = dependencies.metadata()
        points = [*self._entry_points, *(text for record in records.values() for text in record.values())]
        scripts = {name: target for text in points for name, target in console_scripts(text).items()}
        own = {
            path: text for name in records.keys() - self._installed for path, text in records[name].items()
        }
        links = self._node_modules()
        command = self._command(given, {*scripts, *self._programs}, links)
        programs = {
            name: path
            for name, path in sorted(self._programs.items())
            if name not in scripts and not PYTHON_NAME.fullmatch(name)
        }
        site = "lib/python{}.{}{}/site-packages".format(*python.version[:2], "t" * ("t-" in python.abi))
        home = posixpath.dirname(python.executable)
        files = {
            "pyvenv.cfg": f"home = {home}\ninclude-system-site-packages = false\n",
            f"{site}/app.pth": "".join(f"import site; site.addsitedir({each!a})\n" for each in self._sites),
            **{f"{site}/{name}": text for name, text in sorted(own.items())},
            **{
                f"bin/{name}": _script(*target)
                for name, target in scripts.items()
                if not PYTHON_NAME.fullmatch(name)
            },
        }
        targets = {name: str(path) for name, path in programs.items()}
        targets |= dict.fromkeys(
            ("python", "python3", "python{}.{}".format(*python.version)), python.executable
        )
        folder = cached_folder(
            f"venv-{digest(files, targets)}", lambda target: _write(target, files, targets)
        )
        readable = [folder, *self._readable, *links.values()]
        if self._is_local:
            readable += [*python.files, *programs.values()]
        path = [f"{folder}/bin", *(f"{modules}/.bin" for modules in links.values())]
        can_fork = python.version >= _FORKS_FROM
        packages = f"the packages of {self._origin}" if self._origin else "no packages"
        description = f"Python {python.release} with {packages}"
        if command and not PYTHON_NAME.fullmatch(command[0]):
            description = ", ".join([str(programs.get(command[0], command[0])), *links, description])
        return Environment(
            python=(f"{folder}/bin/python", "-B"),
            host_python=f"{folder}/bin/python" if can_fork else self._sandbox.python,
            can_fork=can_fork,
            packages=(folder / site,),
            links=links,
            readable=tuple(dict.fromkeys(readable)),
            variables={"PATH": ":".join([*path, _SYSTEM_PATH if self._is_local else python.path])},
            roots=tuple(dependencies.roots),
            command=command,
            description=description,
            interpreter=python,
            sites=tuple(dict.fromkeys(self._sites)),
        )

    def _take(self, python: Interpreter) -> None:
        self._sites += python.sites
        self._installed |= python.installed.keys()
        self._entry_points[:0] = python.entry_points

    def _take_editable(self, python: Interpreter) -> None:
        """Those in the app's repository become folders of the candidate. The others are copied."""
        for folder in (*map(Path, python.folders), *(Path(path).parent for path in python.modules.values())):
            if folder.resolve().is_relative_to(self._root):
                self._dependencies.roots.append("/".join(folder.resolve().relative_to(self._root).parts))
        if files := editable_files(python, self._root, self._workspace):

            def copy(target: Path) -> None:
                for name, path in files.items():
                    (target / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, target / name)

            copies = cached_folder(f"editable-{digest(digests(files))}", copy)
            self._sites.insert(0, str(copies))
            self._readable.append(copies)

    def _suitable_python(self) -> Interpreter:
        sandbox = self._sandbox
        python = on_host(sandbox.python) if self._is_local else in_image(sandbox, sandbox.python)
        wanted, minor = self._dependencies.pythons, self._dependencies.python_minor
        if python.release in wanted:
            return python
        if not self._is_local:
            image = f'image = "python:3.{minor}-slim", or ' * (minor >= _FORKS_FROM[1])
            raise InputError(
                f"The app needs Python {wanted}, and the image has {python.release}. "
                f'Set {image}kind = "local" in [sandbox].'
            )
        found = run_uv(["python", "find", "--system", "--no-project", str(wanted)], Path("/"), {})
        if found.returncode:
            raise InputError(
                f"The app needs Python {wanted}, which was not found. "
                f"Run `uv python install 3.{minor}`. {OTHER_WAY}"
            )
        return on_host(found.stdout.strip())

    def _packages(self, observer: Observer) -> Path:
        """The workspace keeps the versions that it first got, since its results belong to them."""
        python, layout = self._python, Layout(self._workspace)
        key = digest(self._dependencies.identity, python.abi, python.version[:2], python.platform)
        record = layout.environments / f"{key}.txt"
        pins = record.read_text("utf-8") if record.exists() else ""
        install = partial(self._install, pins=pins, observer=observer)
        folder = cached_folder(f"packages-{key}", install)
        names = sorted(path.stem.replace("-", "==", 1) for path in folder.glob("*.dist-info"))
        found = "".join(f"{name}\n" for name in names)
        if pins and pins != found:
            return cached_folder(f"packages-{digest(key, pins)}", install)
        # A cluster's worker has no store, and a served one may be read-only.
        if not pins and os.access(layout.store, os.W_OK):
            record.parent.mkdir(exist_ok=True)
            write_text(record, found)
        return folder

    def _install(self, target: Path, pins: str, observer: Observer) -> None:
        """With bytecode, which no trial could save."""
        python = self._python
        observer.note(f"Installing the app's dependencies from {self._origin}, for Python {python.release}.")
        if self._is_local:
            self._dependencies.install(target, ["--python", python.executable, "--compile-bytecode"], pins)
            return
        options = ["--python-version", python.release, "--python-platform", python.platform]
        self._dependencies.install(target, ["--python", sys.executable, *options], pins)
        compile_all = (python.executable, "-I", "-m", "compileall", "-qq", "-j0", str(target))
        output_of(self._sandbox, Command(compile_all, writable=(target,)))

    def _node_modules(self) -> dict[str, Path]:
        if not self._app.command:
            return {}
        names = [
            path.removesuffix("package.json")
            for path in self._tree.files
            if f"/{path}".endswith("/package.json")
        ]
        found = {f"{name}node_modules": self._root / name / "node_modules" for name in names}
        links = {name: path.resolve() for name, path in found.items() if path.is_dir()}
        if "" in names and not links and self._is_local:
            with suppress(ValueError, AttributeError):
                if json.loads(self._tree.read("package.json")).get("dependencies"):
                    raise InputError(
                        f"The app's dependencies are not installed. Run `npm ci` in {self._root}."
                    )
        return links

    def _command(self, given: Sequence[str], known: set[str], links: Mapping[str, Path]) -> tuple[str, ...]:
        """Finds its program, and a script's interpreter."""
        if not given:
            return ()
        program, *arguments = _without_runner(given)
        name, path = posixpath.basename(program), posixpath.normpath(program)
        if "package.json" in self._tree.files and self._is_local and (node := shutil.which("node")):
            self._add_program(node)
        is_relative = "/" in program and not posixpath.isabs(program)
        is_script = is_relative or (program == name and name.endswith((".sh", ".py", ".js", ".mjs")))
        if is_script and path in self._tree.files:
            program = f"./{path}"
            # A proposal may write this line, so it is given no program but one on the `PATH`.
            line = re.match(rb"#!\s*\S*/env\s+(?:-S\s+)?(\w[\w.-]*)\s", self._tree.read(path))
            if line and self._is_local and (found := shutil.which(line[1].decode())):
                self._add_program(found)
        elif PYTHON_NAME.fullmatch(name):
            program = "python"
        elif name in known:
            program = name
        elif is_script:
            pass  # A candidate that has deleted its script fails by itself.
        elif not any((modules / ".bin" / program).exists() for modules in links.values() if program == name):
            self._require(program)
            program = name if self._is_local else program
        return (program, *arguments)

    def _require(self, program: str) -> None:
        if self._is_local:
            if not (found := shutil.which(program)):
                raise InputError(f"The app runs `{program}`, which was not found. Install it, or mend [app].")
            self._add_program(found)
            return
        which = "import shutil, sys; print(shutil.which(sys.argv[1]) or '')"
        if not output_of(self._sandbox, Command((self._sandbox.python, "-c", which, program)))[0].strip():
            raise InputError(
                f"The app runs `{program}`, which is neither in the image nor among the app's dependencies. "
                'Set `image` to one that has it and Python 3.11 or later, or kind = "local", in [sandbox].'
            )

    def _add_program(self, found: str) -> None:
        name, path = os.path.basename(found), Path(found).resolve()
        if name in self._programs or PYTHON_NAME.fullmatch(name):
            return
        if name == "node":
            # A version manager's shim would need all of that manager.
            asked = subprocess.run([found, "-p", "process.execPath"], cwd="/", capture_output=True, text=True)
            path = Path(asked.stdout.strip() or path)
        self._programs[name] = path
        libraries = path.parent.parent / "lib"
        if (
            path.parent.name == "bin"
            and libraries.is_dir()
            and libraries.parent not in (Path.home(), self._root)
        ):
            self._readable.append(libraries)


def _without_runner(command: Sequence[str]) -> Sequence[str]:
    """`uv run pytest` would build an environment of its own."""
    is_wrapped = len(command) > 2 and command[0] in _RUNNERS and command[1] == "run"
    return command[2:] if is_wrapped and not command[2].startswith("-") else command


def _script(module: str, function: str) -> str:
    call = f"sys.exit(importlib.import_module({module!r}).{function}())"
    return f"#!/usr/bin/env python\nimport importlib, sys\nif __name__ == '__main__':\n    {call}\n"


def _write(folder: Path, files: Mapping[str, str], programs: Mapping[str, str]) -> None:
    (folder / "bin").mkdir()
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
        if name.startswith("bin/"):
            (folder / name).chmod(0o755)
    for name, target in programs.items():
        (folder / "bin" / name).symlink_to(target)
