"""The `claude` proposer: a tool-using agent on Anthropic's Messages API."""

from __future__ import annotations

from typing import TYPE_CHECKING

from meta_harness.proposer.claude.account import account

if TYPE_CHECKING:
    from meta_harness.core.config import Config
    from meta_harness.proposer.workbench import Workbench


def prepare(config: Config) -> None:
    """Raises InputError if the key or the model's price is missing. Makes no call."""
    account(config.proposer)


async def propose(bench: Workbench) -> None:
    """Has the agent write proposals. Reaching a cap of `[proposer]` keeps those already written.

    Raises ProviderRefusedError if no call can succeed, BudgetExhaustedError at a cap of `[budget]`, and
    ProposerError if the iteration fails otherwise.
    """
    # The `anthropic` package takes seconds to import, which `prepare` should not pay.
    from meta_harness.proposer.claude.agent import Agent
    from meta_harness.proposer.claude.caller import Caller

    async with Caller(bench, account(bench.config.proposer)) as caller:
        await Agent(bench, caller).run()
