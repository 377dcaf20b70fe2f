"""What an app's files say that it needs, and what uv is given to install that.

The files are read as data. Nothing of the app is built or run here, since a proposal may have changed it.
"""

import configparser
import posixpath
import re
import tempfile
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from meta_harness.core.config.task import AppConfig
from meta_harness.errors import InputError
from meta_harness.inputs.app_files import is_editable
from meta_harness.records import Tree
from meta_harness.runtime.installer import uv_failure
from meta_harness.runtime.project_formats import (
    direct_requirement,
    from_poetry,
    from_setup_cfg,
    from_setup_py,
    poetry_pins,
)

OTHER_WAY = "Or set `[app] python` to an interpreter that has the app's dependencies."

_LOCKS = ("uv.lock", "pylock.toml", "poetry.lock")
_LISTS = ("requirements.txt", "requirements/base.txt", "requirements/prod.txt", "requirements.in")
_PROJECTS = ("pyproject.toml", "setup.cfg", "setup.py")
_TEST_GROUPS = ("dev", "test", "tests", "testing")
_TEST_LISTS = ("requirements-{}.txt", "requirements_{}.txt", "{}-requirements.txt", "requirements/{}.txt")
_INCLUDE = re.compile(r"(-r|-c|--requirement|--constraint)[\s=]*(\S+)")
_FOLDER = re.compile(r"(?:(?:-e|--editable)[\s=]*(?!\S*\+)|(?=\.))(?:file:)?([^\s\[;]+)(?:\[(.*)\])?.*")
_VERSION = re.compile(r"""^(?:__version__\b.*?=|Version:)\s*["']?(\d[\w.+!-]*)""", re.MULTILINE)
_VERSION_FILES = ("PKG-INFO", "__init__.py", "__version__.py", "__about__.py", "_version.py", "version.py")


@contextmanager
def _well_formed() -> Iterator[None]:
    try:
        yield
    except (TypeError, KeyError, AttributeError) as error:
        raise InputError(
            f"The app's dependencies are not as their format has it ({error!r}). Mend its files. {OTHER_WAY}"
        ) from error


@dataclass
class Dependencies:
    """Those of one tree. With `testing`, also those of its tests. Raises InputError for a faulty file."""

    app: AppConfig
    tree: Tree
    testing: bool
    sources: list[str] = field(default_factory=list)
    """The files that name them."""
    roots: list[str] = field(default_factory=list)
    """The folders of the tree that hold packages, which are imported from there and not installed."""
    _folders: list[str] = field(default_factory=list)
    _lines: list[str] = field(default_factory=list)
    _constraints: list[str] = field(default_factory=list)
    _files: dict[str, str] = field(default_factory=dict)
    _arguments: list[str] = field(default_factory=list)

    @_well_formed()
    def __post_init__(self) -> None:
        self._folder = self._project_folder()
        self._groups = _TEST_GROUPS if self.testing else ()
        self.project = self._project(self._folder)
        self._add_root(self._folder)

    @_well_formed()
    def read(self) -> None:
        """Takes a lock if there is one, and otherwise what the project and its requirements files list."""
        folder = self._folder
        for path in _below(folder, "pyproject.toml", "uv.toml"):
            if path in self.tree.files:
                self._files[posixpath.basename(path)] = self._text(path)
        if f"{folder}uv.lock" in self.tree.files:
            self._read_uv_lock()
        elif f"{folder}pylock.toml" in self.tree.files:
            self.sources.append(f"{folder}pylock.toml")
            self._read_pylock(self._toml(self.sources[0]))
        elif any(path.endswith(".py") for path in self.tree.files):
            self._read_lists()
        elif self.app.command and "package.json" not in self.tree.files:
            # The app may be only the settings of a program that a package installs.
            self._read_lists()

    @property
    def identity(self) -> object:
        return self._files, self._lines, self._constraints, self._arguments

    @property
    def pythons(self) -> SpecifierSet:
        try:
            return SpecifierSet(str(self.project.get("requires-python", "")))
        except InvalidSpecifier as error:
            raise InputError(f"The app's `requires-python` is faulty: {error}. Mend it.") from None

    @property
    def python_minor(self) -> int:
        """The N of the Python 3.N that it allows, and that is nearest to the default image's."""
        minors = (*range(11, 30), 10, 9, 8)
        return next((n for n in minors if f"3.{n}.0" in self.pythons or f"3.{n}.99" in self.pythons), 11)

    def are_among(self, installed: Mapping[str, str], markers: dict[str, str]) -> bool:
        """Whether these versions, by canonical name, leave nothing to install."""
        try:
            wanted = [Requirement(line.split(" --hash")[0]) for line in self._lines if line[0] != "-"]
            return all(
                (name := canonicalize_name(each.name)) in installed
                and each.specifier.contains(installed[name], prereleases=True)
                for each in wanted
                if not each.marker or each.marker.evaluate(markers)
            )
        except (ValueError, KeyError):
            return False

    def install(self, target: Path, options: Sequence[str], pins: str) -> None:
        """`options` tell uv which interpreter the packages are for. `pins` hold where no lock does."""
        files = self._files | {"requirements.txt": "\n".join(self._lines)}
        files["constraints.txt"] = "\n".join([*self._constraints, pins])
        with tempfile.TemporaryDirectory(prefix="meta-harness-") as name:
            folder = Path(name)
            for path, text in files.items():
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_text(text, encoding="utf-8")
            for path in self.tree.files:
                if (
                    path.endswith(".whl")
                    and path.startswith(self._folder)
                    and not is_editable(self.app, path)
                ):
                    wheel = folder / path.removeprefix(self._folder)
                    wheel.parent.mkdir(parents=True, exist_ok=True)
                    wheel.write_bytes(self.tree.read(path))
            wanted = ["-r", "requirements.txt", "-c", "constraints.txt"]
            if "uv.lock" in files:
                export = ["export", "--frozen", "--no-emit-local", "--no-default-groups", "-o", "pylock.toml"]
                self._uv(folder, *export, *self._arguments)
            if (lock := folder / "pylock.toml").exists():
                # uv would hold it against the interpreter that it runs, and not against the image's.
                lock.write_text(re.sub(r"(?m)^requires-python *=.*", "", lock.read_text("utf-8")), "utf-8")
                wanted = ["-r", lock.name, *(() if "uv.lock" in files else self._arguments)]
            self._uv(folder, "pip", "install", "--quiet", "--target", str(target), *options, *wanted)
        # An address may hold a token.
        for record in target.glob("*.dist-info/direct_url.json"):
            record.unlink()

    @_well_formed()
    def metadata(self) -> dict[str, dict[str, str]]:
        """For each project of the tree, what `importlib.metadata` would find if it were installed."""
        projects = (self._project(folder) for folder in self._folders)
        return {canonicalize_name(each["name"]): self._record(each) for each in projects if "name" in each}

    def _record(self, project: dict[str, Any]) -> dict[str, str]:
        name, version = project["name"], project.get("version") or self._version()
        groups = project.get("entry-points", {}) | {"console_scripts": project.get("scripts", {})}
        lines = [
            line
            for group, points in groups.items()
            for line in (
                f"[{group}]",
                *(f"{key} = {to}" for key, to in points.items() if isinstance(to, str)),
            )
        ]
        folder = re.sub(r"\W+", "_", name) + "-" + re.sub(r"[^\w.+]", "_", str(version)) + ".dist-info"
        return {
            f"{folder}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
            f"{folder}/entry_points.txt": "\n".join(lines),
        }

    def _version(self) -> str:
        paths = [path for path in self.tree.files if posixpath.basename(path) in _VERSION_FILES]
        for path in sorted(paths, key=lambda path: path.count("/"))[:20]:
            if match := _VERSION.search(self.tree.text(path) or ""):
                return match[1]
        return "0.0.0"

    def _uv(self, folder: Path, *arguments: str) -> None:
        if said := uv_failure(arguments, folder):
            raise InputError(
                f"The app's dependencies could not be installed from {', '.join(self.sources)}:\n{said}\n"
                f"Mend that, and run again. {OTHER_WAY}"
            )

    def _project_folder(self) -> str:
        """The nearest folder above the app's program that has a lock, or else that names dependencies."""
        module = (self.app.entry or "").partition(":")[0].replace(".", "/")
        endings = (
            f"/{module}.py",
            f"/{module}/__init__.py",
            *(f"/{posixpath.normpath(w)}" for w in self.app.command),
        )
        program = min((path for path in self.tree.files if f"/{path}".endswith(endings)), key=len, default="")
        folders = [program[: at + 1] for at in reversed(range(len(program))) if program[at] == "/"]
        for names in (_LOCKS, _LISTS + _PROJECTS):
            for folder in (*folders, ""):
                if any(
                    path in self.tree.files and not is_editable(self.app, path)
                    for path in _below(folder, *names)
                ):
                    return folder
        return ""

    def _text(self, path: str) -> str:
        if path not in self.tree.files:
            raise InputError(f"The app's dependencies need {path}, which is not among its files. {OTHER_WAY}")
        if is_editable(self.app, path):
            raise InputError(
                f"{path} names dependencies, so no proposal may change it. Leave it out of `[app] editable`."
            )
        data = self.tree.read(path)
        # PowerShell writes `pip freeze > requirements.txt` as UTF-16.
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")

    def _toml(self, path: str) -> dict[str, Any]:
        try:
            return tomllib.loads(self._text(path)) if path in self.tree.files else {}
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"The app's {path} is not valid TOML: {error}. Mend it.") from None

    def _project(self, folder: str) -> dict[str, Any]:
        """The `[project]` table, filled in from what Poetry and setuptools write in its place."""
        whole = self._toml(f"{folder}pyproject.toml")
        tool = whole.get("tool", {})
        project: dict[str, Any] = {"source": f"{folder}pyproject.toml", "groups": {}}
        if poetry := tool.get("poetry"):
            project |= from_poetry(poetry)
        for path, parse in zip(
            _below(folder, "setup.cfg", "setup.py"), (from_setup_cfg, from_setup_py), strict=True
        ):
            if path in self.tree.files and "project" not in whole and not is_editable(self.app, path):
                with suppress(SyntaxError, ValueError, configparser.Error):
                    if found := {key: value for key, value in parse(self._text(path)).items() if value}:
                        project |= found | {"source": path}
        project["groups"] |= whole.get("dependency-groups", {})
        if older := tool.get("uv", {}).get("dev-dependencies"):
            project["groups"]["dev"] = [*project["groups"].get("dev", ()), *older]
        return project | dict(whole.get("project", {}))

    def _add_root(self, folder: str) -> None:
        self._folders.append(folder)
        has_src = f"{folder}src/__init__.py" not in self.tree.files and any(
            path.startswith(f"{folder}src/") for path in self.tree.files
        )
        self.roots += [
            root for root in (folder.rstrip("/"), *[f"{folder}src"] * has_src) if root not in self.roots
        ]

    def _local(self, path: str) -> str:
        """Adds a dependency that is a folder. Returns it as a prefix of the tree's paths."""
        folder = f"{posixpath.normpath(posixpath.join(self._folder, path))}/".removeprefix("./")
        if not any(file in self.tree.files for file in _below(folder, *_PROJECTS)):
            raise InputError(
                f"The app depends on {path}, which is no project among its files. "
                f"Set `[app] root` to a folder that holds both. {OTHER_WAY}"
            )
        self._add_root(folder)
        return folder

    def _member(self, name: str) -> str:
        """Adds a member of a uv workspace. An index's package of the same name would be someone else's."""
        for path in self.tree.files:
            if posixpath.basename(path) == "pyproject.toml":
                folder = path.removesuffix("pyproject.toml")
                if canonicalize_name(self._project(folder).get("name", "")) == canonicalize_name(name):
                    self._add_root(folder)
                    return folder
        raise InputError(
            f"The app depends on {name} from its uv workspace. Set `[app] root` to that. {OTHER_WAY}"
        )

    def _read_uv_lock(self) -> None:
        self.sources.append(path := f"{self._folder}uv.lock")
        self._files["uv.lock"] = self._text(path)
        lock = self._toml(path)
        packages = lock.get("package", ())
        own = []
        for package in packages:
            source = package["source"]
            if where := source.get("editable") or source.get("directory") or source.get("virtual"):
                own.append(package)
                member = f"{self._local(where)}pyproject.toml"
                if member in self.tree.files and member.startswith(self._folder):
                    self._files[member.removeprefix(self._folder)] = self._text(member)
        self._arguments = ["--all-packages"] * ("members" in lock.get("manifest", ()))
        self._arguments += self._selected(
            self.project["groups"], self.project.get("optional-dependencies", ())
        )
        # These lines only tell whether there is anything to install. uv reads the lock itself.
        pins = {each["name"]: f"=={each['version']}" for each in packages if "registry" in each["source"]}
        for package in own:
            extras = package.get("optional-dependencies", {}) | package.get("dev-dependencies", {})
            wanted = [each for group in self._groups for each in extras.get(group, ())]
            self._lines += [
                each["name"]
                + pins.get(each["name"], "")
                + (f"; {each['marker']}" if "marker" in each else "")
                for each in (*package.get("dependencies", ()), *wanted)
                if all(each["name"] != member["name"] for member in own)
            ]

    def _read_pylock(self, lock: dict[str, Any]) -> None:
        packages = []
        for package in lock.get("packages", ()):
            if "directory" in package:
                self._local(package["directory"]["path"])
                continue
            packages.append(package)
            pin = f"=={package['version']}" if "version" in package else ""
            self._lines.append(
                package["name"] + pin + (f"; {package['marker']}" if "marker" in package else "")
            )
        self._files["pylock.toml"] = tomli_w.dumps(lock | {"packages": packages})
        self._arguments = self._selected(lock.get("dependency-groups", ()), lock.get("extras", ()))

    def _selected(self, groups: Iterable[str], extras: Iterable[str]) -> list[str]:
        offered = (("--group", groups), ("--extra", extras))
        return [f"{flag}={name}" for flag, names in offered for name in names if name in self._groups]

    def _read_lists(self) -> None:
        folder = self._folder
        self._add_project(folder, self._groups, set())
        lists = [path for path in _below(folder, *_LISTS) if path in self.tree.files][:1]
        lists += [folder + name.format(group) for name in _TEST_LISTS for group in self._groups]
        self.sources += [self.project["source"]] * bool(self._lines)
        for path in lists:
            if path in self.tree.files:
                self._add_list(path, self._lines)
        if locked := self._toml(f"{folder}poetry.lock").get("package"):
            self.sources.insert(0, f"{folder}poetry.lock")
            self._constraints += poetry_pins(locked)
        # Many projects leave it to whoever runs their tests.
        if self.testing and "pytest" in map(posixpath.basename, self.app.check):
            self._lines.append("pytest")
            self.sources = self.sources or ["`[app] check`"]

    def _add_list(self, path: str, into: list[str]) -> None:
        if path in self.sources:
            return
        self.sources.append(path)
        for text in re.sub(r"\\\r?\n", " ", self._text(path)).splitlines():
            line = re.sub(r"(^|\s)#.*", "", text).strip()
            if (match := _INCLUDE.fullmatch(line)) and "://" not in line:
                other = posixpath.normpath(posixpath.join(posixpath.dirname(path), match[2]))
                self._add_list(other, self._constraints if match[1] in ("-c", "--constraint") else into)
            elif line:
                self._add_line(line, into, set())

    def _add_line(self, line: str, into: list[str], seen: set[tuple[str, str]]) -> None:
        if (match := _FOLDER.fullmatch(line)) and not match[1].endswith(".whl"):
            self._add_project(self._local(match[1]), re.findall(r"[\w.-]+", match[2] or ""), seen)
        else:
            into.append(re.sub(r"^(-e|--editable)[\s=]*", "", line))

    def _add_project(self, folder: str, extras: Iterable[str], seen: set[tuple[str, str]]) -> None:
        """Adds what a project of the tree requires, with these extras and groups."""
        project = self._project(folder)
        sources = self._toml(f"{folder}pyproject.toml").get("tool", {}).get("uv", {}).get("sources", {})
        optional = project.get("optional-dependencies", {}) | {"": project.get("dependencies", ())}
        for name in ("", *extras):
            if (folder, name) in seen:
                continue
            seen.add((folder, name))
            for line in (*optional.get(name, ()), *project["groups"].get(name, ())):
                if isinstance(line, dict):
                    self._add_project(folder, [line["include-group"]], seen)
                    continue
                with suppress(InvalidRequirement):
                    wanted = Requirement(line)
                    if canonicalize_name(wanted.name) == canonicalize_name(project.get("name", "")):
                        self._add_project(folder, sorted(wanted.extras), seen)
                        continue
                    if isinstance(source := sources.get(wanted.name), dict):
                        if source.get("workspace"):
                            self._add_project(self._member(wanted.name), sorted(wanted.extras), seen)
                            continue
                        line = direct_requirement(wanted.name, source) or line
                if line.startswith("./"):
                    line = f"./{posixpath.relpath(folder or '.', self._folder or '.')}/{line[2:]}"
                self._add_line(line, self._lines, seen)


def _below(folder: str, *names: str) -> list[str]:
    return [folder + name for name in names]
