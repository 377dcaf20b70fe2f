"""The `[serve]` table."""

from pydantic import Field

from meta_harness.core.config.section import Section


class ServeConfig(Section):
    """Who may call `serve`, and its limits. Read when it starts."""

    token_env: str = Field(default="META_HARNESS_TOKEN", pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    """The variable that may hold a token of your own, in place of the workspace's."""
    hosts: tuple[str, ...] = ()
    """Host names, without a port, that the server may be called by besides its own address."""
    usd: float = Field(default=10, ge=0)
    """Dollars that served requests may cost within any `window_s`, over all restarts."""
    window_s: float = Field(default=86_400, gt=0)
    """Seconds over which `usd` is counted."""
    max_body_bytes: int = Field(default=1_000_000, ge=1)
    """The largest request body."""
    max_pending: int = Field(default=256, ge=1)
    """Requests under way or waiting. One more is turned away at once."""
    timeout_s: float = Field(default=120, gt=0)
    """Seconds for one prediction, waiting included."""
    ready_s: float = Field(default=1800, gt=0)
    """Seconds that a promotion waits for running servers to learn its release. Each promotion reads it."""
