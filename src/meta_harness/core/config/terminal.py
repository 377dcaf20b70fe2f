"""The `[terminal]` table."""

from typing import Annotated, Literal

from pydantic import Field

from meta_harness.core.config.section import Section

VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class TerminalConfig(Section):
    """How the tasks of the `terminal` domain run."""

    concurrency: int = Field(default=4, ge=1, le=256)
    """Trials at once. Each holds a container with the CPUs and memory that its task asks for."""
    agent_timeout_s: float = Field(default=3600, gt=0)
    """Seconds for an agent whose task sets no timeout. Waiting on the provider's limits is not counted."""
    command_timeout_s: float = Field(default=120, gt=0)
    """Seconds for a shell command, unless the harness asks for another time."""
    max_requests: int = Field(default=10_000, ge=1)
    """Model calls and shell commands for one instruction. `[sandbox] max_requests` replaces it, if set."""
    host_variables: tuple[VariableName, ...] = ()
    """Variables of this machine that a task may read as `${NAME}`. Their values are masked in records."""
    env: dict[VariableName, str] = Field(default_factory=dict)
    """Variables for every container. A task's own come first. A value may be `${NAME}`."""
    waive: tuple[Literal["cpus", "memory", "storage", "skills", "mcp"], ...] = ()
    """Needs of a task to go without, instead of refusing it. Each trial records what it went without."""
    build_args: dict[VariableName, str] = Field(default_factory=dict)
    """Arguments for every Dockerfile. Images keep them in their history, so they may hold no secret."""
    network: str | None = None
    """The Docker network through which tasks reach the outside. Default: the engine's own bridge."""
    verifier_feedback: bool = False
    """Show the proposer the end of the verifier's output. It often quotes the tests and their answers."""
    hooks: tuple[Annotated[str, Field(pattern=r"^.+\.py:\w+$")], ...] = ()
    """Functions to call as each phase starts, prints and ends, as `FILE.py:NAME`. They run unconfined."""
