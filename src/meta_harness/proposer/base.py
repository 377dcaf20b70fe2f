"""What every proposer provides, and how `[proposer] kind` finds one."""

from abc import ABC, abstractmethod
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from meta_harness.core.config import Config
from meta_harness.core.config.model import AGENT_KINDS, ModelConfig
from meta_harness.core.resources import load_plugin
from meta_harness.errors import InputError
from meta_harness.proposer.context import ProposerContext

ENTRY_POINT_GROUP = "meta_harness.proposers"
BUILT_IN = {
    **dict.fromkeys(AGENT_KINDS, "meta_harness.proposer.agent:AgentProposer"),
    "command": "meta_harness.proposer.command:CommandProposer",
    "rules": "meta_harness.proposer.rules:RulesProposer",
}


class Proposer(ABC):
    """Writes new candidates. Only `propose` is required. `root` is the workspace's folder."""

    def __init__(self, root: Path, config: Config) -> None:
        self.root, self.config = root, config

    def check(self) -> None:  # noqa: B027
        """Raises InputError for what would fail every iteration, such as a missing key. Spends nothing.

        It is called before the seeds are evaluated, and again before each `propose`.
        """

    def model(self) -> ModelConfig | None:
        """The model that it pays for, if any. Its key and price are checked before a search spends."""
        return None

    def max_usd(self) -> float | None:
        """The most that one iteration may cost: 0 if it is free, None if the budget does not meter it."""
        return None

    @abstractmethod
    async def propose(self, context: ProposerContext) -> None:
        """Writes proposals under `context.folder / "proposals"`. They are checked and stored afterwards.

        ProposerError fails this iteration and keeps its finished proposals. Any other error stops the search.
        """


def load_proposer(root: Path, config: Config) -> Proposer:
    kind, known = config.proposer.kind, BUILT_IN
    if kind not in known:
        known = {entry.name: entry.value for entry in entry_points(group=ENTRY_POINT_GROUP)} | BUILT_IN
    if kind not in known:
        raise InputError(
            f"There is no proposer `{kind}`. Set [proposer] kind to one of: {', '.join(sorted(known))}."
        )
    found: type[Proposer] = load_plugin(EntryPoint(kind, known[kind], ENTRY_POINT_GROUP), Proposer)
    return found(root, config)
