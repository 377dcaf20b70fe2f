"""The `[cluster]` table."""

import re

from pydantic import Field, field_validator

from meta_harness.core.config.section import Section


class ClusterConfig(Section):
    """Runs the sandboxes of an evaluation on the workers of a Dask cluster."""

    scheduler: str | None = None
    """`tls://HOST:PORT`, `tcp://HOST:PORT`, or `local` to start one here. Unset, Dask is not used."""
    local_workers: int = Field(default=2, ge=1, le=256)
    """Worker processes of a `local` cluster."""
    trials: int | None = Field(default=None, ge=1, le=16_384)
    """Trials at once, over all workers. Default: `[model] concurrency`, which limits calls either way."""
    timeout_s: float = Field(default=30, ge=1)
    """Seconds of silence after which a worker, or the scheduler, is given up."""

    @field_validator("scheduler")
    @classmethod
    def _is_an_address(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(r"local|(tcp|tls)://[\w.:\[\]-]+:\d{1,5}", value):
            raise ValueError('must be "local", "tls://HOST:PORT" or "tcp://HOST:PORT"')
        return value
