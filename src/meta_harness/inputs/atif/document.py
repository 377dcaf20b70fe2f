"""Reads one file of ATIF 1.x. Only the fields that we use are checked; the others are kept as they are."""

import json
import stat
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from meta_harness.errors import InputError

MAX_FILE_BYTES = 64_000_000

Count = Annotated[int, Field(ge=0, le=10**12)]
Amount = Annotated[float, Field(allow_inf_nan=False)]
M = TypeVar("M", bound=BaseModel)


class Open(BaseModel):
    """A later 1.x version may add fields."""

    model_config = ConfigDict(extra="allow")


class Agent(Open):
    name: str
    version: str
    model_name: str | None = None


class Part(Open):
    type: str
    text: str | None = None
    source: dict[str, Any] | None = None


class ToolCall(Open):
    tool_call_id: str
    function_name: str
    arguments: dict[str, Any]


class Observation(Open):
    results: list[dict[str, Any]]


class Metrics(Open):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    cost_usd: Amount | None = None


class FinalMetrics(Open):
    total_prompt_tokens: Count | None = None
    total_completion_tokens: Count | None = None
    total_cost_usd: Amount | None = None


class AtifStep(Open):
    step_id: int
    source: Literal["system", "user", "agent"]
    message: str | list[Part]
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    observation: Observation | None = None
    metrics: Metrics | None = None

    @property
    def text(self) -> str:
        if isinstance(self.message, str):
            return self.message
        return "\n".join(
            part.text if part.text is not None else f"[{part.type}: {(part.source or {}).get('path')}]"
            for part in self.message
        )


class AtifDocument(Open):
    schema_version: str = "ATIF-v1.8"
    trajectory_id: str | None = None
    agent: Agent
    steps: Annotated[list[AtifStep], Field(min_length=1, fail_fast=True)]
    final_metrics: FinalMetrics | None = None
    extra: dict[str, Any] | None = None
    subagent_trajectories: list["AtifDocument"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_version_1(cls, data: Any) -> Any:
        version = data.get("schema_version", "ATIF-v1.") if isinstance(data, dict) else "ATIF-v1."
        if not str(version).startswith("ATIF-v1."):
            raise ValueError(f"its schema_version is {str(version)[:40]!r}")
        return data

    @model_validator(mode="after")
    def _has_every_step(self) -> Self:
        for number, step in enumerate(self.steps, 1):
            if step.step_id != number:
                raise ValueError(
                    f"step {number} has step_id {step.step_id}, so steps are missing or out of order"
                )
        return self


def read_json(path: Path, model: type[M], what: str) -> tuple[M, bytes]:
    """The checked content, and its bytes in a form that spacing, key order and encoding do not change."""
    try:
        found = path.stat()
        if not stat.S_ISREG(found.st_mode):
            raise InputError(f"{path} is not a regular file.")
        if found.st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than the {MAX_FILE_BYTES // 10**6} MB that a file may have.")
        # Output that was cut inside a character leaves half a surrogate pair, which Parquet cannot hold.
        text = json.dumps(json.loads(path.read_bytes()), ensure_ascii=False, sort_keys=True)
        canonical = text.encode(errors="replace")
        return model.model_validate_json(canonical), canonical
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        problem = f"{place}: " * bool(place) + first["msg"].removeprefix("Value error, ")
        raise InputError(f"{path} is not {what}: {problem}.") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply. The limit is 200 levels.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not Unicode text. Save it as UTF-8.") from None
    except ValueError as error:
        raise InputError(f"{path} is not one JSON document: {error}.") from None


def read_document(path: Path) -> tuple[AtifDocument, bytes]:
    return read_json(path, AtifDocument, "an ATIF 1.x trajectory")
