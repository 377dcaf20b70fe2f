"""The `[sandbox]` table."""

from typing import Literal

from pydantic import Field

from meta_harness.core.config.section import Section


class SandboxConfig(Section):
    """Where candidates run, and their limits."""

    kind: Literal["auto", "docker", "local"] = "auto"
    """`auto` takes Docker when an engine answers and the image can be had."""
    image: str = "python:3.11-slim"
    """Any image with `python3` 3.11 or later."""
    timeout_s: float = Field(default=300, gt=0)
    """Seconds a sample, not counting time spent waiting for the model."""
    memory_mb: int = Field(default=4096, ge=64)
    """Memory of one sandbox, over all its processes. Past it, the largest of them is killed."""
    max_requests: int = Field(default=200, ge=1)
    """Requests to the host a sample, such as model calls. One more ends the trial as a timeout."""
