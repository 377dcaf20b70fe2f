"""The process that loads, describes and calls a workspace's scorer and tools."""

import asyncio
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, get_type_hints

import docstring_parser
import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic_core import to_jsonable_python

from meta_harness.core.worker import Channel
from meta_harness.domains.custom import Case, ToolError, read_verdict

MAX_RESULT_BYTES = 1_000_000
_MESSAGE_CHARS = 1000

Response = dict[str, Any]
"""One of `result`; `refused`, with its `kind`; `transient`; `failed`, for this call; `fault`, for all."""

_PACKAGE = Path(__file__).resolve().parents[2]


class Functions:
    def __init__(self) -> None:
        self._modules: dict[Path, ModuleType] = {}
        self._folders: list[Path] = []
        self.reads = ReadMonitor()
        self._tools: dict[str, tuple[Callable[..., Any], type[BaseModel]]] = {}
        # One loop for all calls, since a client made in one is bound to it.
        self._loop = asyncio.new_event_loop()

    def load(self, scorer: str | None, tools: list[str], files: list[str]) -> Response:
        """Its result is the tools' schemas. `files` are those that the functions may read."""
        self.reads.start(files)
        self._folders = [Path(each.rpartition(":")[0]).resolve().parent for each in (scorer, *tools) if each]
        sys.path[:0] = map(str, self._folders)
        schemas, reference = [], scorer
        try:
            if scorer:
                self._scorer = self._function(scorer)
                if not _takes_two(self._scorer):
                    raise TypeError("a scorer takes two arguments: the sample and the harness's output")
            for reference in tools:
                function, name = self._function(reference), reference.rpartition(":")[2]
                self._tools[name] = function, _arguments_model(function)
                schemas.append(_schema(name, *self._tools[name]))
        except BaseException as error:
            return {"fault": f"Cannot load {reference}: {self._explain(error)}"}
        return {"result": schemas}

    def score(self, case: dict[str, Any], output: Any) -> Response:
        try:
            returned = self._finish(self._scorer(Case(**case), output))
        except BaseException as error:
            return {"failed": f"The scorer raised {self._explain(error)}"}
        try:
            return {"result": asdict(read_verdict(returned))}
        except ValueError as error:
            return {"failed": f"The scorer{_location(self._scorer)} returned {error}"}

    def tool(self, name: str, arguments: dict[str, Any]) -> Response:
        function, model = self._tools[name]
        try:
            try:
                checked = model.model_validate(arguments)
            except ValidationError as error:
                problems = "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
                return {
                    "refused": f"Bad arguments for {name}: {problems}"[:_MESSAGE_CHARS],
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

    def _finish(self, returned: Any) -> Any:
        return self._loop.run_until_complete(returned) if inspect.isawaitable(returned) else returned

    def _function(self, reference: str) -> Callable[..., Any]:
        file, _, name = reference.rpartition(":")
        path = Path(file).resolve()
        if path not in self._modules:
            self._modules[path] = _import(path)
        function: Callable[..., Any] | None = getattr(self._modules[path], name, None)
        if not callable(function):
            raise LookupError(f"{file} defines no function `{name}`")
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


def _takes_two(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None, None)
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

    It sees what Python opens, and not what a compiled library does.
    """

    def __init__(self) -> None:
        self.unlisted: Path | None = None
        self._root = Path.cwd().resolve()
        within = [path for path in (Path(sys.prefix).resolve(), _PACKAGE) if path.is_relative_to(self._root)]
        self._allowed = set(within)

    def start(self, listed: list[str]) -> None:
        self._allowed.update(Path(path).resolve() for path in listed)
        sys.addaudithook(self._notice)

    def _notice(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or isinstance(arguments[0], int):
            return
        path = Path(os.path.abspath(os.fsdecode(arguments[0])))
        if not path.is_relative_to(self._root):
            return
        real, relative = path.resolve(), path.relative_to(self._root)
        if arguments[2] & (os.O_WRONLY | os.O_RDWR):
            self._allowed.add(real)
        elif (
            path.is_file()
            and self._allowed.isdisjoint((real, *real.parents))
            and not any(part.startswith((".", "__pycache__")) for part in relative.parts)
        ):
            self.unlisted = relative


def main() -> None:
    channel, functions = Channel(), Functions()

    def checked(function: Callable[..., Response], /, **arguments: Any) -> Response:
        response = function(**arguments)
        if path := functions.reads.unlisted:
            return {"fault": f"The scorer or a tool reads {path}, which [custom] files must list"}
        return response

    served = (functions.load, functions.score, functions.tool)
    channel.serve(**{function.__name__: partial(checked, function) for function in served})


if __name__ == "__main__":
    main()
