"""The `[proposer]` table."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from meta_harness.core.config.model import BaseUrl, Price, WorkspaceId
from meta_harness.core.config.section import Section

VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class ProposerConfig(Section):
    """What writes new candidates."""

    kind: Literal["claude", "rules", "command"] = "rules"
    """`rules` is free and needs no key."""
    sees: Literal["scores", "summaries", "traces", "both"] = "both"
    """What the view and the tools show. `both` is summaries and traces."""
    history: bool = True
    """False shows only the seeds and keeps no notes, which makes the search best-of-N."""
    timeout_s: float = Field(default=1800, gt=0)
    """For `claude` and `command`: seconds an iteration, repairs included."""
    repairs: int = Field(default=1, ge=0, le=20)
    """For `claude` and `command`: how often proposals that fail their checks are handed back."""

    model: str = "claude-opus-5-6"
    """For `claude`: a model with adaptive thinking."""
    base_url: BaseUrl | None = None
    """For `claude`: the Messages endpoint, if not Anthropic's own."""
    api_key_env: VariableName | None = None
    """For `claude`: the key's variable. Default: `ANTHROPIC_API_KEY`, but required with `base_url`."""
    workspace_id: WorkspaceId | None = None
    """For `claude`: the workspace to bill, for a key that can act on several."""
    price: Price | None = None
    """For `claude`: overrides the price list."""
    effort: Literal["low", "medium", "high", "xhigh", "max"] = "high"
    """For `claude`: how hard the model thinks."""
    max_turns: int = Field(default=60, ge=1)
    """For `claude`: replies an iteration."""
    max_usd: float = Field(default=4, gt=0)
    """For `claude`: dollars an iteration. They also count against `[budget]`."""
    max_tokens: int = Field(default=32_000, ge=1024)
    """For `claude`: the longest reply, thinking included."""
    context_tokens: int = Field(default=150_000, ge=1024)
    """For `claude`: past this length the agent writes a handover and goes on in a new conversation."""

    command: tuple[str, ...] = ()
    """For `command`: the program and its arguments."""
    env: tuple[VariableName, ...] = ()
    """For `command`: names of the variables that it gets from your environment."""
    read: tuple[str, ...] = ()
    """For `command`: paths that it may read, besides the view and the system's programs."""
    write: tuple[str, ...] = ()
    """For `command`: paths that it may read and write, besides the view."""

    @model_validator(mode="after")
    def _runnable(self) -> Self:
        if self.kind == "command" and not self.command:
            raise ValueError('kind "command" needs `command`, the program and its arguments')
        return self

    @property
    def sees_traces(self) -> bool:
        return self.sees in ("traces", "both")

    @property
    def sees_summaries(self) -> bool:
        return self.sees in ("summaries", "both")

    def allowed_s(self, budget_s: float | None) -> float:
        """The proposer's time in this iteration, given what the budget has left."""
        return self.timeout_s if budget_s is None else min(self.timeout_s, budget_s)
