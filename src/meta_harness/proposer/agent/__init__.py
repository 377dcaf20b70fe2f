"""The built-in agent: one tool loop, on any hosted model through the gateway."""

from meta_harness.core.config.model import ModelConfig
from meta_harness.errors import InputError
from meta_harness.models.client import ModelClient
from meta_harness.models.endpoint import open_access
from meta_harness.models.gateway import advice_for
from meta_harness.models.prices import pricing_of
from meta_harness.proposer.agent.loop import Agent
from meta_harness.proposer.base import Proposer
from meta_harness.proposer.context import ProposerContext

# Longer than a frozen model's, since giving up loses a whole conversation.
OUTAGE_S = 300.0


class AgentProposer(Proposer):
    def check(self) -> None:
        try:
            open_access(self.model().model_dump())
            pricing_of(self.model())
        except InputError as error:
            raise InputError(advice_for("proposer", error)) from None

    def model(self) -> ModelConfig:
        return self.config.proposer.agent_model()

    def max_usd(self) -> float:
        return self.config.proposer.max_usd

    async def propose(self, context: ProposerContext) -> None:
        """Has the agent write proposals. Reaching a cap of `[proposer]` keeps those already written.

        Raises ProviderRefusedError if no call can succeed, BudgetExhaustedError at a cap of `[budget]`, and
        ProposerError if the iteration fails otherwise.
        """
        patience = {"outage_s": OUTAGE_S, "timeout_s": self.config.proposer.timeout_s}
        model = self.model().model_copy(update=patience | {"batches": self.config.batches_proposer})
        client = ModelClient(model, context.budget.ledger, context.budget)
        await Agent(context, client).run()
