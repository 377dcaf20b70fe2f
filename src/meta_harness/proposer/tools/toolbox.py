"""The tools that an agent is offered, and the running of one call."""

import asyncio
import os
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from meta_harness.core.excerpt import Excerpt
from meta_harness.core.media import MAX_PAGES, Media, pictures
from meta_harness.core.text import counted
from meta_harness.core.validation import parse_arguments
from meta_harness.errors import RequestError
from meta_harness.proposer.context import ProposerContext, describe
from meta_harness.proposer.folder import FILES
from meta_harness.proposer.tools import editor, files, lab, sql
from meta_harness.proposer.tools.shell import SHELL_TIMEOUT_S, run_shell
from meta_harness.proposer.transcript import tool_step

EDITOR = "str_replace_based_edit_tool"
MAX_RESULT_BYTES = 40_000
_PAGES_A_VIEW, _VIEW_EDGE = 4, 1568


class Sql(BaseModel):
    query: str = Field(description="One DuckDB query.")


class Bash(BaseModel):
    command: str = Field(description="A bash script.")


class Diff(BaseModel):
    candidate: str
    other: str | None = Field(default=None, description="Default: the candidate's parent.")


class Try(BaseModel):
    name: str = Field(description="The draft's folder in proposals/.")
    sample_ids: list[str] = Field(min_length=1, description="A few samples of the search split.")
    max_calls: int | None = Field(
        default=None,
        ge=0,
        description=f"The most model calls to pay for. Default: {lab.CALLS_A_SAMPLE} a sample.",
    )


class Run(BaseModel):
    name: str = Field(description="A draft's folder in proposals/, or a candidate.")
    input: str = Field(min_length=1, description="In the form that the samples' inputs have.")
    max_calls: int | None = Field(
        default=None, ge=0, description=f"The most model calls to pay for. Default: {lab.CALLS_A_SAMPLE}."
    )


class CrossValidate(BaseModel):
    name: str = Field(description="A draft's folder in proposals/, or a candidate.")
    rows: int | None = Field(
        default=None,
        ge=1,
        description=f"Default: {lab.FIRST_ROWS}, or {lab.MOST_FREE_ROWS} if they call no model.",
    )
    max_calls: int | None = Field(
        default=None, ge=0, description=f"The most model calls to pay for. Default: {lab.CALLS_A_VALIDATION}."
    )


class Ask(BaseModel):
    prompt: str
    system: str | None = None
    max_tokens: int | None = None
    model: str | None = Field(default=None, description="The NAME of a [models.NAME] table.")
    confidence: bool = Field(default=False, description="Show how sure the reply is.")


class Check(BaseModel):
    pass


class ToolResult(NamedTuple):
    output: str
    is_error: bool


@dataclass(frozen=True)
class Tool:
    description: str
    arguments: type[BaseModel]
    run: Callable[[Any], Awaitable[str]]
    paths: Callable[[Any], list[str]]
    """The files of the folder that a call reads or names."""


class Toolbox:
    """The tools that the workspace's `sees` allows."""

    def __init__(self, context: ProposerContext, *, by_hand: bool = False) -> None:
        """`by_hand` offers them all. Each then shows what `sees` allows, or says why it cannot."""
        self._context = context
        self._tools = self._basic_tools() | (
            self._trace_tools() if context.config.proposer.sees_traces or by_hand else {}
        )

    def definitions(self) -> list[dict[str, Any]]:
        """The `tools` of a `ModelRequest`."""
        return [
            {"name": name, "description": tool.description, "parameters": tool.arguments.model_json_schema()}
            for name, tool in self._tools.items()
        ]

    async def look(self, name: str, arguments: dict[str, Any]) -> list[Media]:
        """If the call views an input's image or PDF, records it and gives its pages. Else none."""
        try:
            call = editor.Edit.model_validate(arguments)
            path = files.inside(self._context.folder, call.path)
        except (ValidationError, RequestError):
            return []
        if not (name == EDITOR and call.command == "view" and path.parts[:-1] == (FILES,)):
            return []
        if not (data := self._context.input_file(path.name)):
            return []
        started, (first, last) = time.monotonic(), call.view_range or (1, -1)
        last = min(first - 1 + _PAGES_A_VIEW, last if last > 0 else MAX_PAGES)
        if pages := await asyncio.to_thread(pictures, data, _VIEW_EDGE, max(first - 1, 0), last):
            took_s = time.monotonic() - started
            self._context.record(
                tool_step(
                    name,
                    arguments,
                    f"[{counted(len(pages), 'image')}]",
                    took_s,
                    paths=[str(path)],
                    is_error=False,
                )
            )
        return pages

    async def answer(self, name: str, arguments: dict[str, Any]) -> str:
        """As `call`, for a command line: the output is whole, and a mistake raises RequestError."""
        result = await self.call(name, arguments, whole=True)
        if result.is_error:
            raise RequestError(result.output)
        return result.output

    async def call(self, name: str, arguments: dict[str, Any], *, whole: bool = False) -> ToolResult:
        """Runs and records one call. The agent's mistakes come back as results; our own failures raise."""
        started, is_error = time.monotonic(), True
        paths: list[str] = []
        try:
            if (tool := self._tools.get(name)) is None:
                raise RequestError(f"There is no tool {name!r}. The tools are {', '.join(self._tools)}.")
            request = parse_arguments(tool.arguments, arguments)
            paths = tool.paths(request)
            output, is_error = await tool.run(request), False
        except RequestError as error:
            output = str(error)
        excerpt = Excerpt(MAX_RESULT_BYTES)
        excerpt.add(output.encode(errors="replace"))
        result = ToolResult(excerpt.text() if output.strip() else "(no output)", is_error)
        took_s = time.monotonic() - started
        self._context.record(
            tool_step(name, arguments, result.output, took_s, paths=paths, is_error=is_error)
        )
        return ToolResult(output, is_error) if whole else result

    def decline(self, name: str, arguments: dict[str, Any], reason: str) -> ToolResult:
        """Records a call that is not run."""
        result = ToolResult(f"No result: {reason}", is_error=True)
        self._context.record(tool_step(name, arguments, result.output, is_error=True))
        return result

    def _basic_tools(self) -> dict[str, Tool]:
        context, folder = self._context, self._context.folder
        return {
            "sql": Tool(
                f"Runs one read-only DuckDB query. Tables: {', '.join(sql.tables(folder))}. `DESCRIBE name` "
                f"lists a table's columns. Returns at most {sql.MAX_ROWS} rows, within {sql.TIMEOUT_S:g} s. "
                "Long cells are cut to fit: ask for fewer rows, or use substr. It cannot open files.",
                Sql,
                lambda call: sql.query_folder(folder, call.query),
                lambda call: [f"parquet/{table}" for table in sql.tables_named(folder, call.query)],
            ),
            "bash": Tool(
                "Runs a script in a new bash in your working folder, with no network, for at most "
                f"{SHELL_TIMEOUT_S:g} s. Its python3 imports numpy and meta_harness.harness; train.jsonl has "
                "the train rows. The program `lab` runs your other tools (`lab --help`), and its time is not "
                "counted. Only files in that folder last between calls. Long output loses its middle.",
                Bash,
                lambda call: run_shell(
                    context.sandbox,
                    folder,
                    call.command,
                    self.answer,
                    longest_s=context.config.proposer.timeout_s,
                ),
                lambda call: _paths_named(folder, call.command),
            ),
            EDITOR: Tool(
                "Reads and writes files in your working folder. `view` shows a file with line numbers, a "
                "folder's names, or an image or a PDF's pages in files/. `create` writes `file_text` as the "
                "whole file. `str_replace` puts `new_str` for `old_str`, which must occur exactly once. "
                "`insert` adds `insert_text` after the line `insert_line`.",
                editor.Edit,
                self._edit,
                lambda call: [str(files.inside(folder, call.path))],
            ),
            "check": Tool(
                "Runs the checks that every proposal must pass, and lists the problems. Each draft is run on "
                "a search sample, with the real model.",
                Check,
                self._check,
                lambda call: ["proposals"],
            ),
        }

    def _trace_tools(self) -> dict[str, Tool]:
        return {
            "diff": Tool(
                "Compares two candidates' code and behaviour, or a draft's code with its parent's.",
                Diff,
                self._diff,
                lambda call: [f"candidates/{name}" for name in (call.candidate, call.other) if name],
            ),
            "try": Tool(
                "Runs the draft proposals/NAME with the real model on the samples you name, and returns "
                "their traces. Use it to see that a mechanism works, and `cv` to estimate a score.",
                Try,
                lambda call: self._context.try_draft(call.name, call.sample_ids, call.max_calls),
                self._draft_paths,
            ),
            "run": Tool(
                "Runs a draft or a candidate on an input that you write, and returns its trace, with no "
                "score. Use it for cases that the rows lack.",
                Run,
                lambda call: self._context.run_draft(call.name, call.input, call.max_calls),
                self._draft_paths,
            ),
            "cv": Tool(
                "Cross-validates a draft or a candidate on the train rows: its score with an interval, its "
                "gain on its parent where that is free, and its failures. Rows come in a fixed order, and a "
                "call made before is free, so begin with few. With the other tools, it may pay for "
                f"{self._context.config.limits.lab_calls} model calls an iteration.",
                CrossValidate,
                lambda call: self._context.cross_validate(call.name, call.rows, call.max_calls),
                self._draft_paths,
            ),
            "ask": Tool(
                "Asks the model that is evaluated one question.",
                Ask,
                lambda call: self._context.ask(**call.model_dump(exclude_defaults=True)),
                lambda call: [],
            ),
        }

    def _draft_paths(self, call: Try | Run | CrossValidate) -> list[str]:
        return [f"proposals/{call.name}/{'app' if self._context.config.app else 'harness.py'}"]

    async def _edit(self, call: editor.Edit) -> str:
        return editor.edit(self._context.folder, call)

    async def _diff(self, call: Diff) -> str:
        return self._context.diff(call.candidate, call.other)

    async def _check(self, call: Check) -> str:
        return describe(await self._context.check())


def _paths_named(folder: Path, script: str) -> list[str]:
    """The words of a script that begin with a name in the folder. Patterns are kept as written."""
    present = set(os.listdir(folder))
    words = (
        PurePosixPath(word) for word in re.findall(r"[^\s'\"`;|&<>()=]+", script.replace(f"{folder}/", ""))
    )
    return list(dict.fromkeys(str(word) for word in words if word.parts and word.parts[0] in present))
