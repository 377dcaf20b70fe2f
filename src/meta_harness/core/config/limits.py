"""The `[limits]` table."""

from pydantic import Field

from meta_harness.core.config.section import Section


class LimitsConfig(Section):
    """What a proposal must keep to, so that you can deploy and review it."""

    python: str = Field(default="3.11", pattern=r"^3\.\d+$")
    """The oldest Python that the harness must run on."""
    banned_imports: tuple[str, ...] = ()
    """Modules that a proposal may not import."""
    max_edit_lines: int = Field(default=200, ge=1)
    """Lines that a proposal should change at most against its parent. Over twice as many rejects it."""
    try_samples: int = Field(default=30, ge=0)
    """Samples that a proposer may try its drafts on in one iteration."""
