"""The gateway for the `command` proposer: any model of one provider, under the budget, with no cache."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, Self

import orjson

from meta_harness.core.config.model import ModelConfig, ProposerConfig
from meta_harness.errors import (
    BudgetExhaustedError,
    MetaHarnessError,
    ProposerError,
    ProviderUnavailableError,
)
from meta_harness.models.budget import Budget
from meta_harness.models.caller import Caller
from meta_harness.models.forwarding import HttpCall, error_response, read_http
from meta_harness.models.gateway import Gateway
from meta_harness.models.server import GatewayServer
from meta_harness.records import Step

_SCOPE = "proposer"
_SHARED = {"provider", "base_url", "api_key_env", "workspace_id", "price", "max_tokens", "timeout_s"}
_SHARED |= {"headers", "query"}


class MeteredRun:
    """One run of the command, capped at `usd`. Leaving it raises any other fault that ended its calls."""

    def __init__(
        self, settings: ProposerConfig, budget: Budget, record: Callable[[Step], None], usd: float
    ) -> None:
        self.stopped = asyncio.Event()
        """Set once no further call is answered."""
        self._settings, self._budget, self._record, self._usd = settings, budget, record, usd
        self._gateway = Gateway(budget.ledger, budget)
        self._callers: dict[tuple[str, str], Caller] = {}
        self._fault: MetaHarnessError | None = None

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            stack.enter_context(self._budget.capped(_SCOPE, self._usd))
            stack.push_async_callback(self._gateway.close)
            server = await stack.enter_async_context(GatewayServer())
            key = stack.enter_context(server.caller(self._answer, streams=True))
            self._stack = stack.pop_all()
        self.address = f"127.0.0.1:{server.port}"
        own = {self._settings.api_key_env: key} if self._settings.api_key_env else {}
        self.variables = server.variables(key) | own
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> bool:
        for caller in self._callers.values():
            caller.close()
        await self._stack.aclose()
        # The cap holds for the calls of the command's experiments too.
        fault = error or self._fault
        if isinstance(fault, BudgetExhaustedError) and fault.scope == _SCOPE:
            return True
        if error or fault is None:
            return False
        raise ProposerError(str(fault)) if isinstance(fault, ProviderUnavailableError) else fault

    async def _answer(self, request: dict[str, Any]) -> dict[str, Any]:
        call = read_http(request, [self._settings.model])
        if not isinstance(call, HttpCall):
            return call
        if self._fault is None:
            try:
                return await self._caller(call.model, call.format.api).http(request)
            except MetaHarnessError as error:
                error.args = (str(error).replace("`[proposer] name`", "the command's model"),)
                self._fault = self._fault or error
                self.stopped.set()
        return error_response(400, "No more calls are answered in this run. End it now.")

    def _caller(self, name: str, api: str) -> Caller:
        if (name, api) not in self._callers:
            model = self._settings.model_dump(include=_SHARED) | {"name": name}
            if self._settings.provider == "openai" and api == "responses":
                model["api"] = api
            clients = {"proposer": self._gateway.client(ModelConfig.model_validate(model))}
            self._callers[name, api] = Caller(clients, partial(self._keep, name), fresh=True, role="proposer")
        return self._callers[name, api]

    def _keep(self, name: str, step: Step) -> None:
        """Without the request, since each holds the whole conversation again."""
        detail = {
            key: value
            for key, value in orjson.loads(step.detail or "{}").items()
            if key not in ("system", "tools")
        }
        self._record(step._replace(input=None, detail=orjson.dumps(detail | {"model": name}).decode()))
