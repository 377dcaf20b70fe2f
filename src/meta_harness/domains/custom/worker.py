"""The process that loads, describes and calls a workspace's scorer, tools and environment."""

import asyncio
import importlib.util
import inspect
import os
import random
import signal
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack, suppress
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from types import MethodType, ModuleType
from typing import Any, get_type_hints

import docstring_parser
import orjson
import psutil
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic_core import to_jsonable_python

from meta_harness.core.validation import problems
from meta_harness.core.worker import Channel
from meta_harness.domains.custom import Case, ToolError, read_verdict
from meta_harness.domains.custom.code import SANDBOX

MAX_RESULT_BYTES = 1_000_000
_MESSAGE_CHARS = 1000
_CLEAN_UP_S = 30

Response = dict[str, Any]
"""One of `result`; `refused`, with its `kind`; `transient`; `failed`, for this call; `fault`, for all."""

_PACKAGE = Path(__file__).resolve().parents[2]


class Functions:
    def __init__(self) -> None:
        self._modules: dict[Path, ModuleType] = {}
        self._folders: list[Path] = []
        self.reads = ReadMonitor()
        self._tools: dict[str, tuple[Callable[..., Any], type[BaseModel]]] = {}
        self._methods: set[str] = set()
        """The tools that belong to the environment."""
        self._environment: Any = None
        self._exits = AsyncExitStack()

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One for all calls, since a client made in one is bound to it. Made late, so no forks share it."""
        return asyncio.new_event_loop()

    def load(
        self,
        scorer: str | None,
        tools: list[str],
        environment: str | None,
        files: list[str],
        code: dict[str, Any],
    ) -> Response:
        """Its result is the tools' schemas. `files` are those that the functions may read."""
        descriptors = psutil.Process().num_fds()
        SANDBOX.configure(**code)
        self.reads.start(files)
        references = filter(None, (scorer, environment, *tools))
        self._folders = [Path(each.rpartition(":")[0]).resolve().parent for each in references]
        sys.path[:0] = map(str, self._folders)
        schemas, reference = [], scorer
        try:
            if scorer:
                self._scorer = self._function(scorer)
                if not _takes(self._scorer, 2):
                    raise TypeError("a scorer takes two arguments: the sample and the harness's output")
            for reference in tools:
                function, name = self._function(reference), reference.rpartition(":")[2]
                self._tools[name] = function, _arguments_model(function)
                schemas.append(_schema(name, *self._tools[name]))
            if reference := environment:
                self._class = self._function(environment)
                for name, method in _public_methods(self._class).items():
                    reference = f"{environment}.{name}"
                    if name in self._tools:
                        raise TypeError("one of [custom] tools has the same name")
                    self._tools[name] = method, _arguments_model(method)
                    self._methods.add(name)
                    schemas.append(_schema(name, *self._tools[name]))
        except BaseException as error:
            return {"fault": f"Cannot load {reference}: {self._explain(error)}"}
        return {"result": schemas, "not_forked": _shared_by_forks(descriptors) if schemas else None}

    def begin(self, case: dict[str, Any], seed: int | None) -> Response:
        """Builds the environment."""
        random.seed(seed)
        self.reads.watch_writes()
        try:
            self._environment = built = self._class(self._case(case))
            if isinstance(built, AbstractAsyncContextManager):
                self._finish(self._exits.enter_async_context(built))
            elif isinstance(built, AbstractContextManager):
                self._exits.enter_context(built)
        except (ConnectionError, TimeoutError) as error:
            return {"transient": f"Building the environment raised {self._explain(error)}"}
        except BaseException as error:
            return {"failed": f"Building the environment raised {self._explain(error)}"}
        return {"result": None}

    def end(self) -> Response:
        """Leaves the environment, once."""
        try:
            if self._environment is not None:
                self._finish(self._exits.aclose())
        except (ConnectionError, TimeoutError) as error:
            return {"transient": f"Leaving the environment raised {self._explain(error)}"}
        except BaseException as error:
            return {"failed": f"Leaving the environment raised {self._explain(error)}"}
        return {"result": None}

    def score(self, case: dict[str, Any], output: Any) -> Response:
        try:
            returned = self._finish(
                self._scorer(replace(self._case(case), environment=self._environment), output)
            )
        except BaseException as error:
            return {"failed": f"The scorer raised {self._explain(error)}"}
        try:
            return {"result": asdict(read_verdict(returned))}
        except ValueError as error:
            return {"failed": f"The scorer{_location(self._scorer)} returned {error}"}

    def tool(self, name: str, arguments: dict[str, Any]) -> Response:
        function, model = self._tools[name]
        if name in self._methods and self._environment is None:
            return {"refused": f"{name} belongs to a sample: call it in `solve`.", "kind": "bad_request"}
        try:
            if name in self._methods:
                function = getattr(self._environment, name)
            try:
                checked = model.model_validate(arguments)
            except ValidationError as error:
                return {
                    "refused": f"Bad arguments for {name}: {'; '.join(problems(error))}"[:_MESSAGE_CHARS],
                    "kind": "bad_request",
                }
            given = {
                model.model_fields[key].alias or key: getattr(checked, key)
                for key in checked.model_fields_set
            }
            result = to_jsonable_python(self._finish(function(**given)))
            size = len(orjson.dumps(result))
        except ToolError as error:
            return {"refused": str(error)[:_MESSAGE_CHARS], "kind": "tool_error"}
        except (ConnectionError, TimeoutError) as error:
            return {"transient": f"The tool {name} raised {self._explain(error)}"}
        except BaseException as error:
            return {
                "failed": f"The tool {name}{_location(function)} raised {self._explain(error)}, given "
                f"{repr(arguments)[:_MESSAGE_CHARS]}. If that is the caller's mistake, raise ToolError"
            }
        if size > MAX_RESULT_BYTES:
            return {
                "refused": f"The result is over {MAX_RESULT_BYTES:,} bytes. Ask for less.",
                "kind": "tool_error",
            }
        return {"result": result}

    def _case(self, fields: dict[str, Any]) -> Case:
        self.reads.allow(fields["files"].values())
        return Case(**fields)

    def _finish(self, returned: Any) -> Any:
        return self._loop.run_until_complete(returned) if inspect.isawaitable(returned) else returned

    def _function(self, reference: str) -> Callable[..., Any]:
        file, _, name = reference.rpartition(":")
        path = Path(file).resolve()
        if path not in self._modules:
            self._modules[path] = _import(path)
        function: Callable[..., Any] | None = getattr(self._modules[path], name, None)
        if not callable(function):
            raise LookupError(f"{file} defines no function or class `{name}`")
        return function

    def _explain(self, error: BaseException) -> str:
        """The exception, and the innermost line of the workspace's own code that led to it."""
        own = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if "site-packages" not in frame.filename
            and any(Path(frame.filename).is_relative_to(folder) for folder in self._folders)
        ]
        site = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
        return f"{type(error).__name__}: {str(error)[:_MESSAGE_CHARS]}{site}"


def _import(path: Path) -> ModuleType:
    """Under its own name where that is free, so that a file which another imports runs once."""
    loaded = sys.modules.get(path.stem)
    if loaded and getattr(loaded, "__file__", None) == str(path):
        return loaded
    spec = importlib.util.spec_from_file_location(f"workspace_{path.stem}" if loaded else path.stem, path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _public_methods(kind: Any) -> dict[str, Callable[..., Any]]:
    """In the order of their source, and bound to a stand-in, so that no signature has `self`."""
    if not (inspect.isclass(kind) and _takes(kind, 1)):
        raise TypeError("an environment is a class whose `__init__` takes one argument, the sample")
    methods: dict[str, Callable[..., Any]] = {}
    for name in (name for base in kind.__mro__ for name in vars(base) if not name.startswith("_")):
        member = inspect.getattr_static(kind, name)
        if isinstance(member, staticmethod | classmethod):
            methods[name] = getattr(kind, name)
        elif callable(member) and inspect.isfunction(inspect.unwrap(member)):
            methods[name] = MethodType(member, object())
    if not methods:
        raise TypeError("it has no public method, so a candidate would have no tool")
    return methods


def _shared_by_forks(descriptors_before: int) -> str | None:
    """What the imports did that makes a fork of this process unsafe, if anything."""
    process = psutil.Process()
    if process.num_fds() > descriptors_before:
        return "open files or connections"
    if process.children():
        return "start processes"
    # OpenBLAS stops its threads for a fork, so only those that outlast one count.
    with suppress(ChildProcessError):
        os.waitpid(os.fork() or os._exit(0), 0)
    return "start threads" if process.num_threads() > 1 else None


def _takes(function: Callable[..., Any], arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * arguments)
    except TypeError:
        return False
    return True


def _location(function: Callable[..., Any]) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f" ({code.co_filename}, line {code.co_firstlineno})" if code else ""


def _arguments_model(function: Callable[..., Any]) -> type[BaseModel]:
    hints = get_type_hints(function, include_extras=True)
    described = {
        p.arg_name: p.description for p in docstring_parser.parse(inspect.getdoc(function) or "").params
    }
    fields: dict[str, Any] = {}
    for number, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if (
            parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            or name not in hints
        ):
            raise TypeError(
                f"give `{name}` a type annotation, and make it a parameter that is passed by name"
            )
        default = ... if parameter.default is parameter.empty else parameter.default
        # Aliased, since names such as `json` and `copy` are BaseModel's own.
        described_as: dict[str, Any] = {"description": described[name]} if described.get(name) else {}
        fields[f"field_{number}"] = hints[name], Field(default, alias=name, **described_as)
    return create_model("Arguments", __config__=ConfigDict(extra="forbid", allow_inf_nan=False), **fields)


def _schema(name: str, function: Callable[..., Any], model: type[BaseModel]) -> dict[str, Any]:
    parameters = model.model_json_schema()
    for part in (parameters, *parameters["properties"].values()):
        part.pop("title", None)
    description = docstring_parser.parse(inspect.getdoc(function) or "").description or ""
    return {"name": name, "description": description.strip(), "parameters": parameters}


class ReadMonitor:
    """Notices when this process reads a workspace file that is not listed, and so not part of the identity.

    It also notices when an environment keeps state in the workspace's files, which every trial shares.
    It sees what Python opens, SQLite included, and not what another compiled library does.
    """

    def __init__(self) -> None:
        self.unlisted: Path | None = None
        self._root = Path.cwd().resolve()
        within = [path for path in (Path(sys.prefix).resolve(), _PACKAGE) if path.is_relative_to(self._root)]
        self._allowed = set(within)
        self._written: set[Path] = set()
        self._is_watching = False
        self._stamps: dict[Path, object] = {}
        """The databases and the listed files that were opened, as they were then."""

    def start(self, listed: list[str]) -> None:
        self.allow(listed)
        sys.addaudithook(self._notice)

    def allow(self, paths: Iterable[str]) -> None:
        self._allowed.update(Path(path).resolve() for path in paths)

    def watch_writes(self) -> None:
        self._is_watching = True

    def changed(self) -> Path | None:
        changed = (
            path for path, stamp in self._stamps.items() if self._is_watching and _stamp(path) != stamp
        )
        return next((path.relative_to(self._root) for path in changed), None)

    def _notice(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "sqlite3.connect":
            name = os.fsdecode(arguments[0]).removeprefix("file:").partition("?")[0]
            if name and (path := Path(name).resolve()).is_relative_to(self._root):
                self._stamps.setdefault(path, _stamp(path))
        if event != "open" or isinstance(arguments[0], int):
            return
        path = Path(os.path.abspath(os.fsdecode(arguments[0])))
        if not path.is_relative_to(self._root):
            return
        real, relative = path.resolve(), path.relative_to(self._root)
        if arguments[2] & (os.O_WRONLY | os.O_RDWR):
            is_kept = arguments[2] & os.O_RDWR or not self._allowed.isdisjoint((real, *real.parents))
            if is_kept and self._is_watching:
                self._stamps.setdefault(path, _stamp(path))
            self._written.add(real)
        elif (
            path.is_file()
            and real not in self._written
            and self._allowed.isdisjoint((real, *real.parents))
            and not any(part.startswith((".", "__pycache__")) for part in relative.parts)
        ):
            self.unlisted = relative


def _stamp(path: Path) -> object:
    """SQLite may hold a change in its log, beside the file."""
    files = [file.stat() for file in (path, Path(f"{path}-wal")) if file.is_file()]
    return [(stat.st_mtime_ns, stat.st_size) for stat in files if stat.st_size]


def main() -> None:
    channel, functions = Channel(), Functions()

    def checked(function: Callable[..., Response], /, **arguments: Any) -> Response:
        response = function(**arguments)
        if failure := SANDBOX.failure:
            SANDBOX.failure = None
            return {"transient": failure}
        if path := functions.reads.unlisted:
            return {"fault": f"The scorer or a tool reads {path}, which [custom] files must list"}
        if path := functions.reads.changed():
            return {
                "fault": f"The environment changes {path}, which all trials share. Copy it into memory or a "
                "temporary folder in `__init__`"
            }
        return response

    served = (functions.load, functions.begin, functions.end, functions.score, functions.tool)
    calls = {function.__name__: partial(checked, function) for function in served}
    parent = os.getpid()
    try:
        with suppress(ConnectionError):
            channel.serve(**calls, serve_forks=channel.serve_forks)
    finally:
        if os.getpid() != parent:
            _end_fork(functions)


def _end_fork(functions: Functions) -> None:
    """Without Python's exit handlers, which would remove what the imports made for every trial."""
    signal.alarm(_CLEAN_UP_S)
    try:
        if "result" not in (response := functions.end()):
            print(*response.values(), file=sys.stderr)
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
