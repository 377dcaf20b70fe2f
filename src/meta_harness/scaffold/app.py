"""The settings for a user's app or prompt, from what its files say. Nothing of it is imported or run."""

import ast
import os
import re
import shlex
import shutil
import symtable
import warnings
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self

import tomli_w

from meta_harness.core.config.search import SandboxConfig
from meta_harness.core.config.task import AppConfig, ReadingConfig
from meta_harness.core.text import some
from meta_harness.errors import InputError
from meta_harness.harness.labels import normalize
from meta_harness.inputs.app import Snapshot, read_app
from meta_harness.inputs.datasets.columns import choose_columns, input_names, is_label_name, is_positional
from meta_harness.inputs.datasets.read import read_table
from meta_harness.inputs.datasets.table import Table
from meta_harness.records import Tree
from meta_harness.scaffold.app_models import model_tables

SHARES = {"search": 0.35, "test": 0.45}
"""An app does not learn, so train is only the fifth that worked examples are drawn from."""

# The braces of LaTeX, as in `\boxed{answer}`, and of a shell's `${NAME}` are matched first, and skipped.
_FIELD = re.compile(
    r"(?:\\[a-zA-Z]+|\^|\$(?=\{[A-Z]))(?:\{+[^{}]*\}+)+|\{\{ *([^{}\n]+?) *\}\}|\{([^{}\n]+)\}"
)
_TEST = re.compile(r"(?:^|/)(?:test_[^/]*|[^/]*_test|conftest)\.py$")
_ID = re.compile(r"id|uu?id|index|idx|unnamed:? \d+")

_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class NewApp:
    """An app that was found to be whole. The `root` of its settings is absolute."""

    config: AppConfig
    tree: Tree
    function: _Function | None
    """The entry, where its module defines it plainly."""

    @classmethod
    def of(
        cls,
        workspace: Path,
        data: Collection[Path],
        *,
        app: Path | None = None,
        prompt: Path | None = None,
        entry: str | None = None,
        command: str | None = None,
        python: str | None = None,
        check: str | None = None,
    ) -> Self:
        """From the options of `init`. Raises InputError where the app could not run."""
        if prompt and (app or entry or command or python or check):
            raise InputError("--prompt is the whole app. Leave out --app and the options that go with it.")
        if prompt and not prompt.is_file():
            raise InputError(f"The prompt {prompt} is not a file. Check the path.")
        if not prompt and (app is None or bool(entry) == bool(command)):
            raise InputError("Give --app ROOT with one of --entry MODULE:FUNCTION and --command COMMAND.")
        root = app.resolve() if app else Path(prompt or "").resolve().parent
        if not root.is_dir():
            raise InputError(f"{app} is not a folder. Give the app's repository or folder as --app.")
        inside = {file.resolve().relative_to(root) for file in data if root in file.resolve().parents}
        config = AppConfig(
            root=str(root),
            entry=entry and _entry_name(entry),
            command=_words("--command", command),
            prompt=prompt.resolve().name if prompt else None,
            python=python and _interpreter(python),
            check=_words("--check", check),
            exclude=() if prompt else tuple(sorted(map(_only, inside))),
        )
        found = read_app(config, workspace.resolve(), (), ())
        # An environment's program is found without the tree.
        is_installed = config.command and ((root / config.command[0]).parent.parent / "pyvenv.cfg").exists()
        _require_files(config.command[1:] if is_installed else config.command, root, found)
        return cls(config, found.tree, _find_entry(config.entry, root, found) if config.entry else None)

    def with_inputs(self, path: Path, reading: ReadingConfig) -> ReadingConfig:
        """The settings with the input columns that the app takes, where its files show which."""
        table = read_table(path, reading)
        names = [column.name.strip() for column in table.columns if column.name.strip()]
        if not names or is_positional(names[0]):
            return reading
        labels = [reading.label] if reading.label else [name for name in names if is_label_name(name)]
        given = input_names(reading)
        if self.config.prompt:
            inputs = self._fields(path, names, given, reading.label)
        else:
            label = normalize(labels[0]) if len(labels) == 1 else None
            others = [name for name in names if normalize(name) != label]
            inputs = self._parameters(path, given or others, is_given=bool(given)) or given
            if not inputs and label and not self._takes_text(path, table, reading):
                plain = [name for name in others if not _ID.fullmatch(normalize(name))]
                inputs = plain if len(plain) == 1 and not self._takes_object() else others
        return reading.model_copy(update={"input": tuple(inputs)}) if inputs else reading

    def _fields(
        self, path: Path, columns: list[str], given: Sequence[str], label: str | None
    ) -> Sequence[str]:
        name = self.config.prompt or ""
        if (text := self.tree.text(name)) is None:
            raise InputError(f"The prompt {name} is not UTF-8 text. Save it as that.")
        known = {normalize(column) for column in given or columns}
        found = dict.fromkeys(filter(None, (match[1] or match[2] for match in _FIELD.finditer(text))))
        fields = [each for each in found if normalize(each) in known and re.fullmatch(r"\w[^\"']*", each)]
        for field in found:
            if (
                field not in fields
                and field.isidentifier()
                and (field != "input" or len(fields or given) > 1)
            ):
                raise InputError(
                    f"{name} has the field {{{field}}}, but {'--input names' if given else f'{path} has'} no "
                    f"such column. The columns: {', '.join(given or columns)}. Rename the field or the "
                    "column; if it is no field, write it without braces."
                )
        answers = [label] if label else [column for column in columns if is_label_name(column)]
        if len(answers) == 1 and normalize(answers[0]) in map(normalize, fields):
            raise InputError(
                f"{name} has a field for the label, {answers[0]!r}, which would give the answer away. "
                "Remove the field, or name another column as --label."
            )
        spelt = {normalize(field): field for field in fields}
        return [spelt.get(normalize(column), column) for column in given] or fields

    def _parameters(self, path: Path, columns: Sequence[str], *, is_given: bool) -> Sequence[str]:
        """The entry's parameters that are columns, if all that it requires are."""
        if self.function is None:
            return ()
        required, optional = _signature(self.function)
        known = {normalize(column) for column in columns}
        missing = [name for name in required if normalize(name) not in known]
        if len(required) > 1 and missing:
            raise InputError(
                f"{self.config.entry} requires `{missing[0]}`, which is no input column of {path} "
                f"({', '.join(columns)}). An entry takes one input, or a parameter for each column. "
                "Write a function that does, and have it call this one."
            )
        taken = [name for name in (*required, *optional) if normalize(name) in known]
        if is_given and len(taken) < len(columns):
            if len(required) > 1:
                raise InputError(f"{self.config.entry} takes only {', '.join(taken)}. Mend --input.")
            return ()
        return (
            () if missing or (len(taken) == 1 and len(columns) > 1 and self._keys_read() & known) else taken
        )

    def _takes_text(self, path: Path, table: Table, reading: ReadingConfig) -> bool:
        """Whether to leave the choice of one column to the reader, as for a harness."""
        if self.config.command or self._takes_object():
            return False
        try:
            choose_columns(path, table.columns, reading)
        except InputError:
            return self._annotation() == "str"
        return True

    def _takes_object(self) -> bool:
        return bool(self._keys_read() or re.match(r"(?:\w+\.)?(?:[dD]ict|Mapping)\b", self._annotation()))

    def _first_parameter(self) -> ast.arg | None:
        given = self.function.args.posonlyargs + self.function.args.args if self.function else []
        return given[0] if given else None

    def _annotation(self) -> str:
        first = self._first_parameter()
        return ast.unparse(first.annotation) if first and first.annotation else ""

    def _keys_read(self) -> set[str]:
        """As in `row["amount"]` or `row.get("note")`."""
        first = self._first_parameter()
        if not (self.function and first):
            return set()
        keys = re.findall(rf"""\b{first.arg}(?:\[|\.get\()["'](.+?)["']""", ast.unparse(self.function))
        return set(map(normalize, keys))

    def table(self, workspace: Path, *, hosts: bool = True) -> tuple[str, list[str]]:
        """The `[app]` table, and notes."""
        values = self.config.model_dump(exclude_defaults=True, exclude={"check"})
        for key in {"root", "python"} & values.keys():
            values[key] = _from(workspace.resolve(), values[key])
        if self.config.prompt:
            return (
                f"[app]\n# The prompt is only read. `export patch` gives a better one.\n{_lines(values)}",
                [],
            )
        check, notes = self.config.check or _sure_check(self.tree), []
        if not self.config.check:
            notes.append(
                f"Every proposal must pass `{shlex.join(check)}`. To change that, set `check` under [app]."
                if check
                else "To have every proposal pass the app's tests, set `check` under [app]."
            )
        text = f"""\
[app]
# Your app, as it is at the start of each run, is the seed `baseline`. Only `export branch` writes to it.
{_lines(values)}\
# What every proposal must pass, in the sandbox.
{"" if check else "# "}{_lines({"check": check or ("pytest", "-q")})}\
# What a proposal may change. Default: source and prompts, but no tests, dependency files, data or dotfiles.
# editable = ["prompts/*"]
"""
        text += '# Services of its own that the app may reach.\n# hosts = ["localhost:5432"]\n' * hosts
        return text + self._sandbox(workspace), notes

    def _sandbox(self, workspace: Path) -> str:
        """A `[sandbox]` table, if the default image's Python is not one that the app runs on."""
        from meta_harness.runtime.dependencies import Dependencies
        from meta_harness.runtime.environment import reason_for_local

        if reason_for_local(self.config, SandboxConfig(), workspace):
            return ""
        minor = Dependencies(self.config, self.tree, testing=False).python_minor
        setting = f'image = "python:3.{minor}-slim"' if minor > 11 else 'kind = "local"'
        return "" if minor == 11 else f"\n[sandbox]\n# The app needs Python 3.{minor}.\n{setting}\n"

    def models(self, default: dict[str, Any]) -> tuple[list[dict[str, Any]], list[str]]:
        return ([default], []) if self.config.prompt else model_tables(self.tree, default)


def _entry_name(entry: str) -> str:
    """Takes a file's path for the module too."""
    module, _, function = entry.rpartition(":")
    module = module.removeprefix("./").removesuffix(".py").replace("/", ".")
    if not re.fullmatch(r"\w+(?:\.\w+)*:\w+(?:\.\w+)*", name := f"{module}:{function}"):
        raise InputError(f"--entry is MODULE:FUNCTION, such as bot.triage:classify, and not {entry!r}.")
    return name


def _words(option: str, command: str | None) -> tuple[str, ...]:
    try:
        words = shlex.split(command or "")
    except ValueError as error:
        raise InputError(f"{option} cannot be read: {error}.") from None
    if command and (not words or {"&&", "||", "|", ";", "<", ">"} & set(words)):
        raise InputError(f"{option} is one program and its arguments. For more, write `sh -c '…'`.")
    return tuple(words)


def _interpreter(python: str) -> str:
    if not (path := shutil.which(os.path.expanduser(python))):
        raise InputError(f"--python {python} is no program. Give an interpreter, such as .venv/bin/python.")
    # Not resolved: a virtual environment's interpreter is a link to one that lacks its packages.
    return os.path.abspath(path)


def _only(path: Path) -> str:
    """The pattern that matches this path alone."""
    return "/" + re.sub(r"[\\*?\[\]]", r"\\\g<0>", path.as_posix())


def _from(workspace: Path, path: str) -> str:
    """Relative where the two are near, and likely to be moved together."""
    relative = os.path.relpath(path, workspace)
    return (
        path if relative.startswith("../../../") or os.path.commonpath([workspace, path]) == "/" else relative
    )


def _lines(values: dict[str, Any]) -> str:
    """TOML with each list on one line."""
    text = tomli_w.dumps(values)
    return text.replace("[\n    ", "[").replace(",\n    ", ", ").replace(",\n]", "]")


def _require_files(paths: Iterable[str], root: Path, found: Snapshot) -> None:
    for path in map(os.path.normpath, paths):
        is_own = not path.startswith(("/", "../", "node_modules/")) and os.path.isfile(root / path)
        if is_own and path not in found.tree.files:
            raise InputError("\n".join([f"The app needs {path}, which no trial would have.", *found.notes]))


def _find_entry(entry: str, root: Path, found: Snapshot) -> _Function | None:
    module, _, attributes = entry.partition(":")
    name, tree = attributes.partition(".")[0], found.tree
    files = [module.replace(".", "/") + ending for ending in (".py", "/__init__.py")]
    paths = [path for path in tree.files if any(f"/{path}".endswith(f"/{file}") for file in files)]
    if not paths:
        _require_files([*files, *(f"src/{file}" for file in files)], root, found)
        sources = (path.removeprefix("src/") for path in tree.files if path.endswith(".py"))
        modules = [path[:-3].removesuffix("/__init__").replace("/", ".") for path in sources]
        likely = get_close_matches(module, modules) or modules
        hint = f"Try {some(likely)}." if likely else "For a program in another language, give --command."
        raise InputError(f"{root} has no module `{module}`. {hint}")
    path = min(paths, key=len)
    try:
        with warnings.catch_warnings(action="ignore"):
            syntax = ast.parse(tree.read(path))
            symbols = symtable.symtable(ast.unparse(syntax), path, "exec").get_symbols()
    except (SyntaxError, ValueError, RecursionError):
        return None  # The app's own Python may be newer than this one.
    bound = {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    functions = {node.name: node for node in syntax.body if isinstance(node, _Function)}
    has_star = any(isinstance(node, ast.alias) and node.name == "*" for node in ast.walk(syntax))
    if name not in bound and not has_star and "__getattr__" not in bound:
        likely = get_close_matches(name, functions) or list(functions)
        raise InputError(
            f"{path} has no function `{name}`. {f'Try {some(likely)}.' if likely else ''}".strip()
        )
    function = functions.get(attributes)
    # A decorator may give it other parameters.
    if function is None or function.decorator_list:
        return None
    if not (any(_signature(function)) or function.args.vararg):
        raise InputError(f"{entry} has no parameter. An entry takes the input, and returns the result.")
    return function


def _signature(function: _Function) -> tuple[list[str], list[str]]:
    """The required parameters, and the optional ones."""
    given = function.args
    positional = [each.arg for each in given.posonlyargs + given.args]
    required = positional[: len(positional) - len(given.defaults)]
    required += [
        each.arg for each, value in zip(given.kwonlyargs, given.kw_defaults, strict=True) if not value
    ]
    names = [*positional, *(each.arg for each in given.kwonlyargs)]
    return required, [name for name in names if name not in required]


def _sure_check(tree: Tree) -> tuple[str, ...]:
    """pytest, if the app configures it and depends on it, and its tests name no key, host or recording."""
    settings = tree.text("pyproject.toml") or "" if "pyproject.toml" in tree.files else ""
    tests = [tree.read(path) for path in tree.files if _TEST.search(path)]
    is_declared = "[tool.pytest" in settings and re.search(r"""["']pytest["'<>=~ ]""", settings)
    needs_more = re.compile(rb"API_KEY|https?://|localhost|vcr|docker|dotenv")
    return ("pytest", "-q") if is_declared and tests and not any(map(needs_more.search, tests)) else ()
