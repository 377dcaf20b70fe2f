"""What a task offers its agent besides the shell: the tools of its MCP servers, and its skills.

Exports for Harbor carry this module, so it imports only what `release/harbor` copies.
"""

from __future__ import annotations

import asyncio
import json
import re
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from importlib import import_module
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

import orjson

from meta_harness.core.excerpt import Excerpt
from meta_harness.domains.terminal.environment import MAX_OUTPUT_BYTES
from meta_harness.domains.terminal.task import resolve_headers
from meta_harness.errors import RequestError, UnscoredError

if TYPE_CHECKING:
    from mcp import types

    from meta_harness.domains.base import Service
    from meta_harness.domains.terminal.mcp_client import Connection
    from meta_harness.domains.terminal.phases import Phase
    from meta_harness.domains.terminal.provision import Provisioner, TaskContainer

Traced = Callable[[str, str], AbstractContextManager[dict[str, Any]]]
"""Records a step of a kind and an input, with the `output` and details that its body fills in."""

_SEEDS_TOOLS = ("bash", "terminal")
_NAME_CHARS = 64

_SKILLS = (
    'cd -- "$0" && cd -- "$1" || exit; for f in */SKILL.md; do '
    '[ -f "$f" ] && { printf "%s\\0" "$PWD/$f"; head -c 8192 -- "$f" | tr -d "\\000"; printf "\\0"; }; done'
)
_MAX_SKILLS_BYTES = 2**22
_DESCRIPTION_CHARS = 1024


class TaskTools:
    """Answers the requests `tools`, `tool` and `skills`, during one step of a task."""

    def __init__(
        self, provisioner: Provisioner, container: TaskContainer, user: str | None, traced: Traced
    ) -> None:
        self._settings, self._redact = provisioner.settings, provisioner.redact
        self._container, self._user, self._traced = container, user, traced
        self._tools: dict[str, tuple[Connection, types.Tool]] = {}
        self._missing: str | None = None

    @asynccontextmanager
    async def offered(
        self, services: dict[str, Service], phase: Phase, *, acted: bool
    ) -> AsyncIterator[None]:
        """Connects before the agent starts, so that a server which is missing then is not its doing.

        An agent that asks for tools then has no score. If it has `acted` in an earlier step, it goes without.
        """
        servers = () if "mcp" in self._settings.waive else self._container.spec.mcp_servers
        connections: list[Connection] = []
        try:
            if servers:
                # It takes a second to import, which would hold up every other trial.
                module = await asyncio.to_thread(import_module, f"{__package__}.mcp_client")
                for server in servers:
                    headers = resolve_headers(server.headers, self._settings.host_variables)
                    connections.append(module.Connection(server, headers, self._container, self._user))
                problems = await self._list(connections)
                phase.write("".join(f"{problem}\n" for problem in problems))
                self._missing = None if acted else next(iter(problems), None)
            services.update(tools=self._schemas, tool=self._call, skills=self._skills)
            yield
        finally:
            await asyncio.gather(*(connection.close() for connection in connections))

    async def _list(self, connections: list[Connection]) -> list[str]:
        from meta_harness.domains.terminal.mcp_client import ServerError

        found, problems = [], []
        listings = await asyncio.gather(*(each.list_tools() for each in connections), return_exceptions=True)
        for connection, listing in zip(connections, listings, strict=True):
            if isinstance(listing, ServerError):
                problem = f"The MCP server {connection.server.name} gave no tools: {listing}"
                problems.append(self._container.redact(problem))
            elif isinstance(listing, BaseException):
                raise listing
            else:
                found += [(connection, tool) for tool in listing]
        names = tool_names([(connection.server.name, tool.name) for connection, tool in found])
        self._tools = dict(zip(names, found, strict=True))
        return problems

    def require_servers(self) -> None:
        """Raises UnscoredError if one gave no tools before the agent had acted."""
        if self._missing:
            raise UnscoredError(self._missing)

    async def _schemas(self, arguments: dict[str, Any]) -> list[dict[str, Any]]:
        self.require_servers()
        return [
            {
                "name": name,
                "description": self._redact(tool.description or ""),
                "parameters": {"properties": {}, **tool.input_schema, "type": "object"},
            }
            for name, (_, tool) in self._tools.items()
        ]

    async def _call(self, request: dict[str, Any]) -> Any:
        self.require_servers()
        name, arguments = request.get("name"), request.get("arguments")
        if not isinstance(name, str) or name not in self._tools:
            raise RequestError(
                f"There is no tool {str(name)[:64]!r}. Tools: {', '.join(self._tools) or 'none'}."
            )
        if not isinstance(arguments, dict):
            raise RequestError("A tool's arguments are a dict.")
        from meta_harness.domains.terminal.mcp_client import ServerError

        connection, tool = self._tools[name]
        with self._traced("tool", orjson.dumps({"name": name, "arguments": arguments}).decode()) as detail:
            detail["server"] = connection.server.name
            try:
                result = await connection.call(tool.name, arguments, self._settings.command_timeout_s)
            except ServerError as error:
                raise RequestError(self._redact.pieces(f"The tool {name} failed: {error}")) from None
            kept = Excerpt(MAX_OUTPUT_BYTES)
            kept.add(self._redact(_text(result)).encode(errors="replace"))
            if result.is_error:
                raise RequestError(kept.text() or f"The tool {name} failed.")
            detail["output"] = orjson.dumps(kept.text()).decode()
        return kept.text()

    async def _skills(self, arguments: dict[str, Any]) -> list[dict[str, str]]:
        folder, environment = self._container.spec.skills_dir, self._container.environment
        if not folder or "skills" in self._settings.waive:
            return []
        process = await environment.spawn(["sh", "-c", _SKILLS, environment.workdir, folder], user=self._user)
        try:
            async with asyncio.timeout(self._settings.command_timeout_s):
                listing = await process.stdout.readexactly(_MAX_SKILLS_BYTES)
        except asyncio.IncompleteReadError as end:
            listing = end.partial
        except TimeoutError:
            raise RequestError(f"The skills in {folder} could not be read in time.") from None
        fields = self._redact(listing.decode(errors="replace")).split("\0")[:-1]
        return await asyncio.to_thread(list, map(read_skill, fields[::2], fields[1::2]))


def tool_names(tools: list[tuple[str, str]]) -> list[str]:
    """For each server and tool, a name that providers take and no other has: its own, if possible."""
    own = [re.sub(r"[^A-Za-z0-9_-]", "_", tool)[:_NAME_CHARS] for _, tool in tools]
    counts = Counter([*own, *_SEEDS_TOOLS, "", ""])
    taken, names = set(counts), []
    for (server, _), name in zip(tools, own, strict=True):
        if counts[name] > 1:
            name = whole = f"{re.sub(r'[^A-Za-z0-9_-]', '_', server)[:20]}__{name}"[:_NAME_CHARS]
            while name in taken:
                counts[whole] += 1
                name = f"{whole[: _NAME_CHARS - 8]}_{counts[whole]}"
            taken.add(name)
        names.append(name)
    return names


def read_skill(path: str, text: str) -> dict[str, str]:
    """From the front matter of a SKILL.md. Without one it has its folder's name."""
    import yaml

    match = re.match(r"\ufeff?---[ \t]*\r?\n(.*?)\r?\n---", text, re.DOTALL)
    matter = match[1] if match else ""
    # Authors often leave a colon in the description unquoted, which is no YAML.
    stated: Any = dict(re.findall(r"^(name|description):[ \t]*(.*)$", matter, re.MULTILINE))
    with suppress(yaml.YAMLError, RecursionError):
        # Its time grows with the square of the depth of brackets.
        is_plain = matter.count("[") + matter.count("{") < 100
        if is_plain and isinstance(parsed := yaml.load(matter, yaml.BaseLoader), dict):
            stated = {key: value for key, value in parsed.items() if isinstance(value, str)}
    return {
        "name": stated.get("name", "").strip()[:_NAME_CHARS] or PurePosixPath(path).parent.name,
        "description": " ".join(stated.get("description", "").split())[:_DESCRIPTION_CHARS],
        "path": path,
    }


def _text(result: types.CallToolResult) -> str:
    """Images and other binary parts are only named."""
    parts = [
        getattr(part, "text", None)
        or getattr(getattr(part, "resource", None), "text", None)
        or ("" if part.type == "text" else f"[{part.type} {getattr(part, 'uri', 'not shown')}]")
        for part in result.content
    ]
    if not any(parts) and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    return "\n".join(parts)
