"""The one way to any model: under one call cache and one budget."""

import asyncio
from collections.abc import Mapping

from meta_harness.core.config.model import ModelConfig
from meta_harness.errors import IncompleteError, ProviderRefusedError, ProviderUnavailableError
from meta_harness.models.budget import Budget
from meta_harness.models.client import ModelClient
from meta_harness.store.ledger import Ledger


class Gateway:
    """Holds a client for each model that is asked for. Belongs to one event loop."""

    def __init__(self, ledger: Ledger, budget: Budget) -> None:
        self.ledger, self.budget = ledger, budget
        self._clients: dict[str, ModelClient] = {}

    def client(self, model: ModelConfig) -> ModelClient:
        key = model.model_dump_json()
        if key not in self._clients:
            self._clients[key] = self._open(model)
        return self._clients[key]

    @property
    def busy(self) -> bool:
        """Whether any call is under way."""
        return any(client.busy for client in self._clients.values())

    def check_before_spending(self, models: Mapping[str, ModelConfig]) -> None:
        """Has one small call go to each of these models, named by their tables, before any is paid."""
        clients = {table: self.client(model) for table, model in models.items()}
        preflight = _Preflight(clients)
        for client in clients.values():
            client.preflight = client.preflight or preflight

    async def close(self) -> None:
        await asyncio.gather(*(client.close() for client in self._clients.values()))

    def _open(self, model: ModelConfig) -> ModelClient:
        return ModelClient(model, self.ledger, self.budget)


class _Preflight:
    """Runs at the first call that the cache cannot answer, so a run with nothing to pay for makes no call."""

    def __init__(self, clients: Mapping[str, ModelClient]) -> None:
        self._clients = clients
        self._task: asyncio.Task[None] | None = None
        self._checked: set[ModelClient] = set()
        self._passed = False

    async def __call__(self) -> None:
        if not self._passed:
            if self._task is None or self._task.done():
                self._task = asyncio.create_task(self._check())
            await self._task

    async def _check(self) -> None:
        for table, client in self._clients.items():
            if client in self._checked or client.config.provider == "local":
                continue
            try:
                await client.check()
            except (ProviderRefusedError, ProviderUnavailableError) as error:
                failure = ProviderRefusedError if isinstance(error, ProviderRefusedError) else IncompleteError
                advice = str(error).replace("`[model] ", f"`[{table}] ")
                if table == "proposer":
                    advice = advice.replace("`[proposer] name`", "`[proposer] model`")
                raise failure(f"A test call to {client.config.name} of [{table}] failed. {advice}") from None
            self._checked.add(client)
        self._passed = True
