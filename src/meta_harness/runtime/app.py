"""Runs a user's app as it is. Its own client finds the gateway through the usual variables."""

import asyncio
import os
import re
from collections import ChainMap
from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from string import Template
from typing import Any, Self

import orjson

from meta_harness.core.config.task import AppConfig
from meta_harness.core.secrets import Redactor, secret_values
from meta_harness.errors import UNREACHABLE, InputError, RequestError
from meta_harness.models.base import ModelReply
from meta_harness.models.forwarding import HttpCall, read_http
from meta_harness.models.server import GatewayServer
from meta_harness.records import Outcome, SolveLimits, Step, Tree
from meta_harness.runtime import Runtime
from meta_harness.runtime.environment import Environment
from meta_harness.runtime.execution import Execution, Host
from meta_harness.runtime.pipe import Launch
from meta_harness.runtime.session import WRITE_REFUSED, HarnessSession, Job

_ADDRESS = re.compile(
    r"UnreachableError: (\S+)|(?:ENOTFOUND|EAI_AGAIN|connect EPERM|connect ENETUNREACH) (\S+)"
)
_UNSET = re.compile(
    r"KeyError: '[A-Z][A-Z0-9]*_[A-Z0-9_]+'|validation errors? for \w*(?:Settings|Config)"
    r"|(?i:environment variable)|\b[A-Z][A-Z0-9]*_[A-Z0-9_]+ (?:is )?(?:not set|required|missing|must be set)"
)
_ABSENT = re.compile(r"No such file or directory|ENOENT")
# A pool of threads for linear algebra would start on import, and rule out forking.
_ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"), "1")
# What these libraries would fetch on import, and cannot.
_OFFLINE = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}
LIBRARY_VARIABLES = _ONE_THREAD | _OFFLINE


class AppSession(HarnessSession):
    """Imports the app once and forks each trial. Where that is unsafe, each trial starts the app anew."""

    def __init__(self, runtime: Runtime, app: AppConfig, tree: Tree, task: Mapping[str, Any]) -> None:
        super().__init__(runtime.sandbox, runtime.config, tree, task, runtime.concurrency)
        self._runtime, self._app, self._task = runtime, app, task
        self._redact = app_redactor(app)
        self._importing: Execution | None = None
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        self._environment = await asyncio.to_thread(self._runtime.environment, self._tree)
        self._anew = not (self._app.entry and self._app.fork and self._environment.can_fork)
        async with AsyncExitStack() as stack:
            self._server = await stack.enter_async_context(GatewayServer())
            self._import_key = stack.enter_context(self._server.caller(self._serve_import))
            self._placeholder_key = stack.enter_context(self._server.caller(_answer_with_placeholder))
            self._hosts = (f"127.0.0.1:{self._server.port}", *self._app.hosts)
            await super().__aenter__()
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        async with self._stack:
            await super().__aexit__()

    async def load(self, host: Host) -> Outcome:
        variables = None if self._anew else self._variables(self._import_key)
        outcome = await self._run_in_learner(
            ("load_app", self._settings(), variables), _Masked(host, self._redact)
        )
        if outcome.status != "ok" and not WRITE_REFUSED.search(outcome.error or ""):
            return self._explained(outcome)
        if outcome.status != "ok" or outcome.output:
            self._start_anew(str(outcome.output or "it writes among its own files"))
        return Outcome("ok", {"online": False})

    async def learn(self, examples: Iterable[Mapping[str, Any]], host: Host) -> Outcome:
        """An app does not learn."""
        return Outcome("ok")

    async def freeze(self, host: Host) -> Outcome:
        return Outcome("ok")

    async def solve(
        self, query: Any, host: Host, seed: int = 0, limits: SolveLimits | None = None
    ) -> Outcome:
        if self._task["structured"]:
            with suppress(orjson.JSONDecodeError):
                query = orjson.loads(query)
        masked = _Masked(host, self._redact)
        while True:
            anew = self._anew
            outcome = await self._run_trial(("solve_app", query, seed % 2**64, anew), masked, limits)
            if not anew and WRITE_REFUSED.search(outcome.error or ""):
                self._start_anew("it writes among its own files")
            if anew == self._anew:
                return self._explained(outcome)
            if limits:
                limits.before_restart()
            host.restart()

    def _launch(self) -> Launch:
        environment = self._environment
        variables = {**LIBRARY_VARIABLES, **environment.variables}
        return Launch(environment.host_python, self._tree, environment.readable, self._hosts, variables)

    async def _execute(self, execution: Execution, job: Job) -> Outcome:
        if job[0] == "solve_app":
            with self._server.caller(partial(execution.serve, "http"), streams=True) as key:
                return await execution.run((*job, self._variables(key)))
        self._importing = execution
        try:
            return await execution.run(job)
        finally:
            self._importing = None

    async def _serve_import(self, request: dict[str, Any]) -> dict[str, Any]:
        if self._importing is None:
            self._start_anew("its client does not connect through Python's `socket`")
            raise RequestError("This call belongs to no trial.")
        answer: dict[str, Any] = await self._importing.serve("http", request)
        # A connection that stayed open would be shared by every trial.
        return answer | {"headers": answer["headers"] | {"connection": "close"}}

    def _explained(self, outcome: Outcome) -> Outcome:
        error = outcome.error and self._redact(outcome.error)
        if match := _ADDRESS.search(error or ""):
            error = (
                f"{UNREACHABLE}{match[1] or match[2]}. For a model, let its client take the address from "
                "OPENAI_BASE_URL or ANTHROPIC_BASE_URL, or pass that under the app's own name in "
                "`[app] env`. For a service of its own, add it to `[app] hosts`."
            )
        elif error and error.startswith("ModuleNotFoundError"):
            error += f". The app runs on {self._environment.description}."
        elif error and _UNSET.search(error):
            # Pydantic's links would push the advice out of sight.
            error = re.sub(
                r" \[type=.*?input_type=\w+\]|\s+For further information visit \S+", "", error
            ).rstrip(".")
            error += (
                ". The app gets no `.env`, and only the variables in `[app] env`: add it there, as "
                'NAME = "value", or as NAME = "$NAME" to pass on a secret from your shell.'
            )
        elif error and _ABSENT.search(error):
            error += (
                ". The app gets no empty folder, and nothing that git ignores. If it needs this path, "
                "track it with `git add -f`; for a folder, track an empty `.gitkeep` in it."
            )
        return replace(outcome, error=error)

    def _start_anew(self, reason: str) -> None:
        if not self._anew:
            self._anew = True
            self._runtime.note_once(f"Each trial starts the app anew, which is slower, because {reason}.")

    def _settings(self) -> dict[str, Any]:
        app, environment = self._app, self._environment
        return {
            "entry": app.entry,
            "command": environment.command,
            "prompt": app.prompt and next(iter(self._tree.files)),
            "roots": import_roots(self._tree, app.entry or "", environment),
            "python": environment.python,
            "packages": [str(folder) for folder in environment.packages],
            "links": {name: str(path) for name, path in environment.links.items()},
            "hosts": self._hosts,
            "port": self._server.port,
            "placeholder_key": self._placeholder_key,
            "has_labels": self._task["has_labels"],
            "columns": self._task["columns"],
            "tools": self._task.get("tools", ()),
            "conversational": self._task.get("conversational", False),
        }

    def _variables(self, key: str) -> dict[str, str]:
        return app_variables(self._app, self._server.variables(key))


async def _answer_with_placeholder(request: dict[str, Any]) -> dict[str, Any]:
    """For the calls that warm an SDK. No model is asked, and nothing is charged or traced."""
    call = read_http(request, [])
    return call.response(ModelReply("Hello", 1, 1)) if isinstance(call, HttpCall) else call


def app_redactor(app: AppConfig) -> Redactor:
    """Masks the values that `[app] env` takes from this machine."""
    named = {name for text in app.env.values() for name in Template(text).get_identifiers()}
    return Redactor(secret_values({name: os.environ[name] for name in named & os.environ.keys()}))


def app_variables(app: AppConfig, gateway: dict[str, str]) -> dict[str, str]:
    known = ChainMap(gateway, os.environ)
    try:
        own = {name: Template(text).substitute(known) for name, text in app.env.items()}
    except (KeyError, ValueError) as error:
        raise InputError(
            f"`[app] env` names a variable that is not set: {error}. Export it in this shell, since no "
            "`.env` is read. For a plain `$`, write `$$`."
        ) from None
    return own | gateway


def import_roots(tree: Tree, entry: str, environment: Environment) -> list[str]:
    """The folders to import from: the one that holds the entry's package, then the app's projects."""
    module = entry.partition(":")[0].replace(".", "/")
    endings = (f"/{module}.py", f"/{module}/__init__.py")
    found = [
        f"/{path}".removesuffix(end)[1:] for path in tree.files for end in endings if f"/{path}".endswith(end)
    ]
    return list(dict.fromkeys([*sorted(found, key=len)[:1], *environment.roots, ""]))


class _Masked:
    """Keeps the values that `[app] env` takes from this machine out of what the app prints."""

    def __init__(self, host: Host, redact: Redactor) -> None:
        self._host, self._redact = host, redact

    def record(self, step: Step) -> None:
        self._host.record(self._redact.step(step))

    def restart(self) -> None:
        self._host.restart()

    async def call(self, service: str, arguments: dict[str, Any]) -> Any:
        return await self._host.call(service, arguments)
