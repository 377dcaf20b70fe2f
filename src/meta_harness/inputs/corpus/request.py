"""Checks what a harness asks of the corpus."""

from typing import Annotated, Any, Literal, TypeVar

import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from meta_harness.errors import RequestError
from meta_harness.harness.corpus import EMBEDDED_CHARS, MAX_RESULTS, MAX_TEXTS
from meta_harness.records import digest

MAX_QUERY_CHARS = 100_000
Value = str | bool | int | float


class _Request(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")


class Search(_Request):
    query: str = Field(max_length=MAX_QUERY_CHARS)
    k: int = Field(default=5, ge=0, le=MAX_RESULTS)
    mode: Literal["bm25", "dense", "hybrid"] = "bm25"
    tokenizer: Literal["words", "cjk", "latex"] = "words"
    where: dict[str, Value | Annotated[list[Value], Field(max_length=10_000)]] | None = Field(
        default=None, max_length=32
    )
    traced: bool = True
    """False inside `retrieve`, whose own step shows what was found."""

    @property
    def filters(self) -> list[list[str]]:
        """A document must have one facet of each list."""
        return [facets(name, value) for name, value in (self.where or {}).items()]


class Embed(_Request):
    texts: list[Annotated[str, Field(max_length=EMBEDDED_CHARS)]] = Field(min_length=1, max_length=MAX_TEXTS)


R = TypeVar("R", bound=_Request)


def parse(kind: type[R], arguments: dict[str, Any]) -> R:
    try:
        return kind.model_validate(arguments)
    except ValidationError as error:
        problem = error.errors()[0]
        raise RequestError(f"`{str(problem['loc'][0])[:60]}` is wrong: {problem['msg']}.") from None


def facets(name: str, value: Any) -> list[str]:
    """A term for the field's value, or for each item of a list. `3` and `"3"` are the same, as in a CSV."""
    items = value if isinstance(value, list | tuple) else [value]
    return [digest(name, item if isinstance(item, str) else orjson.dumps(item).decode()) for item in items]
