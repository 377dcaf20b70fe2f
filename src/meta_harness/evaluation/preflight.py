"""One small call to each model that a run needs, before it pays for anything else."""

import asyncio
from collections.abc import Mapping

from meta_harness.config.model import ModelConfig
from meta_harness.config.proposer import ProposerConfig
from meta_harness.errors import IncompleteError, ProviderRefusedError, ProviderUnavailableError
from meta_harness.evaluation.run import Run


class Preflight:
    """Runs at the first call that the cache cannot answer, so a run with nothing to pay for makes no call."""

    def __init__(self, run: Run, models: Mapping[str, ModelConfig]) -> None:
        self._gateways = {table: run.gateway_to(model) for table, model in models.items()}
        self._task: asyncio.Task[None] | None = None
        self._passed = False

    async def __call__(self) -> None:
        if not self._passed:
            if self._task is None or self._task.done():
                self._task = asyncio.create_task(self._check())
            await self._task

    async def _check(self) -> None:
        checked = set()
        for table, gateway in self._gateways.items():
            if gateway in checked or gateway.config.provider == "local":
                continue
            checked.add(gateway)
            try:
                await gateway.check()
            except (ProviderRefusedError, ProviderUnavailableError) as error:
                failure = ProviderRefusedError if isinstance(error, ProviderRefusedError) else IncompleteError
                advice = str(error).replace("`[model] ", f"`[{table}] ")
                if table == "proposer":
                    advice = advice.replace("`[proposer] name`", "`[proposer] model`")
                raise failure(f"A test call to {gateway.config.name} of [{table}] failed. {advice}") from None
        self._passed = True


def check_before_spending(run: Run, models: Mapping[str, ModelConfig]) -> None:
    """Has these models, named by their tables, and the judges checked before any of them is paid."""
    models = dict(models)
    for judge in run.domain.judges:
        models["custom.judge" if judge == run.config.custom.judge else "model"] = judge
    preflight = Preflight(run, models)
    for model in models.values():
        gateway = run.gateway_to(model)
        gateway.preflight = gateway.preflight or preflight


def proposer_model(settings: ProposerConfig) -> ModelConfig:
    """The `claude` proposer's endpoint, key and request fields, for a short reply."""
    return ModelConfig(
        provider="anthropic",
        name=settings.model,
        thinking_tokens=1,
        settings={"thinking": {"type": "adaptive"}, "output_config": {"effort": settings.effort}},
        **{key: getattr(settings, key) for key in ("base_url", "api_key_env", "workspace_id", "price")},
    )
