"""The `[custom]` table."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from meta_harness.core.config.model import ModelConfig
from meta_harness.core.config.section import Section

BUILT_IN_SCORERS = ("exact", "json_fields", "numeric", "judge")


class CustomConfig(Section):
    """The scorer and the tools of the `custom` domain. Paths are relative to the workspace."""

    scorer: str = "exact"
    """`exact`, `json_fields`, `numeric`, `judge`, or your own as `FILE.py:FUNCTION`, run unconfined."""
    tools: tuple[Annotated[str, Field(pattern=r"^.+\.py:[A-Za-z0-9_]{1,64}$")], ...] = Field(
        default=(), max_length=128
    )
    """Functions that a harness may call, each as `FILE.py:FUNCTION`. They run unconfined."""
    files: tuple[str, ...] = ()
    """Files or folders that the scorer or the tools read. Results belong to them, and they are hidden."""
    timeout_s: float = Field(default=60, gt=0, le=86_400)
    """Seconds for one call of the scorer or of a tool."""
    workers: int = Field(default=2, ge=1, le=64)
    """Processes that run the scorer and the tools, one call at a time each."""
    fields: tuple[str, ...] = ()
    """For `json_fields`: the keys to compare. Default: all of the label's."""
    rel_tol: float = Field(default=1e-6, ge=0)
    """For `numeric`: the error allowed, as a share of the label."""
    abs_tol: float = Field(default=0, ge=0)
    """For `numeric`: the error allowed, whatever the label."""
    rubric: str = ""
    """For `judge`: what makes an answer good."""
    judge: ModelConfig | None = None
    """For `judge`: the model that grades. Default: `[model]`."""

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        file, _, function = self.scorer.rpartition(":")
        if self.scorer not in BUILT_IN_SCORERS and not (file.endswith(".py") and function.isidentifier()):
            raise ValueError(f"`scorer` is one of {', '.join(BUILT_IN_SCORERS)}, or FILE.py:FUNCTION")
        if self.scorer == "judge" and not self.rubric.strip():
            raise ValueError('scorer "judge" needs a `rubric`')
        owners = {"fields": "json_fields", "rel_tol": "numeric", "abs_tol": "numeric"}
        for key, owner in {**owners, "rubric": "judge", "judge": "judge"}.items():
            if key in self.model_fields_set and self.scorer != owner:
                raise ValueError(f'`{key}` has no effect unless `scorer` is "{owner}"')
        if len({tool.rpartition(":")[2] for tool in self.tools}) < len(self.tools):
            raise ValueError("two of `tools` have the same name")
        return self

    @property
    def own_scorer(self) -> str | None:
        return None if self.scorer in BUILT_IN_SCORERS else self.scorer
